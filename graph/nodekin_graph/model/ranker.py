"""The description of a model's ranker, which is part of its manifest."""

from msgspec import Struct


class RankerWeights(Struct, frozen=True):
    """A perceptron with a linear term: `x @ linear + tanh(x @ hidden + bias) @ output`."""

    linear: list[float]  # [features]
    hidden: list[list[float]]  # [features, units]
    bias: list[float]  # [units]
    output: list[float]  # [units]


class RankerConfig(Struct, frozen=True):
    """The links that a ranker predicts, and the parameters of its features."""

    channel: int  # an index into `Schema.channels`; its destinations are the queries
    half_lives: tuple[float, ...] = ()  # of the event counts, ascending; empty if the links have no times


class RankerManifest(Struct, frozen=True):
    """A fitted ranker. The model's ranker.onnx is generated from `weights`."""

    config: RankerConfig
    weights: RankerWeights

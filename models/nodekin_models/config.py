"""The training options. The `[train]` table of a config file has the same fields."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from nodekin_graph.events import MAX_TIME
from nodekin_graph.model.config import Encoding, Pooling
from nodekin_graph.similarity import Metric

PositiveInt = Annotated[int, Meta(ge=1)]
Width = Annotated[int, Meta(ge=1, le=8192)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """The options of one training run.

    The defaults here are those of a local model with the task `link`. `nodekin_models.recipe.parse_recipe`
    applies the defaults of the other tasks and model families.
    """

    model: str = "sage"
    task: Literal["link", "walk", "label", "graph"] = "link"
    # The relation to predict, as NAME or SOURCE:NAME:TARGET. None trains on all and evaluates the largest.
    target_relation: str | None = None
    layers: Annotated[int, Meta(ge=1, le=16)] = 2
    dim: Width = 128
    heads: PositiveInt = 4
    last_heads: PositiveInt | None = None
    residual: bool = True
    normalize: bool = False
    dropout: Fraction = 0
    attention_dropout: Fraction = 0
    max_neighbors: Annotated[int, Meta(ge=0, le=1_000_000)] = 64  # 0 means no limit
    # The width of the known vectors. None means 128 for a graph without features, and 0 otherwise.
    spectral_rank: Annotated[int, Meta(ge=0, le=1024)] | None = 128
    text_model: str | None = None
    ranker: bool = True  # whether the task `link` also fits a ranker
    transductive: bool = False  # True keeps test nodes' features and edges in training, but not their labels

    encoding: tuple[Encoding, ...] = ()
    walk_steps: Annotated[int, Meta(ge=2, le=64)] = 16  # for the encoding `random-walk`
    eigenvectors: Annotated[int, Meta(ge=1, le=64)] = 8
    # Options of transformers.
    attention: Literal["full", "sparse", "linear", "coarse"] = "sparse"
    local: str = "sage"  # the local layer of `gps` and `snapshot`
    set_size: Annotated[int, Meta(ge=2, le=1024)] | None = None  # None selects it by `attention`
    hops: Annotated[int, Meta(ge=1, le=16)] = 2  # the radius of an attention set, unless attention is `full`
    clusters: Annotated[int, Meta(ge=1, le=1024)] = 32
    # Options of temporal models.
    history: Annotated[int, Meta(ge=1, le=1024)] = 20
    memory: Width = 64
    window: Annotated[float, Meta(gt=0, le=MAX_TIME)] | None = None  # None means 1% of the events' time span
    windows: Annotated[int, Meta(ge=1, le=32)] = 4
    join: Literal["gru", "attention"] = "gru"
    validation_share: Fraction = 0.15  # the fraction of events, taken from the end, that is held out
    # Options of the tasks other than `link`.
    pooling: Pooling = "mean"
    activation: str = "relu"
    vectors: Literal["scaled", "raw", "unit-sum"] = "scaled"
    head: bool = True  # False makes the last layer's outputs the label logits
    walk_length: PositiveInt = 5
    metric: Metric = "dot"

    seed: Annotated[int, Meta(ge=0, lt=2**63 - 1)] = 0
    epochs: Annotated[int, Meta(ge=0)] = 6
    patience: PositiveInt = 3
    batch_size: PositiveInt = 512
    sampler: Literal["neighbor", "full", "cluster"] = "neighbor"
    # One value for each hop, outwards from the batch. The last value applies to all further hops.
    fanouts: Annotated[tuple[PositiveInt, ...], Meta(min_length=1)] = (20, 5)
    parts: PositiveInt | None = None  # None means about 250 nodes in each partition
    parts_per_batch: PositiveInt = 8
    negatives: PositiveInt = 1024
    learning_rate: Annotated[float, Meta(gt=0)] = 0.001
    weight_decay: Annotated[float, Meta(ge=0)] = 5.0

"""The contents of manifest.json: the metadata that serving needs in addition to the ONNX graphs."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from nodekin_graph.errors import StateError
from nodekin_graph.features.layout import Assets, Encoders, InputLayout
from nodekin_graph.features.text_bound import TextBound
from nodekin_graph.files.checksums import read_metadata
from nodekin_graph.model.config import StructureConfig, count_set_channels
from nodekin_graph.model.migrations import (
    CHECKSUM_REQUIRED_FROM,
    MODEL_FORMAT,
    get_range_check,
    migrate_manifest,
)
from nodekin_graph.model.ranker import RankerManifest
from nodekin_graph.schema import Schema
from nodekin_graph.similarity import Metric

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"


class Step(Struct, frozen=True, omit_defaults=True):
    """One module of a network: a layer, or a function that is applied to each node separately."""

    kind: str
    options: dict[str, Any] = {}


class Architecture(Struct, frozen=True):
    """The name, sizes and modules of a network."""

    model: str
    layers: int
    dim: int
    spectral_rank: int = 0
    steps: tuple[Step, ...] = ()  # describes the torch modules
    head: tuple[Step, ...] = ()  # maps an embedding to label probabilities


class TrainingCurves(Struct, frozen=True):
    """The training losses and validation scores of each epoch."""

    losses: list[list[float]]  # the means over a few intervals of the epoch's steps
    scores: list[float | None]
    score_name: str


class Comparison(Struct, frozen=True, kw_only=True):
    """The scores of a model and of a store's serving model on the same queries. Higher is better."""

    serving_model_id: str
    metric: str
    candidate_score: float  # the mean over the query nodes, with each item's weight capped
    serving_score: float
    standard_error: float  # of the difference between the two scores, clustered by query node and by item
    query_count: int
    ground_truth: str  # describes the edges that the queries had to predict
    is_held_out: bool = True  # False if both models were trained on the ground truth


class Manifest(Struct, frozen=True, kw_only=True):
    """Describes a model: its network, its input encoding and its files."""

    format: int = MODEL_FORMAT
    family: Literal["local", "transformer", "temporal"] = "local"
    architecture: Architecture
    metric: Metric = "dot"
    max_neighbors: int | None  # the limit for each relation of a stored node
    has_self_term: tuple[bool, ...]  # by layer; a layer with a self term skips self-edges
    sends_degree: bool = False  # a node's rows depend on the total weight of its edges
    reads_in_order: bool = False  # a layer depends on the order of the neighbors
    row_widths: tuple[int, ...]  # the width of each layer's input rows
    marks_type: bool = True  # an input row starts with its node's type, one-hot
    structure: StructureConfig = StructureConfig()
    labels: tuple[str, ...] = ()
    multi_label: bool = False
    left_open: tuple[Literal["directed", "weight"], ...] = ()  # options that an import leaves to the tables
    edge_agreement: float = 0  # the known vectors' mean `Agreement` on the training graph
    text_first_token: bool = False  # used only by `migrations.get_text_settings`
    text_bounds: tuple[TextBound, ...] = ()
    ranker: RankerManifest | None = None
    recipe: dict[str, Any] = {}  # the training options; empty for an imported model
    curves: TrainingCurves | None = None
    latest_event_time: float | None = None  # of the training graph; None without events, or if not recorded
    comparison: Comparison | None = None  # recorded by `train --store`
    no_comparison_reason: str = ""  # why `train --store` recorded no comparison
    test_nodes: str = ""  # a hash of the nodes whose labels were withheld from transductive training
    files: dict[str, str] = {}  # checksums by file name
    original_id: str = ""  # in a store's copy with erased vectors: the model's id before any erasure
    schema: Schema
    encoders: Encoders

    @property
    def self_terms(self) -> tuple[bool, ...]:
        """For each layer, whether it adds a self term."""
        return self.has_self_term

    @property
    def target_relation(self) -> str | None:
        """The name of the relation that the model was trained to predict, or None for every relation."""
        return self.recipe.get("target_relation")

    @property
    def channels(self) -> int:
        """The number of channels of `Block.weights`."""
        if self.structure.temporal:
            return self.schema.slot_count + 2 + len(self.schema.event_columns)
        return count_set_channels(self.schema.slot_count) if self.structure.sets else self.schema.slot_count

    def with_edge_options(self, directed: bool, weight: str | None) -> Manifest:
        """Returns a copy with the tables' `directed` and `weight` options, where `left_open` lists them."""
        schema = self.schema
        if directed and "directed" in self.left_open:
            schema = replace(schema, directed=True)
        if weight and "weight" in self.left_open:
            relations = tuple(replace(relation, weight_column=weight) for relation in schema.relations)
            schema = replace(schema, relations=relations)
        return replace(self, schema=schema)

    def build_layout(self, assets: Assets) -> InputLayout:
        """Builds the encoder of this model's input rows."""
        return InputLayout(
            self.encoders,
            self.architecture.spectral_rank,
            assets,
            self.marks_type,
            self.text_bounds,
            get_range_check,
        )


def read_manifest(directory: Path) -> Manifest:
    """Reads and verifies the manifest in `directory`, and migrates it to the current format."""
    path = directory / MANIFEST_FILE
    fields = read_metadata(path, dict[str, Any], MODEL_FORMAT, checksum_required_from=CHECKSUM_REQUIRED_FROM)
    try:
        return convert(migrate_manifest(fields), Manifest)
    except ValidationError as error:
        raise StateError(f"{path} is damaged: {error}; restore it from a backup") from None

"""Opens, verifies and copies a model directory."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from nodekin_graph.adjacency import NO_HASHES
from nodekin_graph.arrays import BoolArray
from nodekin_graph.errors import InputError, StateError, format_list
from nodekin_graph.features.layout import Assets
from nodekin_graph.features.node_vectors import (
    BASIS_FILES,
    KNOWN_FILES,
    SUPERSEDED_FILE,
    NodeVectors,
    is_in_sorted,
)
from nodekin_graph.features.text_model import TextModel
from nodekin_graph.files import atomic
from nodekin_graph.files.checksums import (
    compute_checksums,
    verify_checksums,
    wrap_corruption_errors,
    write_metadata,
)
from nodekin_graph.graph import Graph
from nodekin_graph.model.file_names import list_embedding_files, list_model_files
from nodekin_graph.model.manifest import MANIFEST_FILE, Manifest, read_manifest
from nodekin_graph.model.migrations import get_text_settings
from nodekin_graph.tombstones import Tombstones

# A fraction of `manifest.edge_agreement`. The training graph exceeds it, and other graphs measure about 0.
MIN_AGREEMENT_FRACTION = 0.15
_REMEDY = "restore the model or train it again"


@dataclass(frozen=True)
class Model:
    """A model directory whose files match its manifest."""

    directory: Path
    manifest: Manifest

    @classmethod
    def open(cls, directory: Path) -> Model:
        """Reads the manifest and verifies every file's checksum. Raises StateError."""
        if not is_model(directory):
            cause = f"it has no {MANIFEST_FILE}" if directory.exists() else "no such directory"
            raise StateError(f"{directory} is not a model: {cause}")
        manifest = read_manifest(directory)
        _require_listed_files(directory, manifest)
        verify_checksums(directory, manifest.files, _REMEDY)
        return cls(directory, manifest)

    @cached_property
    def id(self) -> str:
        """A hash of every file's checksum, and of the encoders. Erasing vectors does not change it."""
        return self.manifest.original_id or xxhash.xxh3_64_hexdigest(
            msgspec.json.encode([self.manifest.files, self.manifest.encoders, self.manifest.max_neighbors])
        )

    @cached_property
    def assets(self) -> Assets:
        """The node vectors and the text model, which are loaded on first use."""
        default_settings = get_text_settings(self.manifest.text_first_token)
        text_model = TextModel.read(self.directory, self.manifest.files, default_settings)
        return self._node_assets._replace(text=text_model)

    @cached_property
    def _node_assets(self) -> Assets:
        """The assets without the text model, which is slow to load."""
        manifest = self.manifest
        with wrap_corruption_errors(self.directory):
            known_vectors = self._read_node_vectors(KNOWN_FILES, manifest.architecture.spectral_rank)
            basis = self._read_node_vectors(BASIS_FILES, 3 * manifest.structure.eigenvectors)
            has_superseded = SUPERSEDED_FILE in manifest.files
            superseded_keys = np.load(self.directory / SUPERSEDED_FILE) if has_superseded else NO_HASHES
        return Assets(known_vectors, None, basis, superseded_keys)

    def _read_node_vectors(self, file_names: tuple[str, str], rank: int) -> NodeVectors | None:
        if file_names[0] not in self.manifest.files:
            return None
        return NodeVectors.read(self.directory, file_names, rank)

    def get_seen_mask(self, graph: Graph) -> BoolArray:
        """Returns a mask of the nodes of `graph` that the model was trained on."""
        known_vectors = self.assets.known
        return (
            known_vectors.contains_hashes(graph.ids.hashes[: graph.count])
            if known_vectors
            else np.zeros(graph.count, np.bool_)
        )

    def without_node_vectors(self) -> Model:
        """Returns the model without its node vectors, for another graph that reuses the training ids."""
        vector_files = KNOWN_FILES + BASIS_FILES
        files = {name: checksum for name, checksum in self.manifest.files.items() if name not in vector_files}
        return Model(self.directory, msgspec.structs.replace(self.manifest, files=files, original_id=""))

    def erase_vectors(self, tombstones: Tombstones) -> None:
        """Erases the deleted nodes' learned vectors in memory, and in any later `copy_to`."""
        assets = self._node_assets
        hashes = tombstones.hashes[~is_in_sorted(tombstones.keys, assets.superseded)]
        for node_vectors in filter(None, [assets.known, assets.basis]):
            node_vectors.erase_vectors(hashes)

    def require_same_graph(self, graph: Graph) -> None:
        """Raises InputError if `graph` has the ids of the training graph, but unrelated edges."""
        if node_vectors := self.assets.identifying_vectors:
            mean, standard_error = node_vectors.measure_agreement(graph)
            min_agreement = MIN_AGREEMENT_FRACTION * self.manifest.edge_agreement
            if mean + 3 * standard_error < min_agreement:
                raise InputError(
                    "the graph has node ids of the training graph, but its edges do not match the model's "
                    f"node vectors (agreement {mean:.3f}, expected at least {min_agreement:.3f}); "
                    "if it is a different graph, pass --new-graph to treat every node as unseen"
                )

    def with_edge_options(self, directed: bool, weight: str | None) -> Model:
        """Returns the model with the result of `Manifest.with_edge_options` as its manifest."""
        return Model(self.directory, self.manifest.with_edge_options(directed, weight))

    def copy_to(self, directory: Path) -> None:
        """Copies the model to a new `directory`, with the same id.

        The node vectors are written from memory, so that erased ones never reach the copy.
        """
        directory.mkdir(parents=True)
        self._node_assets.write(directory)
        manifest = self.manifest
        checksums = compute_checksums(directory)
        for name in manifest.files.keys() - checksums.keys():
            shutil.copyfile(self.directory / name, directory / name)
        if (files := manifest.files | checksums) != manifest.files:
            manifest = msgspec.structs.replace(manifest, files=files, original_id=self.id)
        write_metadata(directory / MANIFEST_FILE, manifest)


def _require_listed_files(directory: Path, manifest: Manifest) -> None:
    """Raises StateError if `manifest.files` omits a file that the model would use without verification.

    Those are the graphs that every model needs, and any other model file in `directory`.
    """
    layer_count = manifest.architecture.layers
    existing_names = [name for name in list_model_files(layer_count) if (directory / name).exists()]
    if unlisted_names := {*list_embedding_files(layer_count), *existing_names} - manifest.files.keys():
        raise StateError(
            f"{directory / MANIFEST_FILE} has no checksum in `files` for "
            f"{format_list(sorted(unlisted_names))}; {_REMEDY}"
        )


def is_model(directory: Path) -> bool:
    """Returns whether `directory` has a manifest, without verifying it."""
    return (directory / MANIFEST_FILE).is_file()


def require_model_target(directory: Path) -> None:
    """Raises StateError unless `directory` is absent, is empty or has only the files of another model."""
    atomic.require_outside_stores(directory)
    model_files: set[str] = set()
    with suppress(StateError):
        model_files = {MANIFEST_FILE, *read_manifest(directory).files}
    atomic.require_replaceable(directory, model_files, "model")

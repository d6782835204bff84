"""The family-specific inference behavior, behind the `Neighborhood` interface."""

from nodekin_graph.model.manifest import Manifest
from nodekin_graph.neighborhoods.attention import AttentionNeighborhood
from nodekin_graph.neighborhoods.base import Neighborhood
from nodekin_graph.neighborhoods.local import LocalNeighborhood
from nodekin_graph.neighborhoods.temporal import TemporalNeighborhood

# By `manifest.family`. Structural encodings are independent of the family.
NEIGHBORHOODS: dict[str, type[Neighborhood]] = {
    "local": LocalNeighborhood,
    "transformer": AttentionNeighborhood,
    "temporal": TemporalNeighborhood,
}


def get_neighborhood_class(manifest: Manifest) -> type[Neighborhood]:
    """Returns the class for `manifest.family`, or raises `ValueError` if its structure contradicts it."""
    neighborhood_class = NEIGHBORHOODS[manifest.family]
    if not neighborhood_class.supports_manifest(manifest):
        expected_families = [
            name
            for name, candidate_class in NEIGHBORHOODS.items()
            if candidate_class.supports_manifest(manifest)
        ]
        raise ValueError(
            f"the manifest's `family` is {manifest.family!r}, but its `structure` implies {expected_families}"
        )
    return neighborhood_class

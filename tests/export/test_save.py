"""Saving a model as ONNX graphs."""

import shutil

import numpy as np
import onnx
import pytest
import torch

from nodekin_export import save_model
from nodekin_export.onnx_export import ExportError
from nodekin_graph.blocks import BlockOptions, NeighborLists, build_block
from nodekin_graph.errors import StateError
from nodekin_graph.model.directory import Model
from nodekin_graph.neighbor_order import sort_neighbors
from nodekin_graph.onnx_session import open_session
from nodekin_models.layers import LAYERS
from nodekin_models.layers.sage import Sage
from tests.support.fixtures import (
    assert_close,
    create_random_network,
    generate_plain_graph,
    write_plain_tables,
)
from tests.support.pyg_reference import add_reverse_edges, embed_with_pyg


class BranchingLayer(Sage):
    def receive(self, self_rows, rows, weights, degrees):
        return self_rows if rows.sum() > 0 else -self_rows


class ScatterLayer(Sage):
    def receive(self, self_rows, rows, weights, degrees):
        return self_rows.scatter_reduce(0, torch.zeros_like(self_rows, dtype=torch.long), self_rows, "sum")


class ExportDependentLayer(Sage):
    def receive(self, self_rows, rows, weights, degrees):
        return super().receive(self_rows, rows, weights, degrees) + torch.compiler.is_exporting() * 0.01


@pytest.mark.parametrize(("node_count", "has_edges"), [(1, False), (2, True), (300, True), (300, False)])
def test_model_onnx_runs_standalone_for_any_node_count(
    get_fixture, local_model_name, tmp_path, node_count, has_edges
):
    fixture, (x, edges) = get_fixture("plain", local_model_name), generate_plain_graph(300, 600)
    x = dict(list(x.items())[:node_count])
    edges = [edge for edge in edges if has_edges and set(edge) <= set(x)]
    graph, manifest = fixture.load(write_plain_tables(tmp_path, x, edges)), fixture.model.manifest
    options = BlockOptions(1, skip_self=manifest.self_terms[0], sums_weights=manifest.sends_degree)
    block = sort_neighbors(
        build_block(NeighborLists(graph.build_adjacency()), np.arange(node_count), options),
        graph.ids.hashes,
        1,
    )
    inputs = {
        "x": manifest.build_layout(fixture.model.assets).encode_span(graph, 0, node_count),
        **block._asdict(),
    }
    actual = open_session((fixture.model.directory / "model.onnx").read_bytes()).run(None, inputs)[0]
    assert_close(actual, list(embed_with_pyg(fixture, x, add_reverse_edges(edges)).values()))


def test_onnx_graphs_use_opset_18_and_contain_no_source_paths(get_fixture, model_name):
    paths = list(get_fixture("plain", model_name).model.directory.glob("*.onnx"))
    assert len(paths) == (5 if model_name == "sage-lstm" else 7)
    for path in paths:
        assert {opset.domain: opset.version for opset in onnx.load(path).opset_import} == {"": 18}
        assert b".py" not in path.read_bytes()


@pytest.mark.parametrize("layer", [BranchingLayer, ScatterLayer, ExportDependentLayer])
def test_a_failed_export_names_the_layer_and_writes_no_files(get_fixture, monkeypatch, tmp_path, layer):
    monkeypatch.setitem(LAYERS, "invalid", layer)
    with pytest.raises(ExportError, match=rf"layer 0 \({layer.__name__}\)"):
        save_model(
            *create_random_network(get_fixture("plain").graph, model="invalid", layers=1), tmp_path / "model"
        )
    assert not list(tmp_path.iterdir())


def test_saving_replaces_a_directory_only_if_it_contains_just_a_model(get_fixture, tmp_path):
    fixture = get_fixture("plain")
    directory = shutil.copytree(fixture.model.directory, tmp_path / "model")
    other_bundle = create_random_network(fixture.graph, layers=1)
    (directory / "notes.txt").write_text("unrelated")
    with pytest.raises(StateError, match=r"notes\.txt"):
        save_model(*other_bundle, directory)
    assert Model.open(directory).id == fixture.model.id
    (directory / "notes.txt").unlink()
    assert save_model(*other_bundle, directory).manifest.architecture.layers == 1
    assert list(tmp_path.iterdir()) == [directory]


def test_a_corrupt_or_newer_model_is_rejected_with_the_cause(get_fixture, tmp_path):
    directory = shutil.copytree(get_fixture("plain").model.directory, tmp_path / "model")
    (directory / "layer-1.onnx").write_bytes(b"truncated")
    with pytest.raises(StateError, match=r"layer-1\.onnx is damaged"):
        Model.open(directory)
    (directory / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(StateError, match="format 99, newer"):
        Model.open(directory)

"""The verification of a model directory, and the migration of earlier model formats."""

import json

import msgspec
import pytest

from nodekin_graph.errors import StateError
from nodekin_graph.files.checksums import write_metadata
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import MANIFEST_FILE
from nodekin_graph.model.migrations import MODEL_FORMAT
from tests.graph.sentence_model.variants import VARIANTS, write_variant
from tests.support.fixtures import ModelFixture, generate_shop_rows, write_shop_tables


def read_manifest_fields(directory):
    return json.loads((directory / MANIFEST_FILE).read_text())


def write_manifest_without_checksum(directory, **changes):
    fields = read_manifest_fields(directory) | changes
    fields.pop("checksum", None)
    (directory / MANIFEST_FILE).write_text(json.dumps(fields))


@pytest.mark.parametrize(("commit", "name"), [("93cbed5", "sage"), ("1d15d0c", "sage"), ("1d15d0c", "gps")])
def test_a_released_model_is_copied_in_the_current_format_with_the_same_id(
    unpack_release, commit, name, tmp_path
):
    directory = unpack_release(commit)
    model = Model.open(directory / f"{name}-model")
    assert model.manifest.has_self_term == (False,) * model.manifest.architecture.layers
    model.copy_to(tmp_path / "copy")
    assert read_manifest_fields(tmp_path / "copy")["format"] == MODEL_FORMAT
    copied_model = Model.open(tmp_path / "copy")
    assert copied_model.manifest == model.manifest
    assert copied_model.id == json.loads((directory / f"{name}-results.json").read_text())["model"]


def test_a_single_self_term_flag_applies_to_every_layer(unpack_release):
    directory = unpack_release("93cbed5") / "sage-model"
    write_manifest_without_checksum(directory, has_self_term=True)
    assert Model.open(directory).manifest.has_self_term == (True, True)


@pytest.mark.parametrize("changes", [{"has_self_term": "no"}, {"row_widths": 8}, {"architecture": None}])
def test_an_invalid_field_of_an_earlier_format_is_reported_as_corruption(unpack_release, changes):
    directory = unpack_release("93cbed5") / "sage-model"
    write_manifest_without_checksum(directory, **changes)
    with pytest.raises(StateError, match=r"manifest\.json is damaged: Expected"):
        Model.open(directory)


@pytest.mark.parametrize("model_format", range(2, MODEL_FORMAT + 1))
def test_only_format_1_may_lack_the_manifest_checksum(unpack_release, model_format):
    directory = unpack_release("1d15d0c") / "gps-model"
    write_manifest_without_checksum(directory, format=model_format)
    with pytest.raises(StateError, match=f"has no checksum, which format {model_format} requires"):
        Model.open(directory)


@pytest.fixture
def model(tmp_path):
    """A current-format model with node vectors, Laplacian vectors, attention weights and a text model."""
    tables = write_shop_tables(tmp_path, generate_shop_rows())
    text_model = write_variant(tmp_path / "text", **VARIANTS["dense"])
    return ModelFixture.create(
        tmp_path, tables, model="gat", layers=1, encoding=("laplacian",), text_model=str(text_model)
    ).model


def write_manifest_without_file(model, file_name):
    files = {name: checksum for name, checksum in model.manifest.files.items() if name != file_name}
    write_metadata(model.directory / MANIFEST_FILE, msgspec.structs.replace(model.manifest, files=files))


def test_the_manifest_must_list_every_file_that_the_model_uses(model):
    assert {
        "shares-0.onnx",
        "laplacian-vectors.npy",
        "text-modules.safetensors",
    } < model.manifest.files.keys()
    for file_name in model.manifest.files:
        write_manifest_without_file(model, file_name)
        with pytest.raises(StateError, match=f"has no checksum in `files` for '{file_name}'; restore"):
            Model.open(model.directory)
    write_manifest_without_file(model, "layer-0.onnx")
    (model.directory / "layer-0.onnx").unlink()
    with pytest.raises(StateError, match=r"has no checksum in `files` for 'layer-0\.onnx'"):
        Model.open(model.directory)


def test_an_added_graph_is_rejected_and_an_unrelated_file_is_ignored(unpack_release):
    directory = unpack_release("1d15d0c") / "sage-model"
    (directory / "README.md").touch()
    Model.open(directory)
    (directory / "predict.onnx").touch()
    with pytest.raises(StateError, match=r"has no checksum in `files` for 'predict\.onnx'"):
        Model.open(directory)

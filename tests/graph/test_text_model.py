"""The sentence model, compared with vectors recorded from sentence-transformers."""

import json
import os

import msgspec
import numpy as np
import onnx
import pytest

from nodekin import Node, Ref
from nodekin_graph.errors import InputError
from nodekin_graph.features.text_model import SETTINGS_FILE, TextModel
from nodekin_graph.features.text_settings import TextSettings
from nodekin_graph.files.checksums import write_metadata
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import MANIFEST_FILE
from tests.graph.sentence_model.variants import (
    DIRECTORY,
    MODEL,
    POOLING,
    TEXTS,
    TOKENIZER,
    TRANSFORMER,
    VARIANTS,
    write_variant,
)
from tests.support.fixtures import ModelFixture, assert_close, generate_shop_rows, write_shop_tables

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())  # from sentence-transformers


@pytest.fixture(scope="module")
def text_model():
    try:
        return TextModel.from_name(HUB_MODEL)
    except InputError as error:
        if "CI" in os.environ:
            raise
        pytest.skip(str(error))


def test_similar_sentences_have_similar_vectors_in_any_batch(text_model):
    sentences = ["a dog runs", "taxes are due in April " * 200, "the puppy is running"]
    vectors = text_model.embed_texts(sentences)
    assert vectors[0] @ vectors[2] > 0.5 > 0.2 > vectors[0] @ vectors[1]
    assert_close(np.concatenate([text_model.embed_texts([sentence]) for sentence in sentences]), vectors)


def test_a_store_encodes_requests_like_its_tables_without_the_source_model(text_model, tmp_path, serve):
    text_model.write(tmp_path)
    (tmp_path / "text-model.onnx").rename(tmp_path / "model.onnx")
    (tmp_path / "text-tokenizer.json").rename(tmp_path / "tokenizer.json")
    fixture = ModelFixture.create(
        tmp_path, write_shop_tables(tmp_path, generate_shop_rows()), text_model=str(tmp_path), layers=1
    )
    (tmp_path / "model.onnx").unlink()
    titles = {"a": "an unheard-of marmalade", "b": "quite another gadget", "c": None}
    rows = {name: [] for name in generate_shop_rows()} | {
        "items": [(node_id, title, *[""] * 5) for node_id, title in titles.items()]
    }
    client = serve(fixture, write_shop_tables(tmp_path / "other", rows))
    stored_embeddings = client.embed([Ref(node_id, "item") for node_id in titles])
    assert len(np.unique(stored_embeddings.round(3), axis=0)) == 3
    assert_close(
        client.embed([Node(type="item", features={"title": title}) for title in titles.values()]),
        stored_embeddings,
    )


def test_a_directory_without_a_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"needs tokenizer\.json"):
        TextModel.from_name(str(tmp_path))


def assert_matches_variant(model, variant):
    np.testing.assert_allclose(model.embed_texts(TEXTS), EXPECTED[variant], atol=2e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_vectors_equal_those_of_sentence_transformers(variant, tmp_path):
    model = TextModel.from_name(str(write_variant(tmp_path / "source", **VARIANTS[variant])))
    assert_matches_variant(model, variant)
    model.write(tmp_path)
    file_names = [path.name for path in tmp_path.iterdir()]
    assert_matches_variant(TextModel.read(tmp_path, file_names, TextSettings()), variant)


def test_long_texts_are_split_into_several_runs(tmp_path):
    model = TextModel.from_name(str(write_variant(tmp_path / "source")))
    np.testing.assert_allclose(model.embed_texts(TEXTS * 9), EXPECTED["mean"] * 9, atol=2e-5)


def test_a_pooling_file_applies_without_a_module_list(tmp_path):
    directory = write_variant(
        tmp_path / "source", files={"modules.json": None, POOLING: {"pooling_mode": "cls"}}
    )
    assert_matches_variant(TextModel.from_name(str(directory)), "cls")


def list_modules(*class_names, path="1_Pooling"):
    return [
        {"path": path if index else "", "type": f"sentence_transformers.models.{class_name}"}
        for index, class_name in enumerate(class_names)
    ]


@pytest.mark.parametrize(
    ("files", "modules", "message"),
    [
        ({POOLING: {"pooling_mode": "median"}}, [], "'median'.*pooling_mode"),
        ({POOLING: {"pooling_mode_median_tokens": True}}, [], "sets 'pooling_mode_median_tokens'"),
        ({POOLING: {"embedding_dimension": 9}}, [], r"token states of shape \(texts, tokens, 9\)"),
        ({POOLING: None}, [], "1_Pooling/config.json cannot be read: No such file"),
        ({POOLING: "cls"}, [], "1_Pooling/config.json cannot be read: Expected `object`"),
        ({"modules.json": list_modules("Transformer", "Pooling", "LayerNorm")}, [], "'LayerNorm'; expected"),
        ({"modules.json": list_modules("Transformer", "Pooling", path="../other")}, [], "is outside"),
        ({"modules.json": None}, [{}], "modules.json is missing.*2_Dense"),
        ({"modules.json": None, POOLING: None, TOKENIZER: {"chat_template": "{{ x }}"}}, [], "chat template"),
        ({"2_Dense/model.safetensors": None}, [{}], "model.safetensors is missing"),
        ({"2_Dense/model.safetensors": "damaged"}, [{}], "model.safetensors cannot be read"),
        ({}, [{"activation_function": "torch.nn.modules.activation.Mish"}], "activation_function.*Mish"),
        ({}, [{"use_residual": True}], "sets 'use_residual'"),
        ({}, [{"module_input_name": "token_embeddings"}], "sets 'module_input_name'"),
        ({}, [{"out_features": 3}], r"expected {'linear.weight': \(3, 8\)"),
        ({TRANSFORMER: {"max_seq_length": 600}}, [], "limit of 600 tokens; lower max_seq_length"),
        ({TRANSFORMER: {"max_seq_length": 0}}, [], ">= 1.*max_seq_length"),
        ({TRANSFORMER: {"tokenizer_args": {"add_eos_token": True}}}, [], "sets 'tokenizer_args'"),
        ({TRANSFORMER: {"modality_config": {"message": {}}}}, [], "sets 'modality_config'"),
        ({MODEL: {"default_prompt_name": "title"}}, [], "default_prompt_name to 'title'"),
        ({MODEL: {"model_type": "CrossEncoder"}}, [], "'CrossEncoder'.*model_type"),
    ],
)
def test_an_unsupported_configuration_is_rejected_by_name(files, modules, message, tmp_path):
    directory = write_variant(tmp_path / "source", files=files, modules=modules)
    with pytest.raises(InputError, match=message):
        TextModel.from_name(str(directory))


def test_a_pooled_first_output_does_not_replace_the_pooling_module(tmp_path):
    directory = write_variant(tmp_path / "source", **VARIANTS["max"])
    onnx_model = onnx.load(directory / "model.onnx")
    onnx_model.graph.output.reverse()  # BERT's pooler output is now the first
    (directory / "model.onnx").unlink()
    onnx.save(onnx_model, directory / "model.onnx")
    assert_matches_variant(TextModel.from_name(str(directory)), "max")


def test_a_saved_model_keeps_its_text_settings_and_one_without_them_reads_256_tokens(tmp_path):
    source_directory = write_variant(tmp_path / "source", **VARIANTS["module chain"])
    model = ModelFixture.create(
        tmp_path,
        write_shop_tables(tmp_path, generate_shop_rows()),
        text_model=str(source_directory),
        layers=1,
    ).model
    assert_matches_variant(model.assets.text, "module chain")
    # Releases before the settings file saved only the graph and the tokenizer.
    later_files = (SETTINGS_FILE, "text-modules.safetensors")
    files = {name: checksum for name, checksum in model.manifest.files.items() if name not in later_files}
    for name in later_files:
        (model.directory / name).unlink()
    for uses_first_token, variant in ((False, "max_seq_length 256"), (True, "cls, max_seq_length 256")):
        manifest = msgspec.structs.replace(model.manifest, files=files, text_first_token=uses_first_token)
        write_metadata(model.directory / MANIFEST_FILE, manifest)
        assert_matches_variant(Model.open(model.directory).assets.text, variant)

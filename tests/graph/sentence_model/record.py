"""Writes base/, a small BERT with random weights, and expected.json, its vectors from sentence-transformers.

Run `python -m tests.graph.sentence_model.record` in an environment with sentence-transformers and onnxscript.
That library needs an older tokenizers than nodekin does, so the tests cannot import it.
"""

import json
import shutil
import tempfile
from pathlib import Path

import onnx
import torch
from sentence_transformers import SentenceTransformer
from transformers import BertConfig, BertModel, BertTokenizer

from tests.graph.sentence_model.variants import DIRECTORY, TEXTS, VARIANTS, WIDTH, write_variant

VOCABULARY = "[PAD] [UNK] [CLS] [SEP] [MASK] a the and dog run ##s red cafe café , : The Dog RED"


def write_base_model(directory):
    """Writes the weights, the tokenizer and the ONNX export of a one-layer BERT."""
    torch.manual_seed(0)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY.split())}
    size_options = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = BertModel(BertConfig(vocab_size=len(vocabulary), initializer_range=0.5, **size_options)).eval()
    model.save_pretrained(directory)
    BertTokenizer(vocabulary, model_max_length=512).save_pretrained(directory)
    inputs = {name: torch.ones(2, 5, dtype=torch.int64) for name in BertTokenizer.model_input_names}
    dynamic_shapes = {name: {0: "texts", 1: "tokens"} for name in inputs}
    onnx_model = torch.onnx.export(model, kwargs=inputs, dynamic_shapes=dynamic_shapes).model_proto
    for node in onnx_model.graph.node:
        del node.metadata_props[:]  # stack traces with local paths
    onnx.save(onnx_model, directory / "model.onnx")


def encode_variants(base_directory, width):
    """Returns the vectors of each variant. Texts are not batched, since left padding would shift them."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        return {
            name: SentenceTransformer(
                str(write_variant(Path(scratch_directory, name), base_directory, width, **variant))
            )
            .encode(TEXTS, batch_size=1, normalize_embeddings=True)
            .astype(float)
            .round(6)
            .tolist()
            for name, variant in VARIANTS.items()
        }


if __name__ == "__main__":
    shutil.rmtree(base_directory := DIRECTORY / "base", ignore_errors=True)
    write_base_model(base_directory)
    lines = [f"{json.dumps(name)}: {rows}" for name, rows in encode_variants(base_directory, WIDTH).items()]
    (DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (base_directory / "model.safetensors").unlink()

"""Configurations of one sentence model, and the texts that each one encodes."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

DIRECTORY = Path(__file__).parent
WIDTH = 8
TEXTS = [
    "a dog runs",
    "",
    "The RED Café, and a Dog",
    "  red  ",
    "the dog runs and " * 70 + "a red cafe " * 30,  # between 256 and 512 tokens
    "red " * 300 + "the dog " * 300,
]
POOLING, TRANSFORMER = "1_Pooling/config.json", "sentence_bert_config.json"
MODEL, TOKENIZER = "config_sentence_transformers.json", "tokenizer_config.json"
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
FLAGS = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token")
PROMPT = {"prompts": {"query": "the red: ", "document": "a dog: "}, "default_prompt_name": "query"}

# Each variant has `files`, whose JSON is merged into the base model's (None deletes the file), and
# `modules`, which follow Pooling: a class name, or for Dense the settings that differ from the default.
VARIANTS = {
    **{mode: {"files": {POOLING: {"pooling_mode": mode}}} for mode in MODES},
    "mode list": {"files": {POOLING: {"pooling_mode": list(MODES[::-1])}}},
    "all flags": {"files": {POOLING: {f"pooling_mode_{flag}": True for flag in FLAGS}}},
    "cls flag": {"files": {POOLING: {"pooling_mode_cls_token": True}}},
    "no flag": {"files": {POOLING: {"pooling_mode_cls_token": False}}},
    "mode and flag": {"files": {POOLING: {"pooling_mode": "max", "pooling_mode_cls_token": True}}},
    "dense": {"modules": [{}]},
    "module chain": {
        "modules": [
            *("Normalize", {"activation_function": "torch.nn.modules.activation.ReLU"}, "Dropout"),
            {"activation_function": "torch.nn.modules.activation.Sigmoid"},
            *({"activation_function": "torch.nn.modules.linear.Identity", "bias": False}, "Normalize"),
        ]
    },
    "truncate_dim": {"files": {MODEL: {"truncate_dim": 5}}, "modules": ["Normalize"]},
    "max_seq_length 6": {"files": {TRANSFORMER: {"max_seq_length": 6}}},
    "max_seq_length 256": {"files": {TRANSFORMER: {"max_seq_length": 256}}},
    "cls, max_seq_length 256": {
        "files": {POOLING: {"pooling_mode": "cls"}, TRANSFORMER: {"max_seq_length": 256}}
    },
    "older file name": {"files": {TRANSFORMER: None, "sentence_roberta_config.json": {"max_seq_length": 6}}},
    "model_max_length": {"files": {TOKENIZER: {"model_max_length": 7}}},
    "max_position_embeddings": {"files": {TOKENIZER: {"model_max_length": 10**30}}},
    "left truncation": {
        "files": {TOKENIZER: {"truncation_side": "left"}, TRANSFORMER: {"max_seq_length": 6}}
    },
    "left padding": {"files": {TOKENIZER: {"padding_side": "left"}, POOLING: {"pooling_mode": list(MODES)}}},
    "cased": {"files": {TOKENIZER: {"do_lower_case": False}}},
    "accents": {"files": {TOKENIZER: {"strip_accents": False}}},
    "do_lower_case": {"files": {TOKENIZER: {"do_lower_case": False}, TRANSFORMER: {"do_lower_case": True}}},
    "default prompt": {"files": {MODEL: PROMPT}},
    "unused prompt": {"files": {MODEL: PROMPT | {"default_prompt_name": None}}},
    "excluded prompt": {
        "files": {MODEL: PROMPT, POOLING: {"include_prompt": False, "pooling_mode": list(MODES)}}
    },
    "no modules": {"files": {"modules.json": None, POOLING: None}},
    "causal": {
        "files": {"modules.json": None, POOLING: None, "config.json": {"architectures": ["BertForCausalLM"]}}
    },
}


def write_variant(directory, base_directory=DIRECTORY / "base", width=WIDTH, files=None, modules=()):
    """Writes the files of `base_directory` with one variant's changes, and returns `directory`."""
    directory.mkdir(parents=True)
    contents = {POOLING: {"embedding_dimension": width}, TRANSFORMER: {}, MODEL: {}}
    for path in base_directory.iterdir():
        if path.name.endswith("config.json"):
            contents[path.name] = json.loads(path.read_text())
        else:
            (directory / path.name).symlink_to(path)
    paths, rng = {"": "Transformer", "1_Pooling": "Pooling"}, np.random.default_rng(0)
    for module in modules:
        class_name = module if isinstance(module, str) else "Dense"
        paths[path := f"{len(paths)}_{class_name}"] = class_name
        (directory / path).mkdir()
        if class_name == "Dense":
            contents[f"{path}/config.json"] = {"in_features": width, "out_features": width - 1} | module
            tensors = {"linear.weight": rng.standard_normal((width - 1, width), np.float32) / width**0.5}
            if module.get("bias", True):
                tensors["linear.bias"] = rng.standard_normal(width - 1, np.float32)
            safetensors.numpy.save_file(tensors, directory / path / "model.safetensors")
            width -= 1
        elif class_name == "Dropout":
            contents[f"{path}/config.json"] = {"dropout": 0.5}
    contents["modules.json"] = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{class_name}"}
        for index, (path, class_name) in enumerate(paths.items())
    ]
    for name, change in (files or {}).items():
        contents[name] = contents.get(name, {}) | change if isinstance(change, dict) else change
    for name, content in contents.items():
        if content is None:
            (directory / name).unlink(missing_ok=True)
        else:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(json.dumps(content))
    return directory

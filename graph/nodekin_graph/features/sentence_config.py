"""Reads the configuration files of a sentence-transformers model into `TextSettings`.

A setting that changes the output of `SentenceTransformer.encode` is either applied or rejected.
"""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Struct

from nodekin_graph.arrays import Array
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.features.text_settings import (
    ACTIVATIONS,
    DEFAULT_MAX_TOKENS,
    Dense,
    Normalize,
    PoolingMode,
    PositiveInt,
    TextSettings,
)

# Every file that this module may read, as patterns for a download.
CONFIG_PATTERNS = (
    *("modules.json", "config.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("tokenizer_config.json", "chat_template.jinja", "*/config.json", "[0-9]*_*/model.safetensors"),
)
_UNLIMITED_TOKENS = 10**9  # transformers writes 10^30 for a tokenizer with no limit
# The older form of `pooling_mode`, in the order of concatenation.
_MODE_BY_FLAG: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_BERT_ATTRIBUTE_BY_KEY = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Keys of a module's config that are supported with this value only.
_REQUIRED_TRANSFORMER_VALUES = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_REQUIRED_MODULE_VALUES = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class SentenceConfig(NamedTuple):
    """The settings and weights that a sentence-transformers directory specifies."""

    settings: TextSettings
    tensors: dict[str, Array]  # the weights of the Dense modules
    has_pooling_module: bool
    token_width: int | None  # the input width that the Pooling module expects


class _ModuleEntry(Struct):
    type: str
    path: str = ""


class _ModelConfig(Struct):
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _NetworkConfig(Struct):
    architectures: list[str] | None = None
    is_causal: bool = True
    max_position_embeddings: int | None = None
    n_positions: int | None = None  # GPT-2's name for it


class _TokenizerConfig(Struct):
    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] | None = None
    chat_template: Any = None


class _TransformerConfig(Struct):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    unpad_inputs: bool | None = None  # changes only the speed


class _PoolingConfig(Struct):
    pooling_mode: PoolingMode | tuple[PoolingMode, ...] = ()
    include_prompt: bool = True
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None


class _DenseConfig(Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"


def read_sentence_config(directory: Path, truncation_side: Literal["left", "right"]) -> SentenceConfig:
    """Reads the configuration files in `directory`. Raises InputError for an unsupported setting.

    `truncation_side` is the value in tokenizer.json, which applies unless tokenizer_config.json sets one.
    """
    model_config = _read_json(directory / "config_sentence_transformers.json", _ModelConfig)
    network_config = _read_json(directory / "config.json", _NetworkConfig)
    tokenizer_config = _read_json(directory / "tokenizer_config.json", _TokenizerConfig)
    tokenizer_fields = _read_json(directory / "tokenizer_config.json", dict[str, Any])
    transformer_config = _read_transformer_config(directory)
    if module_paths := _list_modules(directory):
        pooling_modes, pooling_config = _read_pooling_config(module_paths[0][1] / "config.json")
    elif tokenizer_config.chat_template or (directory / "chat_template.jinja").exists():
        raise InputError(
            f"{directory} has a chat template and no modules.json; chat templates are not supported, "
            "so choose another text model"
        )
    else:
        is_causal = network_config.is_causal and (network_config.architectures or [""])[0].endswith(
            "ForCausalLM"
        )
        pooling_modes, pooling_config = ("lasttoken" if is_causal else "mean",), _PoolingConfig()
    modules, tensors = _read_output_modules(module_paths[1:])
    settings = TextSettings(
        prompt=_get_default_prompt(model_config, directory),
        lowercase=transformer_config.do_lower_case,
        bert_normalizer={
            attribute: tokenizer_fields[key]
            for key, attribute in _BERT_ATTRIBUTE_BY_KEY.items()
            if isinstance(tokenizer_fields.get(key), bool)
        },
        max_tokens=transformer_config.max_seq_length or _get_token_limit(tokenizer_config, network_config),
        truncation_side=tokenizer_config.truncation_side or truncation_side,
        pooling_modes=pooling_modes,
        include_prompt=pooling_config.include_prompt,
        modules=modules,
        max_width=model_config.truncate_dim,
    )
    token_width = pooling_config.embedding_dimension or pooling_config.word_embedding_dimension
    return SentenceConfig(settings, tensors, bool(module_paths), token_width)


def _get_token_limit(tokenizer_config: _TokenizerConfig, network_config: _NetworkConfig) -> int:
    """Returns the lowest limit that the tokenizer or the network sets, or else DEFAULT_MAX_TOKENS."""
    limits = (
        tokenizer_config.model_max_length,
        network_config.max_position_embeddings,
        network_config.n_positions,
    )
    return min(
        (int(limit) for limit in limits if limit and 1 <= limit < _UNLIMITED_TOKENS),
        default=DEFAULT_MAX_TOKENS,
    )


def _read_json[Config](path: Path, config_type: type[Config], required: bool = False) -> Config:
    """Reads a JSON file. An absent one counts as `{}`, unless it is `required` or a broken symbolic link."""
    try:
        content = path.read_bytes() if required or path.exists(follow_symlinks=False) else b"{}"
        # Unlike msgspec's parser, Python's accepts NaN and Infinity.
        return msgspec.convert(json.loads(content), config_type)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _read_module_config[Config: Struct](
    path: Path, config_type: type[Config], allowed_values: dict[str, Any], required: bool = False
) -> Config:
    """Reads a module's config. Rejects a key outside `config_type`, unless it is empty or allowed."""
    for key, value in _read_json(path, dict[str, Any], required).items():
        if value and key not in config_type.__struct_fields__ and value != allowed_values.get(key):
            raise InputError(
                f"{path} sets {quote_value(key)} to {quote_value(value)}, which is not supported"
            )
    return _read_json(path, config_type)


def _list_modules(directory: Path) -> list[tuple[str, Path]]:
    """Returns the class name and directory of each module after the Transformer. The first is Pooling."""
    path = directory / "modules.json"
    if not path.exists(follow_symlinks=False):
        directory_names = {entry.name for entry in directory.glob("[0-9]*_*/")} - {"2_Normalize"}
        if directory_names - {"1_Pooling"}:
            raise InputError(
                f"{path} is missing, and is needed for the modules {format_list(sorted(directory_names))}"
            )
        return [("Pooling", directory / name) for name in directory_names]
    entries = _read_json(path, list[_ModuleEntry])
    class_names = [
        entry.type.rpartition(".")[2] if entry.type.startswith("sentence_transformers.") else entry.type
        for entry in entries
    ]
    is_supported = (
        class_names[:2] == ["Transformer", "Pooling"]
        and Path(entries[0].path) == Path()
        and set(class_names[2:]) <= {"Dense", "Normalize", "Dropout"}
    )
    if not is_supported:
        raise InputError(
            f"{path} lists the modules {format_list(class_names)}; expected a Transformer in the "
            "top-level directory, then Pooling, then only Dense, Normalize or Dropout"
        )
    for entry in entries:
        if Path(entry.path).is_absolute() or ".." in Path(entry.path).parts:
            raise InputError(f"{path} names the path {quote_value(entry.path)}, which is outside {directory}")
    return [(name, directory / entry.path) for name, entry in zip(class_names[1:], entries[1:])]


def _read_transformer_config(directory: Path) -> _TransformerConfig:
    """Reads the Transformer module's config, which early releases named after the architecture."""
    path = directory / "sentence_bert_config.json"
    if not path.exists(follow_symlinks=False):
        path = min(directory.glob("sentence_*_config.json"), default=path)
    return _read_module_config(path, _TransformerConfig, _REQUIRED_TRANSFORMER_VALUES)


def _read_pooling_config(path: Path) -> tuple[tuple[PoolingMode, ...], _PoolingConfig]:
    config = _read_module_config(path, _PoolingConfig, dict.fromkeys(_MODE_BY_FLAG, True), required=True)
    if isinstance(config.pooling_mode, str):
        return (config.pooling_mode,), config
    fields = _read_json(path, dict[str, Any])
    flagged_modes = tuple(mode for flag, mode in _MODE_BY_FLAG.items() if fields.get(flag))
    return config.pooling_mode or flagged_modes or ("mean",), config


def _read_output_modules(
    module_paths: list[tuple[str, Path]],
) -> tuple[tuple[Dense | Normalize, ...], dict[str, Array]]:
    """Returns the modules that follow pooling, and their tensors. Dropout has no effect in inference."""
    modules, tensors = list[Dense | Normalize](), dict[str, Array]()
    for class_name, directory in module_paths:
        if class_name == "Normalize":
            _read_module_config(directory / "config.json", Normalize, _REQUIRED_MODULE_VALUES)
            modules.append(Normalize())
        elif class_name == "Dense":
            module, module_tensors = _read_dense_module(directory)
            tensors |= {f"{len(modules)}.{name}": tensor for name, tensor in module_tensors.items()}
            modules.append(module)
    return tuple(modules), tensors


def _read_dense_module(directory: Path) -> tuple[Dense, dict[str, Array]]:
    config_path, weights_path = directory / "config.json", directory / "model.safetensors"
    config = _read_module_config(config_path, _DenseConfig, _REQUIRED_MODULE_VALUES, required=True)
    activation = config.activation_function.rpartition(".")[2]
    if not config.activation_function.startswith("torch.nn.") or activation not in ACTIVATIONS:
        raise InputError(
            f"{config_path} sets activation_function to {quote_value(config.activation_function)}, "
            f"expected one of torch.nn's {format_list(ACTIVATIONS)}"
        )
    if not weights_path.is_file():
        raise InputError(
            f"{weights_path} is missing. pytorch_model.bin is a pickle and is never loaded; "
            "load and save the model with sentence-transformers to convert it"
        )
    try:
        tensors = safetensors.numpy.load_file(weights_path)
    except Exception as error:  # a damaged file and a dtype that numpy lacks raise unrelated errors
        raise InputError(f"{weights_path} cannot be read: {error}") from None
    expected_shapes: dict[str, tuple[int, ...]] = {"linear.weight": (config.out_features, config.in_features)}
    if config.bias:
        expected_shapes["linear.bias"] = (config.out_features,)
    if (shapes := {name: tensor.shape for name, tensor in tensors.items()}) != expected_shapes:
        raise InputError(f"{weights_path} has the tensors {shapes}, expected {expected_shapes}")
    weights = {name.removeprefix("linear."): tensor.astype(np.float32) for name, tensor in tensors.items()}
    return Dense(activation), weights


def _get_default_prompt(config: _ModelConfig, directory: Path) -> str:
    prompts = {"query": None, "document": None} | config.prompts  # sentence-transformers predefines these two
    if config.default_prompt_name is None:
        return ""
    if config.default_prompt_name not in prompts:
        raise InputError(
            f"{directory / 'config_sentence_transformers.json'} sets default_prompt_name to "
            f"{quote_value(config.default_prompt_name)}, expected one of {format_list(prompts)}"
        )
    return prompts[config.default_prompt_name] or ""

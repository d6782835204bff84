"""A pretrained sentence model, which runs on ONNX Runtime in both training and serving."""

import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from nodekin_graph.arrays import Array, FloatArray, split_range
from nodekin_graph.errors import InputError, StateError, UserError, format_list
from nodekin_graph.features.text_settings import TextSettings, apply_modules, pool_tokens
from nodekin_graph.files.checksums import wrap_corruption_errors
from nodekin_graph.onnx_session import open_session
from nodekin_graph.threads import get_thread_count

GRAPH_FILE = "text-model.onnx"
TOKENIZER_FILE = "text-tokenizer.json"
SETTINGS_FILE = "text-settings.json"
TENSORS_FILE = "text-modules.safetensors"
TEXT_MODEL_FILES = (GRAPH_FILE, TOKENIZER_FILE, SETTINGS_FILE, TENSORS_FILE)
BATCH_SIZE = 32
MAX_TOKEN_PAIRS = BATCH_SIZE * 256**2  # in one run of the graph, whose attention needs memory for each
MAX_CHARACTERS_PER_TOKEN = 64  # bounds the tokenizer's work on a text that is truncated anyway
MAX_PROBE_TOKENS = 1024
_GRAPH_PATHS = ("model.onnx", "onnx/model.onnx")
_INPUT_NAMES = ("input_ids", "token_type_ids", "attention_mask", "position_ids")


class TextModel:
    """Embeds texts with a tokenizer, an ONNX graph, pooling and optional output modules."""

    def __init__(
        self, graph_path: Path, tokenizer_path: Path, settings: TextSettings, tensors: dict[str, Array]
    ) -> None:
        self._files = {GRAPH_FILE: graph_path, TOKENIZER_FILE: tokenizer_path}
        self._settings = settings
        self._tensors = tensors
        with _wrap_load_errors(tokenizer_path.parent):
            self._tokenizer = _compile_tokenizer(tokenizer_path, settings)
            self._session = open_session(graph_path.read_bytes())
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]
        if unknown_names := [name for name in self._input_names if name not in _INPUT_NAMES]:
            raise InputError(
                f"{graph_path} has the inputs {format_list(unknown_names)}, expected only "
                f"{format_list(_INPUT_NAMES)}"
            )

    @classmethod
    def read(
        cls, directory: Path, file_names: Container[str], default_settings: TextSettings
    ) -> TextModel | None:
        """Loads the text model of a model directory whose manifest lists `file_names`, if it has one.

        `default_settings` apply if `file_names` has no settings file.
        """
        if GRAPH_FILE not in file_names:
            return None
        settings = default_settings
        tensors = {}
        with wrap_corruption_errors(directory):
            if SETTINGS_FILE in file_names:
                settings = msgspec.json.decode((directory / SETTINGS_FILE).read_bytes(), type=TextSettings)
            if TENSORS_FILE in file_names:
                tensors = safetensors.numpy.load((directory / TENSORS_FILE).read_bytes())
        return cls(directory / GRAPH_FILE, directory / TOKENIZER_FILE, settings, tensors)

    @classmethod
    def from_name(cls, name: str) -> TextModel:
        """Loads a sentence-transformers model from the directory `name`, or else from the hub."""
        from nodekin_graph.features.hub import download_model
        from nodekin_graph.features.sentence_config import CONFIG_PATTERNS, read_sentence_config

        patterns = ("tokenizer.json", *_GRAPH_PATHS, *CONFIG_PATTERNS)
        directory = Path(name) if Path(name).is_dir() else download_model(name, patterns)
        graph_paths = [directory / path for path in _GRAPH_PATHS if (directory / path).is_file()]
        if not graph_paths or not (tokenizer_path := directory / "tokenizer.json").is_file():
            raise InputError(
                f"the text model {name} needs tokenizer.json and one of {format_list(_GRAPH_PATHS)}; "
                "choose a model that includes an ONNX export"
            )
        with _wrap_load_errors(directory):
            truncation = _import_tokenizers().Tokenizer.from_file(tokenizer_path).truncation
        config = read_sentence_config(directory, truncation.direction if truncation else "right")
        model = cls(graph_paths[0], tokenizer_path, config.settings, config.tensors)
        with _wrap_load_errors(directory):
            if config.has_pooling_module:
                model._select_token_output(config.token_width)
            model._check_long_text()
        return model

    def write(self, directory: Path) -> None:
        """Writes the graph, the tokenizer, the settings and any module weights to `directory`."""
        for name, path in self._files.items():
            shutil.copyfile(path, directory / name)
        (directory / SETTINGS_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self._settings)))
        if self._tensors:
            (directory / TENSORS_FILE).write_bytes(safetensors.numpy.save(self._tensors))

    @cached_property
    def width(self) -> int:
        """The length of an embedding."""
        return len(self._embed_batch(["a"])[0])

    def embed_texts(self, texts: list[str]) -> FloatArray:
        """Returns [len(texts), width] unit vectors. Texts are batched by length, to reduce padding."""
        order = np.argsort([len(text) for text in texts])
        embeddings = np.empty((len(texts), self.width), np.float32)
        for start, stop in split_range(0, len(texts), BATCH_SIZE):
            embeddings[order[start:stop]] = self._embed_batch([texts[index] for index in order[start:stop]])
        return embeddings

    def _select_token_output(self, token_width: int | None) -> None:
        """Selects the graph's first output of shape [texts, tokens, `token_width`]."""
        shapes = [
            output.shape for output in self._session.run(None, self._make_inputs(self._tokenize_texts(["a"])))
        ]
        for index, shape in enumerate(shapes):
            if len(shape) == 3 and token_width in (None, shape[2]):
                self._settings = msgspec.structs.replace(self._settings, output_index=index)
                return
        raise InputError(
            f"{self._files[GRAPH_FILE]} has outputs of shapes {shapes}, but its Pooling module needs token "
            f"states of shape (texts, tokens, {token_width or 'width'})"
        )

    def _check_long_text(self) -> None:
        """Embeds a long text at load time, because a write that is already in a store's log must not fail."""
        self.embed_texts(["a"])
        try:
            self.embed_texts(["a " * min(self._settings.max_tokens, MAX_PROBE_TOKENS)])
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(
                f"{self._files[GRAPH_FILE]} fails on a text within its limit of {self._settings.max_tokens} "
                f"tokens; lower max_seq_length in sentence_bert_config.json ({error})"
            ) from None

    @cached_property
    def _excluded_token_count(self) -> int:
        """The number of leading tokens that pooling skips: those of the prompt, without a final separator."""
        if self._settings.include_prompt or not self._settings.prompt:
            return 0
        ids = self._tokenizer.encode(self._settings.prompt).ids
        last_token = self._tokenizer.added_tokens.get(ids[-1]) if ids else None
        return len(ids) - bool(last_token and last_token.special)

    def _tokenize_texts(self, texts: list[str]) -> list[Any]:
        max_characters = MAX_CHARACTERS_PER_TOKEN * self._settings.max_tokens
        character_range = (
            slice(max_characters)
            if self._settings.truncation_side == "right"
            else slice(-max_characters, None)
        )
        prompted_texts = [self._settings.prompt + text[character_range] for text in texts]
        return list(self._tokenizer.encode_batch(prompted_texts))

    def _make_inputs(self, encodings: list[Any]) -> dict[str, Array]:
        """Returns right-padded graph inputs. Left padding would make token positions depend on the batch."""
        length = max(1, *map(len, encodings))
        arrays = np.zeros((len(_INPUT_NAMES), len(encodings), length), np.int64)
        for row, encoding in enumerate(encodings):
            arrays[:3, row, : len(encoding)] = encoding.ids, encoding.type_ids, encoding.attention_mask
        arrays[3] = np.arange(length)
        return {name: array for name, array in zip(_INPUT_NAMES, arrays) if name in self._input_names}

    def _embed_batch(self, texts: list[str]) -> Array:
        encodings = self._tokenize_texts(texts)
        texts_per_run = max(1, MAX_TOKEN_PAIRS // max(1, *map(len, encodings)) ** 2)
        pooled_batches = [
            self._pool_batch(encodings[start:stop])
            for start, stop in split_range(0, len(texts), texts_per_run)
        ]
        return apply_modules(np.concatenate(pooled_batches), self._settings, self._tensors)

    def _pool_batch(self, encodings: list[Any]) -> Array:
        states: Array = self._session.run(None, self._make_inputs(encodings))[self._settings.output_index]
        if states.ndim == 2:  # the graph includes pooling
            return states
        positions, lengths = np.arange(states.shape[1]), np.array([[len(tokens)] for tokens in encodings])
        mask = (positions >= self._excluded_token_count) & (positions < lengths)
        return np.hstack([pool_tokens(states, mask, mode) for mode in self._settings.pooling_modes])


@contextmanager
def _wrap_load_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # neither library's errors share a base class
        raise InputError(f"the text model in {directory} cannot be loaded: {error}") from None


def _import_tokenizers() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise StateError("a text model requires the tokenizers package; run pip install '.[text]'") from None
    return tokenizers


def _compile_tokenizer(path: Path, settings: TextSettings) -> Any:
    tokenizers = _import_tokenizers()
    tokenizers.set_max_threads(get_thread_count())
    tokenizer = tokenizers.Tokenizer.from_file(path)
    normalizers = tokenizers.normalizers
    tokenizer.truncation = tokenizers.Truncation(settings.max_tokens, direction=settings.truncation_side)
    tokenizer.padding = None
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        for attribute, value in settings.bert_normalizer.items():
            setattr(normalizer, attribute, value)
    if settings.lowercase:
        steps = [normalizers.Lowercase(), *([] if normalizer is None else [normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer.compile()

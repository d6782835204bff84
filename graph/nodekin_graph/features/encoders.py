"""One encoder for each kind of column. Each is fitted in training and saved in the model's manifest.

`fit(column, values)` creates an encoder. `encode(values, out)` writes into `out`, a zeroed array of shape
[len(values), width], and leaves the row of a missing value zero.
"""

import math
import re
import unicodedata
from collections import Counter
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from msgspec import Struct

from nodekin_graph.arrays import Array, FloatArray
from nodekin_graph.parsing import Values, is_text, parse_numbers, to_matrix
from nodekin_graph.schema import Kind

VOCABULARY_SIZE = 1024
# A limit is this quantile of the training values, widened by a margin, so that outliers do not set it.
LIMIT_QUANTILE = 0.995
NUMBER_MARGIN = 1.0  # after asinh: about 2.7 times as far from the median
NORM_MARGIN = 1.5  # multiplies the quantile of the norms
# Chinese and Japanese text has no spaces, so each of its characters is one word.
_WORD_PATTERN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


# A model's id hashes its encoders, so a field that an earlier format lacks must be omitted at its default.
class _Encoder(Struct, frozen=True, dict=True, omit_defaults=True, tag_field="kind"):
    column: str


def _get_upper_limit(values: Array) -> float:
    """Returns the LIMIT_QUANTILE of the values, or 0 if that is negative or there are none."""
    return max(float(np.quantile(values, LIMIT_QUANTILE, method="lower")), 0) if len(values) else 0


class NumberEncoder(_Encoder, frozen=True, tag="number"):
    """Encodes a number as a presence flag and the asinh of its scaled distance from the median.

    asinh is linear near the median and logarithmic in long tails.
    """

    center: float
    scale: float
    limits: tuple[float, float] | None = None  # the encoded value is clipped to this range

    @classmethod
    def fit(cls, column: str, values: pa.Array) -> Self:
        """Fits the center, the scale and the clipping limits to the non-null `values`."""
        floats = cls._to_floats(values.drop_null())
        if not len(floats):
            return cls(column, 0.0, 1.0, (-NUMBER_MARGIN, NUMBER_MARGIN))
        center = float(np.median(floats))
        # Values at the median are excluded, so that a column of mostly zeros keeps its other values.
        deviations = floats[floats != center] - center
        scale = float(np.median(np.abs(deviations))) if len(deviations) else abs(center) or 1.0
        encoded_values = np.arcsinh(deviations / scale)
        lower_margin, upper_margin = (
            _get_upper_limit(sign * encoded_values) + NUMBER_MARGIN for sign in (-1, 1)
        )
        return cls(column, center, scale, (-lower_margin, upper_margin))

    @staticmethod
    def _to_floats(values: pa.Array) -> Array:
        return np.asarray(
            (parse_numbers(values) if is_text(values.type) else values).to_numpy(zero_copy_only=False)
        )

    @property
    def width(self) -> int:
        return 2

    def encode(self, values: pa.Array, out: FloatArray) -> None:
        """Writes the presence flag to column 0 of `out`, and the encoded number to column 1."""
        floats = self._to_floats(values)
        is_present = ~np.isnan(floats)
        out[:, 0] = is_present
        encoded_values = np.arcsinh((floats[is_present] - self.center) / self.scale)
        out[is_present, 1] = encoded_values.clip(*self.limits) if self.limits else encoded_values


class DateEncoder(NumberEncoder, frozen=True, tag="date"):
    """Encodes a timestamp as a number of days, followed by its phase in the year and in the week."""

    @staticmethod
    def _to_floats(values: pa.Array) -> Array:
        if is_text(values.type):  # timestamps with nanosecond precision are stored as text
            values = pa.array(np.array(values.to_pylist(), "M8[us]"))
        return np.asarray(values.cast(pa.int64()).to_numpy(zero_copy_only=False) / 86_400e6)  # days

    @property
    def width(self) -> int:
        return 6

    def encode(self, values: pa.Array, out: FloatArray) -> None:
        """Writes the two columns of a number, then the sines and the cosines of the two phases."""
        super().encode(values, out)
        angles = self._to_floats(values)[:, None] * (2 * np.pi / np.array([365.2425, 7.0]))
        out[:, 2:] = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)])) / 2


class VectorEncoder(_Encoder, frozen=True, tag="vector"):
    """Standardizes each dimension. A dimension that is mostly zero is not centered, so it stays sparse."""

    centers: tuple[float, ...]
    scales: tuple[float, ...]
    max_norm: float = 0  # a longer encoded vector is scaled down to this norm; 0 means no limit

    @classmethod
    def fit(cls, column: str, values: pa.Array, standardize: bool = True) -> Self:
        """Fits the norm limit to the non-null `values`, and if `standardize` the centers and scales."""
        rows = to_matrix(values.drop_null()).astype(np.float64)
        if standardize:
            centers, scales = cls._fit_scaling(rows)
        else:
            centers, scales = np.zeros(rows.shape[1]), np.ones(rows.shape[1])
        norms = np.linalg.norm((rows - centers) / scales, axis=1)
        max_norm = NORM_MARGIN * _get_upper_limit(norms[norms > 0]) or math.sqrt(rows.shape[1])
        return cls(column, tuple(centers.tolist()), tuple(scales.tolist()), max_norm)

    @staticmethod
    def _fit_scaling(rows: Array) -> tuple[Array, Array]:
        """Returns the center and scale of each dimension. A sparse one is scaled by its nonzero values."""
        nonzero_counts = np.count_nonzero(rows, axis=0)
        centers = np.where(nonzero_counts > len(rows) / 2, rows.sum(axis=0) / max(len(rows), 1), 0)
        sample_counts = np.where(centers != 0, len(rows), np.maximum(nonzero_counts, 1))
        scales = np.sqrt(np.square(rows - centers).sum(axis=0) / sample_counts)
        scales = np.where(scales > 1e-6 * np.abs(centers) + 1e-30, scales, np.maximum(np.abs(centers), 1))
        return centers, scales

    @classmethod
    def create_identity(cls, column: str, width: int) -> Self:
        """Returns an encoder that copies vectors unchanged, as an imported model requires."""
        return cls(column, (0.0,) * width, (1.0,) * width)

    @property
    def is_identity(self) -> bool:
        """Whether it copies vectors unchanged."""
        return self == self.create_identity(self.column, self.width)

    @cached_property
    def _centers_and_scales(self) -> tuple[FloatArray, FloatArray]:
        return np.array(self.centers, np.float32), np.array(self.scales, np.float32)

    @property
    def width(self) -> int:
        return len(self.centers)

    def encode(self, values: Values, out: FloatArray) -> None:
        """Writes the standardized vectors to `out`, each with a norm of at most `max_norm`."""
        centers, scales = self._centers_and_scales
        with np.errstate(over="ignore"):
            np.divide(to_matrix(values) - centers, scales, out=out)
            if self.max_norm and (squared_norms := np.vecdot(out, out)).max(initial=0) > self.max_norm**2:
                # A norm that overflows makes the row NaN, which reads, writes and builds all reject.
                norms = np.sqrt(np.where(np.isinf(squared_norms), np.nan, squared_norms))
                out *= (self.max_norm / np.maximum(norms, self.max_norm))[:, None]
        if not isinstance(values, np.ndarray) and values.null_count:
            out[values.is_null().to_numpy(zero_copy_only=False)] = 0


class _TokenEncoder(_Encoder, frozen=True):
    """Encodes a value as a unit vector with one IDF-weighted dimension for each frequent token.

    Rare and unseen tokens are ignored. A token that occurs once would only let the model memorize a node.
    """

    vocabulary: tuple[str, ...]
    rarities: tuple[float, ...]  # the inverse document frequency of each token

    @staticmethod
    def tokenize(value: Any) -> set[str]:
        """Returns the distinct tokens of a non-null value."""
        raise NotImplementedError

    @classmethod
    def fit(cls, column: str, values: pa.Array) -> Self:
        """Selects up to VOCABULARY_SIZE tokens, ordered by descending frequency and then by name."""
        documents = values.drop_null().to_pylist()
        document_counts = Counter(token for value in documents for token in cls.tokenize(value))
        min_count = 2 if len(documents) >= 100 else 1
        sort_keys = sorted((-count, token) for token, count in document_counts.items() if count >= min_count)
        vocabulary = tuple(token for _, token in sort_keys[:VOCABULARY_SIZE])
        idf_weights = tuple(
            round(math.log(1 + len(documents) / document_counts[token]), 4) for token in vocabulary
        )
        return cls(column, vocabulary, idf_weights)

    @cached_property
    def _index_by_token(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.vocabulary)}

    @property
    def width(self) -> int:
        return len(self.vocabulary)

    def encode(self, values: pa.Array, out: FloatArray) -> None:
        """Writes the weights of each value's tokens to `out`."""
        rows: list[int] = []
        columns: list[int] = []
        weights: list[float] = []
        index_by_token, idf_weights = self._index_by_token, self.rarities
        for row, value in enumerate(values.to_pylist()):
            if not value:
                continue
            indexes = [index_by_token[token] for token in self.tokenize(value) if token in index_by_token]
            norm = math.hypot(*(idf_weights[index] for index in indexes))
            rows += [row] * len(indexes)
            columns += indexes
            weights += [idf_weights[index] / norm for index in indexes]
        out[rows, columns] = weights


class CategoryEncoder(_TokenEncoder, frozen=True, tag="category"):
    """Encodes a category as a one-hot vector."""

    @staticmethod
    def tokenize(value: str) -> set[str]:
        return {value}


class TagsEncoder(_TokenEncoder, frozen=True, tag="tags"):
    """Encodes a list of tags, with one token for each tag."""

    @staticmethod
    def tokenize(value: list[str | None]) -> set[str]:
        return {tag for tag in value if tag}


class TextEncoder(_TokenEncoder, frozen=True, tag="text"):
    """Encodes a text as a bag of case-folded words."""

    @staticmethod
    def tokenize(value: str) -> set[str]:
        return set(_WORD_PATTERN.findall(unicodedata.normalize("NFKC", value).casefold()))


class SentenceEncoder(_Encoder, frozen=True, tag="sentence"):
    """Centers the vectors that a pretrained sentence model has computed from a text column."""

    centers: tuple[float, ...]

    @classmethod
    def fit(cls, column: str, values: pa.Array) -> Self:
        """Computes the mean of the non-null vectors in `values`."""
        rows = to_matrix(values.drop_null())
        return cls(column, tuple((rows.sum(axis=0) / max(len(rows), 1)).tolist()))

    @property
    def width(self) -> int:
        return len(self.centers)

    def encode(self, values: pa.Array, out: FloatArray) -> None:
        """Writes the sentence vectors in `values`, minus their training mean, to `out`."""
        is_present = values.is_valid().to_numpy(zero_copy_only=False)
        out[is_present] = to_matrix(values.drop_null()) - self.centers


Encoder = (
    NumberEncoder
    | DateEncoder
    | VectorEncoder
    | CategoryEncoder
    | TagsEncoder
    | TextEncoder
    | SentenceEncoder
)

ENCODERS: dict[Kind, type[Encoder]] = {
    "number": NumberEncoder,
    "date": DateEncoder,
    "vector": VectorEncoder,
    "category": CategoryEncoder,
    "tags": TagsEncoder,
    "text": TextEncoder,
}

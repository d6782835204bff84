"""The checksum of a JSON metadata file."""

import json

import msgspec
import pytest

from nodekin_graph.errors import StateError
from nodekin_graph.files.checksums import read_metadata, write_metadata

NEWEST_FORMAT = 4


class Metadata(msgspec.Struct):
    format: int
    value: str = "original"


def write_without_checksum(path, file_format, **fields):
    path.write_text(json.dumps({"format": file_format, "value": "original", **fields}))


@pytest.mark.parametrize(
    ("options", "first_format_with_checksum"),
    [({}, 3), ({"checksum_required_from": 2}, 2), ({"checksum_required_from": 1}, 1)],
)
def test_only_formats_below_the_limit_may_lack_a_checksum(options, first_format_with_checksum, tmp_path):
    path = tmp_path / "metadata.json"
    for file_format in range(1, first_format_with_checksum):
        write_without_checksum(path, file_format)
        assert read_metadata(path, Metadata, NEWEST_FORMAT, **options) == Metadata(file_format)
    for file_format in range(first_format_with_checksum, NEWEST_FORMAT + 1):
        write_without_checksum(path, file_format)
        with pytest.raises(StateError, match=f"has no checksum, which format {file_format} requires"):
            read_metadata(path, Metadata, NEWEST_FORMAT, **options)


@pytest.mark.parametrize("file_format", [1, 3])
def test_a_checksum_that_is_present_is_verified_in_every_format(file_format, tmp_path):
    write_metadata(path := tmp_path / "metadata.json", Metadata(file_format))
    assert read_metadata(path, Metadata, NEWEST_FORMAT) == Metadata(file_format)
    path.write_text(path.read_text().replace("original", "edited"))
    with pytest.raises(StateError, match=r"is damaged: its checksum is \w{16}, expected '\w{16}'"):
        read_metadata(path, Metadata, NEWEST_FORMAT)
    write_without_checksum(path, file_format, checksum=None)
    with pytest.raises(StateError, match="is damaged: its checksum is"):
        read_metadata(path, Metadata, NEWEST_FORMAT)

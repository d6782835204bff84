"""The id hash table."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodekin_graph.errors import InputError
from nodekin_graph.ids import IdTable, pack_ids

TYPE_ID_PAIRS = st.tuples(
    st.integers(0, 1), st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=3)
)


def pack_pairs(pairs):
    type_indexes = np.array([type_index for type_index, _ in pairs], np.uint8)
    return pack_ids([node_id for _, node_id in pairs]), type_indexes


@given(st.lists(st.lists(TYPE_ID_PAIRS, max_size=40), max_size=5), st.lists(TYPE_ID_PAIRS))
def test_the_table_behaves_like_a_dict(batches, queries):
    table, reference = IdTable.create_empty(["user", "item"]), {}
    for batch in batches:
        assert table.add_ids(*pack_pairs(batch)).tolist() == [
            reference.setdefault(pair, len(reference)) for pair in batch
        ]
    assert table.find_ids(*pack_pairs(queries)).tolist() == [reference.get(pair, -1) for pair in queries]
    assert table.get_ids(np.arange(table.count)) == [node_id for _, node_id in reference]


def test_a_hash_depends_only_on_the_type_name_and_the_id():
    two_type_table, one_type_table = IdTable.create_empty(["user", "item"]), IdTable.create_empty(["item"])
    two_type_table.add_ids(*pack_pairs([(0, "7"), (1, "7")]))
    one_type_table.add_ids(*pack_pairs([(0, "7")]))
    assert two_type_table.hashes[0] != two_type_table.hashes[1] == one_type_table.hashes[0]


def test_a_nul_character_is_rejected():
    with pytest.raises(InputError, match=r"must not contain a NUL character, got 'a\\x00b'"):
        pack_ids(["valid", "a\0b"])

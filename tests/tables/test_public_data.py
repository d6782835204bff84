"""Each public data set loads as it was published."""

import pytest

from nodekin_graph.errors import InputError
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph


@pytest.mark.parametrize(
    ("nodes", "edges", "options", "expected_counts", "expected_kinds"),
    [
        ("cora/cora.content", "cora/cora.cites", {}, (2708, 5278), ["vector"]),
        ("cora/nodes.parquet", "cora/edges.csv", {}, (2708, 5278), ["vector"]),
        ("", "pubmed/edges.csv", {}, (19_717, 44_324), []),
        ("", "amazon_photo/edges.csv", {}, (7535, 119_081), []),
        ("", "collegemsg/CollegeMsg.txt", {"time": "3", "directed": True}, (1899, 20_296), []),
        ("", "jodie_wikipedia/ml_wikipedia.txt", {"time": "3"}, (9227, 18_257), []),
        (
            "facebook*/*target.csv",
            "facebook*/*edges.csv",
            {"label": "page_type"},
            (22_470, 171_002),
            ["text"],
        ),
        (
            "twitch/ES/ES[._][jt]*",
            "twitch/ES/*edges.csv",
            {"id": ("new_id",)},
            (4648, 59_382),
            ["tags"] + 4 * ["number"],
        ),
        ("mutag/*node_labels.txt mutag/*indicator.txt", "mutag/*_A.txt", {}, (3371, 3721), ["category"]),
        ("nci1/*node_labels.txt nci1/*indicator.txt", "nci1/*_A.txt", {}, (122_747, 132_753), ["category"]),
    ],
)
def test_public_data_loads_as_published(data, nodes, edges, options, expected_counts, expected_kinds):
    def find_files(patterns):
        return [str(path) for pattern in patterns.split() for path in sorted(data.glob(pattern))]

    graph = load_graph(
        Tables(tuple(map(NodeTable, find_files(nodes))), tuple(map(EdgeTable, find_files(edges))), **options)
    )
    assert (graph.count, len(graph.edges[0].sources)) == expected_counts
    assert [column.kind for column in graph.schema.node_types[0].columns if column.feature] == expected_kinds


def test_movielens_loads_as_published(data):
    movies_path, links_path, ratings_path, tags_path = (
        str(data / f"ml-latest-small/{name}.csv") for name in ("movies", "links", "ratings", "tags")
    )
    nodes = NodeTable(movies_path, "movie"), NodeTable(links_path, "movie")
    graph = load_graph(
        Tables(nodes, (EdgeTable(ratings_path, "user", "movie"), EdgeTable(tags_path, "user", "movie", "z")))
    )
    assert (graph.bounds, len(graph.edges[0].sources)) == ([0, 9742, 9742 + 610], 100_836)
    assert [column.name for column in graph.schema.node_types[0].columns if column.feature] == [
        "title",
        "genres",
    ]


def test_wrong_id_column_is_rejected(data):
    nodes_path, edges_path = (str(data / f"twitch/ES/ES_{name}.csv") for name in ("target", "edges"))
    with pytest.raises(InputError, match="--id 'new_id'"):
        load_graph(Tables((NodeTable(nodes_path),), (EdgeTable(edges_path),)))

"""The table options of the public data sets on which recommendations are measured.

Each function takes the directory of the data sets and a directory for derived files, and returns keyword
arguments of `nodekin_api.train`.
"""

import json
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from nodekin_api.table_arguments import resolve_tables


def prepare_deskdrop(data_directory, work_directory):
    """Each event type is a relation. The largest one, VIEW, is evaluated."""
    return {
        "edges": {("user", "item"): data_directory / "deskdrop" / "interactions.csv.gz"},
        "source_column": "personId",
        "target_column": "contentId",
        "relation_column": "eventType",
        "time": "timestamp",
    }


def prepare_online_retail(data_directory, work_directory):
    """Writes the purchases of registered customers. A return is not a purchase, so it is omitted."""
    path = work_directory / "online-retail.parquet"
    if not path.exists():
        options = pyarrow.csv.ConvertOptions(
            include_columns=["CustomerID", "StockCode", "InvoiceDate", "Quantity"],
            column_types={"StockCode": pa.string()},
        )
        lines = pyarrow.csv.read_csv(
            data_directory / "online_retail" / "transactions.csv.gz", convert_options=options
        )
        pq.write_table(lines.filter(pc.field("Quantity") > 0).drop_null().drop_columns("Quantity"), path)
    return {
        "edges": {("user", "item"): path},
        "source_column": "CustomerID",
        "target_column": "StockCode",
        "time": "InvoiceDate",
    }


def prepare_movielens(data_directory, work_directory, **options):
    """A rating of 4 or more is a like."""
    directory = data_directory / "ml-latest-small"
    return {
        "nodes": {"movie": directory / "movies.csv"},
        "edges": {("user", "movie"): directory / "ratings.csv"},
        "weight": "rating",
        "min_weight": 4,
        **options,
    }


def prepare_collegemsg(data_directory, work_directory):
    """Messages are undirected, so both the sender and the receiver are query nodes."""
    return {"edges": data_directory / "collegemsg" / "CollegeMsg.txt", "time": "3"}


def prepare_photo(data_directory, work_directory):
    """`label` keeps the product category out of the features."""
    directory = data_directory / "amazon_photo"
    return {"nodes": directory / "nodes.parquet", "edges": directory / "edges.csv", "label": "label"}


def prepare_twitch(language, data_directory, work_directory):
    """Writes the node table, whose tags are the published feature numbers."""
    directory = data_directory / "twitch" / language
    features = json.loads((directory / f"{language}.json").read_text())
    tags = [list(map(str, feature_list)) for feature_list in features.values()]
    nodes_path = work_directory / f"twitch-{language}.parquet"
    pq.write_table(pa.table({"id": list(features), "tags": tags}), nodes_path)
    return {"nodes": nodes_path, "edges": directory / f"{language}_edges.csv"}


TIMED_DATASETS = {
    "deskdrop": prepare_deskdrop,
    "online-retail": prepare_online_retail,
    "ml-latest-small": partial(prepare_movielens, time="timestamp"),
    "collegemsg": prepare_collegemsg,
}
UNTIMED_DATASETS = {
    "ml-latest-small": prepare_movielens,
    "amazon-photo": prepare_photo,
    "twitch-ENGB": partial(prepare_twitch, "ENGB"),
    "twitch-ES": partial(prepare_twitch, "ES"),
}


def load_graph(table_options):
    """Returns the graph of the keyword arguments that a function of this module returned."""
    return resolve_tables(None, **table_options).load_graph()


def to_cli_arguments(table_options):
    """Returns the command-line form of the keyword arguments that a function of this module returned."""
    arguments = []
    for name, value in table_options.items():
        if isinstance(value, dict):
            ((types, path),) = value.items()
            value = f"{types if isinstance(types, str) else ':'.join(types)}={path}"
        arguments.append(f"--{name.replace('_', '-')}={value}")
    return arguments

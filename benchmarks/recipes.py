"""Trains and scores models with the config files in models/recipes."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import nodekin_api
from nodekin_graph.parsing import to_matrix

RECIPE_DIRECTORY = Path(__file__).parents[1] / "models" / "recipes"


def get_table_keywords(recipe_name, nodes_path, edges_path):
    """Returns the `nodekin_api` keywords that read two tables with the config file of a recipe."""
    return {"nodes": nodes_path, "edges": edges_path, "config": RECIPE_DIRECTORY / f"{recipe_name}.toml"}


def train_model(table_keywords, directory, train_options):
    """Trains a model into a subdirectory of `directory`, and returns that subdirectory."""
    result = nodekin_api.train(
        **table_keywords, **train_options, compare=False, output_directory=Path(directory, "model")
    )
    return result.model_directory


def evaluate_accuracy(model_directory, table_keywords):
    """Returns the accuracy of an exported model on the test nodes."""
    return nodekin_api.evaluate(model_directory, **table_keywords).labels["accuracy"]


def measure_test_accuracy(table_keywords, train_options):
    """Trains a model in a temporary directory, and returns its accuracy on the test nodes."""
    with tempfile.TemporaryDirectory() as directory:
        return evaluate_accuracy(train_model(table_keywords, directory, train_options), table_keywords)


def read_embeddings(path):
    """Returns the embedding matrix of a Parquet export whose ids are integers, sorted by id."""
    table = pq.read_table(path)
    return to_matrix(table["embedding"].combine_chunks())[np.argsort(table["id"].cast("int64"))]

"""Measures recommendations for unseen MovieLens users, end to end through a running server."""

import csv
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import nodekin_api
from benchmarks.measurement import print_header, print_row, time_call
from benchmarks.processes import run_cli
from nodekin import Client, Node

INPUT_COUNT = 10  # the likes that a query sends as neighbors; the user's other likes are the ground truth
HIT_COUNT = 20
QUERIES_PER_USER = 10


def _read_likes(ratings_path):
    """Returns the movies that each user rated 4 or higher."""
    likes_by_user = defaultdict(list)
    with ratings_path.open() as file:
        for rating in csv.DictReader(file):
            if float(rating["rating"]) >= 4:
                likes_by_user[rating["userId"]].append(rating["movieId"])
    return likes_by_user


def measure_unseen_user_recall(options):
    """Prints Recall@20 against the most popular movies. Users whose id is a multiple of 5 are unseen."""
    directory = options.data / "ml-latest-small"
    training_edges, unseen_likes = [], []
    for user, likes in _read_likes(directory / "ratings.csv").items():
        if int(user) % 5:
            training_edges += [(user, movie) for movie in likes]
        elif len(likes) >= INPUT_COUNT + 5:
            unseen_likes.append(likes)
    rng = np.random.default_rng(0)
    queries = [rng.permutation(likes).tolist() for likes in unseen_likes * QUERIES_PER_USER]
    baseline_recall = _compute_recall(queries, _recommend_popular_movies(training_edges, queries))
    print_header(
        f"{len(unseen_likes)} unseen users, 3 seeds",
        "model",
        "Recall@20",
        "popularity",
        "ratio",
        "`train` time",
    )
    for model_name in ("sage", "gat"):
        runs = [
            _train_and_score_model(directory / "movies.csv", training_edges, queries, model_name, seed)
            for seed in range(3)
        ]
        recalls, seconds = np.transpose(runs)
        print_row(
            model_name,
            f"{recalls.mean():.3f} ± {recalls.std():.3f}",
            f"{baseline_recall:.3f}",
            f"{recalls.mean() / baseline_recall:.2f}x",
            f"at most {seconds.max():.0f} s",
        )


def _recommend_popular_movies(training_edges, queries):
    like_counts = Counter(movie for _, movie in training_edges)
    popular_movies = [movie for movie, _ in like_counts.most_common(HIT_COUNT + INPUT_COUNT)]
    return [
        [movie for movie in popular_movies if movie not in likes[:INPUT_COUNT]][:HIT_COUNT]
        for likes in queries
    ]


def _train_and_score_model(movies_path, training_edges, queries, model_name, seed):
    """Returns the recall of one model, and the seconds that `nodekin train` took."""
    with tempfile.TemporaryDirectory() as directory:
        likes_path, model_directory = Path(directory, "likes.csv"), Path(directory, "model")
        likes_path.write_text("user,movie\n" + "".join(f"{user},{movie}\n" for user, movie in training_edges))
        table_arguments = ["--nodes", f"movie={movies_path}", "--edges", f"user:movie={likes_path}"]
        train_arguments = ["--model", model_name, "--seed", seed, "--no-compare", "--out", model_directory]
        seconds = time_call(run_cli, "train", *table_arguments, *train_arguments)
        build_result = nodekin_api.build_store(
            model_directory,
            nodes={"movie": movies_path},
            edges={("user", "movie"): likes_path},
            output_directory=Path(directory, "store"),
        )
        users = [Node(type="user", neighbors=likes[:INPUT_COUNT]) for likes in queries]
        with (
            nodekin_api.serve(build_result.store_directory, device="cpu") as server,
            Client(server.address) as client,
        ):
            hit_lists = client.recommend(users, "movie", HIT_COUNT)
    return _compute_recall(queries, [[hit.id for hit in hits] for hits in hit_lists]), seconds


def _compute_recall(queries, recommendations):
    """Returns the mean fraction of a query's ground truth that is among its recommended movies."""
    ground_truths = [likes[INPUT_COUNT:] for likes in queries]
    return np.mean(
        [
            len(set(expected_movies) & set(movies)) / len(expected_movies)
            for expected_movies, movies in zip(ground_truths, recommendations)
        ]
    )

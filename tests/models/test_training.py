"""The task `link`, and the epoch loop."""

import dataclasses

import numpy as np
import pytest
import torch

from nodekin_graph.adjacency import Links, get_links
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.embedder import Embedder
from nodekin_graph.errors import InputError
from nodekin_models.backends.cpu import TorchBackend
from nodekin_models.data.splits import GraphSplit
from nodekin_models.data.svd import Spectrum
from nodekin_models.layers import LAYERS
from nodekin_models.recipe import Recipe
from nodekin_models.training import trainer
from nodekin_models.training.gather import SharedTable
from nodekin_models.training.tasks.link import teacher
from nodekin_models.training.tasks.link.batches import BatchSampler
from nodekin_models.training.tasks.link.loss import compute_ranking_loss
from nodekin_models.training.trainer import train
from nodekin_tables.loader import load_graph
from tests.support.fixtures import create_random_network, generate_plain_graph, write_plain_tables
from tests.support.synthetic_graphs import write_planted_groups, write_planted_shop

FAST_OPTIONS = {"dim": 16, "epochs": 1}


def flatten_weights(training_outcome):
    vectors = torch.from_numpy(training_outcome.bundle.assets.known.vectors.copy())
    return torch.cat(
        [tensor.flatten() for tensor in (*training_outcome.bundle.network.parameters(), vectors)]
    )


def create_batch_sampler(graph, embedder, spectra, **options):
    split = GraphSplit(graph, np.ones(graph.count, bool), graph.get_main_channel())
    encodings = np.zeros((graph.count, embedder.manifest.structure.width), np.float32)
    return BatchSampler(split, spectra, Recipe(**options), embedder, encodings, np.random.default_rng(0))


def create_random_embedder(graph):
    network, manifest, assets = create_random_network(graph)
    return Embedder(manifest, TorchBackend(network), manifest.build_layout(assets))


@pytest.mark.parametrize(
    ("model", "sampler"), [*((name, "neighbor") for name in LAYERS), ("sage", "full"), ("gcn", "cluster")]
)
def test_training_finds_planted_groups_and_stops_early(model, sampler, tmp_path):
    recipe = Recipe(model=model, sampler=sampler, parts=10, parts_per_batch=5, dim=16, epochs=50, patience=1)
    training_outcome = train(write_planted_groups(tmp_path), recipe)
    assert training_outcome.validation["unseen node, 3 edges"].ndcg > 0.3  # a random order scores about 0.04
    assert training_outcome.epochs < 50


def test_training_finds_planted_groups_without_known_vectors(tmp_path):
    recipe, losses = Recipe(epochs=3, dim=16, spectral_rank=0, learning_rate=0.01), []
    training_outcome = train(
        write_planted_groups(tmp_path), recipe, lambda progress: losses.append(progress.loss)
    )
    assert np.mean(losses[-10:]) < losses[0] - 1
    assert training_outcome.validation["unseen node, 3 edges"].ndcg > 0.3


def test_the_seed_determines_the_weights(tmp_path):
    graph = write_planted_groups(tmp_path)
    first_weights, same_seed_weights, other_seed_weights = (
        flatten_weights(train(graph, Recipe(seed=seed, **FAST_OPTIONS))) for seed in (1, 1, 2)
    )
    assert torch.equal(first_weights, same_seed_weights)
    assert not torch.equal(first_weights, other_seed_weights)


def test_held_out_nodes_affect_neither_weights_encoders_nor_vectors(tmp_path):
    x, edges = generate_plain_graph(200, 900)
    held_out_ids = [f"n{node}" for node in range(190, 200)]
    changed_x = x | {node_id: np.full(6, 1e3) for node_id in held_out_ids}
    changed_edges = [*edges, *((node_id, "n3") for node_id in held_out_ids)]
    outcomes = []
    for data in ((x, edges), (changed_x, changed_edges)):
        graph = load_graph(write_plain_tables(tmp_path, *data))
        graph = dataclasses.replace(graph, held_out=np.arange(200) >= 190)
        outcomes.append(train(graph, Recipe(**FAST_OPTIONS)))
    assert torch.equal(flatten_weights(outcomes[0]), flatten_weights(outcomes[1]))
    assert outcomes[0].bundle.manifest == outcomes[1].bundle.manifest
    assert outcomes[0].bundle.assets.known.vectors.shape == (190, 16)


def test_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    graph, recipe = write_planted_groups(tmp_path), Recipe(dim=16, epochs=3)
    checkpoint_path = tmp_path / "checkpoint"

    def interrupt_third_epoch(progress):
        if progress.epoch == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(graph, recipe, interrupt_third_epoch, checkpoint_path)
    resumed_progress, other_recipe_progress = [], []
    resumed_outcome = train(graph, recipe, resumed_progress.append, checkpoint_path)
    assert torch.equal(flatten_weights(resumed_outcome), flatten_weights(train(graph, recipe)))
    train(graph, Recipe(**FAST_OPTIONS), other_recipe_progress.append, checkpoint_path)
    assert (resumed_progress[0].epoch, other_recipe_progress[0].epoch) == (3, 1)


def test_the_spectrum_equals_the_truncated_svd(tmp_path):
    spectrum = Spectrum.from_relation(load_graph(write_planted_shop(tmp_path)), 0, 10)
    left_vectors, singular_values, right_vectors = np.linalg.svd(spectrum.sources.matrix.toarray())
    np.testing.assert_allclose(spectrum.values, singular_values[:10], rtol=1e-2)
    for endpoint_factors, exact_vectors in (
        (spectrum.sources, left_vectors[:, :10]),
        (spectrum.targets, right_vectors[:10].T),
    ):
        np.testing.assert_allclose(
            np.linalg.norm(exact_vectors.T @ endpoint_factors.vectors, axis=0), 800**0.5, rtol=0.01
        )


@pytest.mark.parametrize("edge_count", [1, 6])
def test_the_teacher_approximates_an_exact_ridge_regression(tmp_path, edge_count):
    graph = load_graph(write_planted_shop(tmp_path))
    spectrum, input_items = Spectrum.from_relation(graph, 0, 100), np.arange(edge_count) * 10
    matrix, scales = spectrum.sources.matrix.toarray()[:, :400], spectrum.targets.scales[:400]
    penalty = (teacher.BASE_PENALTY + teacher.LOW_DEGREE_PENALTY / edge_count**2) * spectrum.values[-1] ** 2
    gram_matrix = matrix.T @ matrix
    expected = (
        scales[input_items]
        @ np.linalg.solve(gram_matrix + penalty * np.eye(400), gram_matrix)[input_items]
        / scales
    )
    input_links = Links.create_unweighted(np.zeros(edge_count, int), input_items)
    scores = teacher.Teacher(spectrum, graph.get_main_channel()).compute_scores(
        input_links, 1, np.arange(400), np.ones(400, np.float32)
    )
    actual = np.delete(scores[0].numpy(), input_items)
    assert np.corrcoef(actual, np.delete(expected, input_items).clip(0))[0, 1] > 0.99


@pytest.mark.parametrize("fixture_name", ["plain", "shop", "directed"])
@pytest.mark.parametrize("model", ["sage", "gps"])
def test_a_target_edge_is_hidden_in_both_directions(get_fixture, fixture_name, model):
    embedder = open_cpu_embedder(get_fixture(fixture_name, model).model)
    batch_sampler, target_count = create_batch_sampler(get_fixture(fixture_name).graph, embedder, {}), 0
    for _ in range(20):
        batch = batch_sampler.sample_batch()
        query_count = len(batch.targets)
        queries, candidates = np.nonzero(batch.targets)
        target_count += len(queries)
        links = get_links(batch.query_lists.lists, np.arange(query_count))
        links = links.select(links.weights > 0)  # an attention set may contain a target, as in serving
        assert not set(zip(links.destinations, links.neighbors)) & set(zip(queries, candidates))
        stored_neighbors = [neighbor_lists.lists.neighbors for neighbor_lists in batch.stored_lists]
        for nodes in (batch.nodes[query_count:], batch.set_members, *stored_neighbors):
            assert not np.isin(nodes, batch.nodes[:query_count]).any()  # no node aggregates a query node
    assert target_count > 20


@pytest.mark.parametrize(("fanouts", "expected"), [((4, 2), [2, 2, 4]), ((2, 4), [4, 4, 2])])
def test_link_batches_apply_the_first_fanout_to_the_last_layer(tmp_path, fanouts, expected):
    graph = write_planted_groups(tmp_path)
    batch = create_batch_sampler(
        graph, create_random_embedder(graph), {}, layers=3, fanouts=fanouts
    ).sample_batch()
    # Only the maximum is compared, because a sampled neighbor is dropped if it is a query node.
    # The simulated new items lack a vector, and have the same edges in every layer.
    candidates = np.flatnonzero(~batch.lacks_vector[len(batch.targets) :][: batch.targets.shape[1]])
    assert [layer.lists.lengths[candidates].max() for layer in batch.stored_lists] == expected


def test_the_ranking_loss_and_its_gradient_equal_those_of_autograd(tmp_path):
    graph = load_graph(write_planted_shop(tmp_path))
    spectra = {0: Spectrum.from_relation(graph, 0, 8)}
    batch = create_batch_sampler(graph, create_random_embedder(graph), spectra).sample_batch()
    scores = (3 * torch.randn(batch.targets.shape)).requires_grad_()
    logits = 3 * scores.asinh() + torch.from_numpy(batch.odds_multipliers).log()
    logits[batch.input_indices] = -1e4
    losses = (
        compute_ranking_loss(scores, batch),
        torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets)),
    )
    torch.testing.assert_close(*losses)
    gradients = [torch.autograd.grad(loss, scores)[0] for loss in losses]
    torch.testing.assert_close(*gradients, atol=1e-7, rtol=1e-3)


def test_shared_gathers_have_the_gradient_of_plain_indexing():
    table = torch.randn(5, 3, requires_grad=True)
    index_tensors = [torch.tensor([[0, 0], [4, 1]]), torch.tensor([1, 2])]
    gradients = [
        torch.autograd.grad(sum(source[indices].square().sum() for indices in index_tensors), table)[0]
        for source in (table * 2, SharedTable(table * 2))
    ]
    torch.testing.assert_close(*gradients)


def test_training_accepts_one_edge_and_rejects_a_graph_without_edges(tmp_path):
    x, _ = generate_plain_graph(5)
    training_outcome = train(
        load_graph(write_plain_tables(tmp_path, x, [("n0", "n1")])), Recipe(**FAST_OPTIONS)
    )
    assert flatten_weights(training_outcome).isfinite().all()
    with pytest.raises(InputError, match="no edge"):
        train(load_graph(write_plain_tables(tmp_path, x, [])), Recipe(**FAST_OPTIONS))

import itertools
import shutil

import numpy as np
import pytest

from nodekin import DeadlineExceededError, InvalidArgumentError, ModelMismatchError, Ref, reads
from nodekin_server.rpc import servicer
from tests.support.checkpoints import run_checkpoints_in_process
from tests.support.fixtures import assert_close

QUERIES = [Ref(f"n{index}") for index in range(40)]
DERIVATIONS = {
    "whole": lambda vectors: vectors,
    "slice": lambda vectors: vectors[1:3],
    "selection": lambda vectors: vectors[[0, 5]],
    "row": lambda vectors: vectors[2][None],
    "list of rows": lambda vectors: [vectors[0], vectors[3]],
    "iterator": lambda vectors: iter(vectors),
    "mean": lambda vectors: [vectors.mean(axis=0)],
    "np.mean": lambda vectors: np.mean(vectors, axis=0, keepdims=True),
    "weighted mean": lambda vectors: np.ones((1, len(vectors))) @ vectors,
    "arithmetic": lambda vectors: [(vectors[0] + vectors[1]) / 2],
    "normalized": lambda vectors: vectors / np.linalg.norm(vectors, axis=1, keepdims=True),
    "stack": lambda vectors: np.stack([vectors[0], vectors[1]]),
    "concatenation": lambda vectors: np.concatenate([vectors[:1], vectors[4:6]]),
    "cast": lambda vectors: vectors.astype(np.float64),
}
CONVERSIONS = [np.asarray, np.ndarray.tolist, lambda vectors: np.array([vectors[2].tolist()])]


@pytest.fixture
def replicas(get_fixture, serve):
    """Clients of two servers that have the same graph and different models, by model id."""
    return {
        fixture.model.id: serve(fixture) for fixture in (get_fixture("plain"), get_fixture("plain", "gat"))
    }


def get_hit_ids(recommendations):
    return [[hit.id for hit in hits] for hits in recommendations]


def test_split_read_across_mixed_replicas_returns_results_of_one_model(replicas, connect, monkeypatch):
    monkeypatch.setattr(reads, "SPLIT_NODES", 2)
    client = connect([replica.address for replica in replicas.values()])
    while client.info().model == client.info().model:  # until both replicas are connected
        pass
    embeddings, hits = client.embed(QUERIES), client.recommend(QUERIES)
    assert_close(embeddings, replicas[embeddings.model].embed(QUERIES))
    assert get_hit_ids(hits) == get_hit_ids(replicas[hits.model].recommend(QUERIES))
    assert len(client.explain(QUERIES)) == len(QUERIES)


def test_split_read_times_out_if_no_model_replies_twice(get_fixture, serve, connect, monkeypatch):
    counter, original_embed = itertools.count(), servicer.Service.Embed

    def embed_with_new_model_id(self, request):
        reply = original_embed(self, request)  # rejects every request that names an earlier reply's model
        reply.model = str(next(counter))
        return reply

    monkeypatch.setattr(reads, "SPLIT_NODES", 2)
    monkeypatch.setattr(servicer.Service, "Embed", embed_with_new_model_id)
    client = connect(serve(get_fixture("plain")).address)
    with pytest.raises(DeadlineExceededError):
        client.embed(QUERIES, timeout=0.3)


def test_vectors_are_searched_on_a_replica_with_their_model(replicas, connect):
    client = connect([replica.address for replica in replicas.values()])
    for model_id, replica in replicas.items():
        vectors = replica.embed(QUERIES)
        for name, derive in DERIVATIONS.items():
            hits = client.recommend(derive(vectors))
            assert hits.model == model_id, name
            assert get_hit_ids(hits) == get_hit_ids(replica.recommend(derive(vectors))), name
        assert {client.recommend(vectors.tolist(), model=model_id).model for _ in range(4)} == {model_id}
    for convert in CONVERSIONS:
        vectors = client.embed(QUERIES)
        assert {client.recommend(convert(vectors)).model for _ in range(4)} == {vectors.model}


def test_vectors_from_before_a_rollout_are_rejected(get_fixture, serve, connect, tmp_path, monkeypatch):
    run_checkpoints_in_process(monkeypatch)
    old_model, new_model = get_fixture("plain").model, get_fixture("plain", "gat").model
    shutil.copytree(new_model.directory, tmp_path / "models" / "next")
    client = connect(serve(get_fixture("plain"), models=tmp_path / "models").address)
    vectors, (batch,) = client.embed(QUERIES), client.export()
    client.rollout("next")
    for convert in CONVERSIONS:
        with pytest.raises(ModelMismatchError, match=f"{old_model.id}.*{new_model.id}"):
            client.recommend(convert(vectors))
    assert client.recommend(np.ones_like(np.asarray(vectors))).model == new_model.id  # not from any model
    new_vectors = client.embed(QUERIES)
    for derive, stale_vectors in itertools.product(DERIVATIONS.values(), (vectors, batch.embeddings)):
        with pytest.raises(ModelMismatchError):
            client.recommend(derive(stale_vectors))
    assert client.recommend(np.asarray(new_vectors)).model == new_model.id
    assert client.recommend(vectors, model="").model == new_model.id


def test_vectors_of_two_models_cannot_be_combined_in_a_query(replicas):
    client, other_client = replicas.values()
    first_vectors, second_vectors = client.embed(QUERIES), other_client.embed(QUERIES)
    accumulated_vectors = first_vectors.copy()
    accumulated_vectors += second_vectors
    for mixed_vectors in (
        [first_vectors[0], second_vectors[0]],
        first_vectors + second_vectors,
        np.vstack([first_vectors, second_vectors]),
        accumulated_vectors,
    ):
        with pytest.raises(InvalidArgumentError, match="combines embeddings"):
            client.recommend(mixed_vectors)


def test_embeddings_support_ndarray_operations(get_fixture, serve):
    vectors = serve(get_fixture("plain")).embed(QUERIES)
    plain_array = np.array(vectors)
    for name, derive in DERIVATIONS.items():
        np.testing.assert_array_equal(list(derive(vectors)), list(derive(plain_array)), name)
    for compute in (np.sum, np.isfinite, lambda rows: rows @ rows.T, lambda rows: rows[0] @ rows[1]):
        assert type(compute(vectors)) is type(compute(plain_array))
        np.testing.assert_array_equal(compute(vectors), compute(plain_array))

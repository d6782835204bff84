"""A stored node of a temporal model with a session."""

import numpy as np
import pytest
from msgspec.structs import replace

from nodekin import Ref
from nodekin_models.recipe import TEMPORAL_MODELS
from tests.support.fixtures import assert_close
from tests.temporal.conftest import START, write_event_tables

EVENTS = [("p0", "p1", START, 0), ("p0", "p2", START + 5, 0), ("p3", "p4", START + 6, 0)]


@pytest.mark.parametrize("model", TEMPORAL_MODELS)
def test_a_session_equals_events_immediately_before_the_query_time(
    get_temporal_fixture, serve, tmp_path, model
):
    tables = replace(write_event_tables(tmp_path, EVENTS), event_features=())
    client, time = serve(get_temporal_fixture(model, features=()), tables), START + 7.25
    queries = [Ref("p0").with_neighbors(["p3"]), Ref("p1").with_neighbors(["p2", "p4"]), Ref("p0")]
    embeddings = client.embed(queries, time=time)
    assert_close(embeddings, [client.embed([query], time=time)[0] for query in queries])
    assert not np.allclose(embeddings[0], embeddings[2], atol=1e-3)
    assert not {"p0", "p1", "p2", "p3"} & {hit.id for hit in client.recommend(queries[:1], k=20)[0]}
    if model != "tgn":  # in a TGN, a write also changes the memories
        # An event's age includes the number of later events, so both stores need equally many.
        client.add_edges([("p5", "p6")], times=time)
        session_embeddings = client.embed(queries[:1])
        client.remove_edges([("p5", "p6")])
        client.add_edges([("p0", "p3")], times=time)
        assert_close(session_embeddings, client.embed([Ref("p0")]))

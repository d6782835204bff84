"""A temporal model in the replay of `evaluate`."""

import numpy as np

from nodekin_api.temporary_store import open_serving
from nodekin_models.data.event_log import EventLog
from nodekin_models.data.splits import GraphSplit
from nodekin_models.evaluation.replay import Replay
from nodekin_models.evaluation.windows import WITH_REPEATS, ReplayPlan
from tests.support.fixtures import assert_same, export_by_id


def test_the_replay_of_a_model_with_memory_equals_a_full_build(get_temporal_fixture):
    fixture = get_temporal_fixture("tgn")
    log = EventLog(GraphSplit.from_target(fixture.graph, np.ones(fixture.graph.count, bool), None))
    plan = ReplayPlan(log, 3)
    with open_serving() as serving_context:
        scores = Replay(plan, serving_context).compare_models([fixture.model], quick=True).aggregate_scores()
        with serving_context.open_store(fixture.model, log.select_past(plan.start_time)) as store:
            for window in plan.iterate_windows():
                store.write(window.additions)
            embeddings = export_by_id(store.client)
        with serving_context.open_store(fixture.model, log.full_split) as store:
            assert_same(embeddings, export_by_id(store.client))
    assert scores[WITH_REPEATS]["model"]["recall"].mean > 0.7  # the hits are 10 of the 11 other nodes

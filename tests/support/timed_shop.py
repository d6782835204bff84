"""A store of the shop with times and a `min_weight`, and a description of a server's stored data."""

from msgspec.structs import replace

from nodekin_server.store.maintenance import build_store
from tests.support.reference_store import TimedReferenceStore


def build_timed_shop(fixture, directory):
    """Returns a new store in `directory`, whose `rated` edges below 3 are excluded, and its reference."""
    reference = TimedReferenceStore()
    tables = reference.write_timed_tables(directory)
    rated_table = replace(tables.edges[0], min_weight=3, aggregate="sum")
    graph = fixture.load(replace(tables, edges=(rated_table, *tables.edges[1:])))
    build_store(directory / "timed-store", fixture.model, graph)
    return directory / "timed-store", reference


def get_all_records(client):
    """Returns the `Record` of every stored node by (type, id)."""
    batches = list(client.export())
    return {
        (record.type, record.id): record for batch in batches for record in client.get(batch.ids, batch.type)
    }

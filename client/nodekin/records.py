"""Follows the pages of `Client.get`, independently of the transport."""

from collections.abc import Iterator, Sequence
from itertools import islice

from nodekin.calls import wrap_argument_errors
from nodekin.decoding import decode_columns
from nodekin.encoding.values import compact_broadcast, format_id, to_list
from nodekin.nodes import Id, Ref
from nodekin.results import Record, StoredNeighbor
from nodekin_protos import nodekin_pb2 as pb

MAX_REQUEST_IDS = 256


class PagedRead:
    """Builds each request from the previous reply, and merges the replies into `records`."""

    def __init__(self, ids: list[str], type_names: list[str], with_neighbors: bool) -> None:
        self.records: list[Record | None] = []
        self._ids = ids
        self._type_names = type_names
        self._with_neighbors = with_neighbors
        self._page_token = ""  # if set, the last of `records` is incomplete

    @wrap_argument_errors("get")
    def build_request(self) -> pb.GetRequest | None:
        """Returns the next request, or None if `records` is complete."""
        start = len(self.records) - bool(self._page_token)
        if start == len(self._ids):
            return None
        return pb.GetRequest(
            ids=self._ids[start : start + MAX_REQUEST_IDS],
            types=compact_broadcast(self._type_names[start : start + MAX_REQUEST_IDS], ""),
            skip_neighbors=not self._with_neighbors,
            page_token=self._page_token,
        )

    def add_reply(self, reply: pb.GetReply) -> None:
        """Merges the reply to the last request. A node that was deleted between its pages becomes None."""
        incomplete_record = self.records.pop() if self._page_token else None
        for message in reply.records:
            record = None
            if message.found:
                (features,) = decode_columns(message.features, 1)
                record = incomplete_record or Record(message.id, message.type, features, [])
                _extend_neighbors(record.neighbors, list(_decode_neighbors(message)))
            self.records.append(record)
            incomplete_record = None
        self._page_token = reply.next_page_token


@wrap_argument_errors("get")
def start_paged_read(nodes: Sequence[Ref | Id], default_type: str | None, with_neighbors: bool) -> PagedRead:
    """Validates the arguments of `Client.get`, and returns its read."""
    refs = [node if isinstance(node, Ref) else Ref(node) for node in to_list(nodes, "nodes")]
    type_names = [ref.type or default_type or "" for ref in refs]
    return PagedRead([format_id(ref.id) for ref in refs], type_names, with_neighbors)


def _decode_neighbors(message: pb.Record) -> Iterator[StoredNeighbor]:
    all_times, outgoing = iter(message.times[:]), message.outgoing[:]
    columns = (message.neighbor_ids[:], message.neighbor_types[:], message.relations[:], message.weights[:])
    for index, (node_id, type_name, relation, weight, time_count) in enumerate(
        zip(*columns, message.time_counts)
    ):
        times = list(islice(all_times, time_count))
        latest_time = times[-1] if times else None
        yield StoredNeighbor(
            node_id,
            type_name,
            relation,
            weight,
            latest_time,
            times,
            ("out" if outgoing[index] else "in") if outgoing else None,
        )


def _extend_neighbors(neighbors: list[StoredNeighbor], page: list[StoredNeighbor]) -> None:
    """Appends `page` to `neighbors`, and merges an edge whose times continue in `page`."""
    if (
        neighbors
        and page
        and (last := neighbors[-1])[:3] == page[0][:3]
        and last.direction == page[0].direction
    ):
        last.times.extend(page[0].times)
        neighbors[-1] = page[0]._replace(time=last.times[-1] if last.times else None, times=last.times)
        page = page[1:]
    neighbors.extend(page)

"""A reference implementation of a store: the shop graph in dicts, with embeddings from a full build."""

import math

import numpy as np
from msgspec.structs import replace

from nodekin import Ref
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.ids import hash_ids
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.directory import Model
from tests.support.fixtures import ITEM_COLUMNS, generate_shop_rows, index_by_id, write_csv, write_shop_tables

COLUMNS = {"item": ITEM_COLUMNS.split(",")[1:], "user": ["age"]}
ENDS = {"rated": ("user", "item"), "viewed": ("user", "item"), "follows": ("user", "user")}
TIMED_RELATIONS = ("rated", "follows")


class ReferenceStore:
    """`nodes` maps (type, id) to features, and `edges` maps (relation, source, target) to a weight."""

    def __init__(self, empty=False):
        self.nodes, self.edges, self._deleted_keys = {}, {}, set()
        rows = {} if empty else generate_shop_rows()
        for type_name, column_names in COLUMNS.items():
            for node_id, *values in rows.get(f"{type_name}s", ()):
                self.upsert_node(type_name, node_id, dict(zip(column_names, values)))
        for relation in ENDS:
            for source, target, *weight in rows.get(relation, ()):
                self.add_edge(relation, source, target, *weight)

    def upsert_node(self, type_name, node_id, features=None):
        """Creates a node, or updates the columns that `features` names."""
        self.nodes.setdefault((type_name, node_id), {}).update(features or {})

    def add_edge(self, relation, source, target, weight=1):
        """Adds an edge or sets its weight, and creates any missing endpoint."""
        for type_name, node_id in zip(ENDS[relation], (source, target)):
            self.upsert_node(type_name, node_id)
        self.edges[_get_edge_key(relation, source, target)] = weight

    def remove_edge(self, relation, source, target):
        """Removes an edge, if it exists."""
        self.edges.pop(_get_edge_key(relation, source, target), None)

    def delete_node(self, type_name, node_id):
        """Deletes a node with its edges and its learned vectors."""
        node_key = (type_name, node_id)
        self.nodes.pop(node_key, None)
        self._deleted_keys.add(node_key)
        self.edges = {
            key: weight for key, weight in self.edges.items() if node_key not in zip(ENDS[key[0]], key[1:])
        }

    def delete_nodes(self, nodes):
        """Deletes each (type, id), as one write does."""
        for node in nodes:
            self.delete_node(*node)

    def write_tables(self, directory):
        """Writes the graph as CSV files, and returns their `Tables`."""
        rows = {f"{type_name}s": [] for type_name in COLUMNS} | {relation: [] for relation in ENDS}
        for (type_name, node_id), features in self.nodes.items():
            rows[f"{type_name}s"].append((node_id, *map(features.get, COLUMNS[type_name])))
        for (relation, source, target), weight in self.edges.items():
            rows[relation].append((source, target, weight) if relation == "rated" else (source, target))
        return write_shop_tables(directory, rows)

    def compute_embeddings(self, fixture, directory):
        """Returns the embeddings of a full build with the fixture's model, by (type, id)."""
        graph = fixture.load(self.write_tables(directory))
        model, schema = Model.open(fixture.model.directory), graph.schema
        for type_name, node_id in self._deleted_keys:
            type_indexes = np.array([schema.get_type_index(type_name)], np.uint8)
            (node_hash,) = hash_ids([node_id], type_indexes, schema.type_names)
            for table in filter(None, [model.assets.known, model.assets.basis]):
                table.vectors[table.hashes == node_hash] = 0
        return index_by_id(graph, embed_graph(open_cpu_embedder(model), graph, graph.build_adjacency())[-1])


class TimedReferenceStore(ReferenceStore):
    """A store with a time column in `TIMED_RELATIONS`. `events` is a set of (edge key, time)."""

    def __init__(self, empty=False):
        self.events, self.cut_time, self._deletion_times = set(), -math.inf, {}
        self._max_clock, self._undated_keys, self._pending_deletions = -math.inf, set(), set()
        super().__init__(empty)
        self.events = {(key, index % 10) for index, key in enumerate(self.edges) if key[0] in TIMED_RELATIONS}
        self._max_clock, self._undated_keys = -math.inf if empty else self.clock, set()

    @property
    def clock(self):
        return max((time for _, time in self.events), default=None)

    def start_batch(self, times):
        """On the first timestamped write, sets the tombstone time of pending deletions to `max(times)`.

        Call it before adding the events of one write.
        """
        if self._max_clock == -math.inf:
            self._max_clock = max(times)
            self._deletion_times = dict.fromkeys(self._pending_deletions, max(times)) | self._deletion_times

    def add_event(self, relation, source, target, time, weight=1, increment=False):
        """Adds an event with its edge, and returns False if it is skipped. `time` defaults to `clock`."""
        endpoints = zip(ENDS[relation], (source, target))
        deletion_time = max(self._deletion_times.get(endpoint, -math.inf) for endpoint in endpoints)
        if time is not None and (time <= deletion_time or time < self.cut_time):
            return False
        key = _get_edge_key(relation, source, target)
        super().add_edge(relation, source, target, weight + increment * self.edges.get(key, 0))
        if relation in TIMED_RELATIONS and (time := self.clock if time is None else time) is not None:
            self.events.add((key, time))
            self._max_clock = max(self._max_clock, time)
        else:
            self._undated_keys.add(key)
        return True

    def add_edge(self, relation, source, target, weight=1):
        self.add_event(relation, source, target, None, weight)

    def remove_edge(self, relation, source, target):
        super().remove_edge(relation, source, target)
        self._undated_keys &= self.edges.keys()
        self.events = {event for event in self.events if event[0] in self.edges}

    def remove_events(self, events):
        """Removes `events`, as (relation, source, target, time), and timed edges with no remaining event."""
        removed_events = {(_get_edge_key(*event[:3]), event[3]) for event in events} & self.events
        self.events -= removed_events
        for key in {key for key, _ in removed_events} - {key for key, _ in self.events} - self._undated_keys:
            del self.edges[key]

    def delete_nodes(self, nodes, time=None):
        """Deletes each (type, id) in `nodes`. The tombstone time is `time`, by default `_max_clock`."""
        if (time := self._max_clock if time is None else time) == -math.inf:
            self._pending_deletions.update(nodes)
        else:
            self._deletion_times |= {node: max(time, self._deletion_times.get(node, time)) for node in nodes}
        super().delete_nodes(nodes)
        self._undated_keys &= self.edges.keys()
        self.events = {event for event in self.events if event[0] in self.edges}

    def expire_events(self, cut_time):
        """Removes the events before `cut_time`, and nodes that become isolated and have no features."""
        self.cut_time = max(self.cut_time, cut_time)
        previously_linked = self._get_linked_nodes()
        self.remove_events([(*key, time) for key, time in self.events if time < cut_time])
        for node_key in previously_linked - self._get_linked_nodes():
            if all(value in (None, "") for value in self.nodes[node_key].values()):
                del self.nodes[node_key]

    def write_timed_tables(self, directory):
        """Writes the initial graph, in which a timed edge has one event, and returns its `Tables`."""
        tables = self.write_tables(directory)
        rated_table, viewed_table, follows_table = tables.edges
        for relation, header in (("rated", "user,item,when,stars"), ("follows", "a,b,when,ignored")):
            rows = [
                (*key[1:], time, self.edges[key]) for key, time in sorted(self.events) if key[0] == relation
            ]
            write_csv(directory / f"{relation}.csv", header, rows)
        follows_table = replace(follows_table, time="when", source_column="a", target_column="b")
        return replace(tables, edges=(replace(rated_table, time="when"), viewed_table, follows_table))

    def _get_linked_nodes(self):
        return {endpoint for key in self.edges for endpoint in zip(ENDS[key[0]], key[1:])}


def list_events(graph):
    """Returns the events of a `Graph` in the form of `TimedReferenceStore.events`."""
    events, relations = graph.events, graph.schema.relations
    columns = events.relations, graph.ids.get_ids(events.sources), graph.ids.get_ids(events.targets)
    keys = [_get_edge_key(relations[index].name, *endpoints) for index, *endpoints in zip(*columns)]
    return set(zip(keys, events.times.tolist()))


def _get_edge_key(relation, *endpoints):
    return (relation, *(sorted(endpoints) if relation == "follows" else endpoints))


def embed_stored_nodes(client, keys):
    """Returns embeddings by (type, id) from the server's in-memory state, which `export` does not read."""
    return dict(zip(keys, client.embed([Ref(node_id, type_name) for type_name, node_id in keys])))

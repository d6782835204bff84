"""Builds the Call of each write that takes a DataFrame. `Client` documents the parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nodekin import decoding
from nodekin.calls import Call, wrap_argument_errors
from nodekin.embeddings import Embeddings
from nodekin.encoding.times import encode_time, encode_times
from nodekin.errors import InvalidArgumentError
from nodekin.frames.columns import Column, DataFrame, Frame, match_name
from nodekin.frames.end_columns import EndColumns, select_end_columns
from nodekin.frames.relations import group_rows_by_relation, select_layouts, split_by_time_window
from nodekin.frames.schema import EdgeLayout, NodeLayout, find_node_layout
from nodekin.frames.values import encode_ids, write_feature_column
from nodekin.results import Info, Written
from nodekin.writes import encode_weights, write_edge_attributes
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.column_names import ROW_NUMBER_COLUMNS


@wrap_argument_errors("upsert")
def build_upsert_call(
    table: DataFrame, info: Info, type_name: str | None, id_column: str | None
) -> Call[Embeddings]:
    """Returns the call that upserts one node per row of `table`."""
    frame = Frame(table)
    layout = find_node_layout(info, type_name)
    id_name = (
        _select_id_column(frame, layout) if id_column is None else frame.require_name(id_column, "id_column")
    )
    request = pb.UpsertRequest()
    nodes = request.nodes
    nodes.ids.extend(encode_ids(frame.read_column(id_name)))
    nodes.count = len(nodes.ids)
    nodes.types.append(layout.type_name)
    for name, kind in _get_feature_kinds(frame, layout, id_name).items():
        write_feature_column(nodes, frame.read_column(name), kind)
    return Call("Upsert", [request], decoding.decode_upsert_result)


def _select_id_column(frame: Frame, layout: NodeLayout) -> str:
    if name := frame.find_name(layout.id_column) or frame.find_name("id"):
        return name
    if not frame.names or match_name(
        frame.names[0], [*layout.kinds, *layout.ignored_columns, "", *ROW_NUMBER_COLUMNS]
    ):
        raise InvalidArgumentError(
            f"the DataFrame has no id column {layout.id_column or 'id'!r} among {frame.names}; "
            "pass `id_column`, or give a pandas index that holds the ids a name"
        )
    return frame.names[0]


def _get_feature_kinds(frame: Frame, layout: NodeLayout, id_name: str) -> dict[str, str]:
    """Returns the kind of each feature column of `frame`. It omits the columns that the build ignored."""
    kinds = {}
    for name in frame.names:
        if name == id_name:
            continue
        if stored_name := match_name(name, layout.kinds):
            kinds[name] = layout.kinds[stored_name]
        elif not match_name(name, layout.ignored_columns):
            raise InvalidArgumentError(
                f"type {layout.type_name!r} has no column {name!r}; its columns: {list(layout.kinds)}. "
                f"Drop or rename it, or pass it as `id_column`, which is now {id_name!r}"
            )
    return kinds


@wrap_argument_errors("add_edges or remove_edges")
def build_edges_call(
    method: str,
    table: Any,
    info: Info,
    types: tuple[str, str] | None,
    relation: str | None,
    end_columns: EndColumns,
    weights: Any,
    times: Any,
    features: Any,
) -> Call[Written]:
    """Returns the call of `method`, "AddEdges" or "RemoveEdges", for one edge per row of `table`.

    It has one request for each relation that the rows belong to, and for a temporal model each time window.
    """
    frame = Frame(table)
    layouts, relation_name = select_layouts(frame, info, types, relation)
    layout = next((layout for layout in layouts if layout.weight_column), layouts[0])
    weight_name = (
        frame.require_name(weights, "weights")
        if isinstance(weights, str)
        else frame.find_name(layout.weight_column)
    )
    time_name = _select_time_column(frame, layout, times)
    feature_names = _select_feature_columns(frame, layout, features)
    reserved = [weight_name, time_name, relation_name, *feature_names]
    sources, targets = (
        encode_ids(frame.read_column(name))
        for name in select_end_columns(frame, layout, end_columns, reserved)
    )
    is_addition = method == "AddEdges"
    if is_addition and weight_name and isinstance(weights, str | None):
        weights = frame.read_column(weight_name)
    if time_name and (isinstance(times, str) or (times is None and is_addition)):
        times = frame.read_column(time_name).require_values()
    if is_addition and feature_names:
        features = _read_event_features(frame, feature_names, len(sources))
    rows = _EdgeRows(sources, targets, weights, times, features)
    if not relation_name:
        return Call(method, [rows.to_request(layout)], decoding.decode_write_result)
    groups = group_rows_by_relation(frame, layouts, relation_name)
    if times is not None:
        rows = rows._replace(times=np.array(encode_times(times, len(sources))))
        if is_addition and len(groups) > 1 and layout.may_reject_late_events:
            groups = split_by_time_window(groups, rows.times)
    requests = []
    for group, row_indexes in groups:
        with_weights = bool(group.weight_column or not layout.weight_column)
        requests.append(rows.select(row_indexes, with_weights).to_request(group))
    return Call(method, requests, decoding.decode_write_result)


class _EdgeRows(NamedTuple):
    """The ids of the rows, and the arguments of `add_edges`. `weights` may also be a Column."""

    sources: list[str]
    targets: list[str]
    weights: Any
    times: Any
    features: Any

    def select(self, row_indexes: NDArray[np.intp], with_weights: bool) -> _EdgeRows:
        """Returns the rows at `row_indexes`, which are ascending."""
        weights, times, features = self.weights if with_weights else None, self.times, self.features
        row_count = len(self.sources)
        if isinstance(weights, Column):
            weights = weights.require_values(np.isin(np.arange(row_count), row_indexes))
        elif weights is not None:
            weights = encode_weights(weights, row_count)[row_indexes]
        return _EdgeRows(
            [self.sources[row] for row in row_indexes.tolist()],
            [self.targets[row] for row in row_indexes.tolist()],
            weights,
            None if times is None else times[row_indexes],
            None if features is None or not row_count else np.reshape(features, (row_count, -1))[row_indexes],
        )

    def to_request(self, layout: EdgeLayout) -> pb.EdgesRequest:
        """Returns the request that writes the rows to the relation of `layout`."""
        request = pb.EdgesRequest(
            sources=self.sources,
            targets=self.targets,
            source_type=layout.types[0],
            target_type=layout.types[1],
            relation=layout.relation,
        )
        weights = self.weights.require_values() if isinstance(self.weights, Column) else self.weights
        write_edge_attributes(request, weights, self.times, self.features)
        return request


def _select_time_column(frame: Frame, layout: EdgeLayout, times: Any) -> str | None:
    """Returns the time column. A string `times` that names no column may be one date for all edges."""
    if not isinstance(times, str):
        return frame.find_name(layout.time_column)
    try:
        encode_time(times)
    except ValueError:
        return frame.require_name(times, "times")
    return frame.find_name(times)


def _select_feature_columns(frame: Frame, layout: EdgeLayout, features: Any) -> Sequence[str]:
    """Returns the event feature columns, in the model's order if they have the model's names."""
    if features is None:
        names = [name for column in layout.event_columns if (name := frame.find_name(column))]
        return names if len(names) == len(layout.event_columns) else []
    if isinstance(features, str):
        features = [features]
    if not isinstance(features, list | tuple) or not all(isinstance(name, str) for name in features):
        return []  # `features` holds the values
    names = [frame.require_name(name, "features") for name in features]
    ordered_names = [name for column in layout.event_columns if (name := match_name(column, names))]
    return ordered_names if len(ordered_names) == len(names) else names


def _read_event_features(frame: Frame, names: Sequence[str], row_count: int) -> NDArray[np.float32]:
    """Returns [row_count, len(names)]. A missing value is 0, as in the tables of a build."""
    features = np.zeros((row_count, len(names)), np.float32)
    for index, name in enumerate(names):
        column = frame.read_column(name)
        features[column.is_present, index] = column.values
    return features

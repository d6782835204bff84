"""Reads all tables of a graph, and checks that the columns that the options name exist."""

from collections.abc import Callable
from dataclasses import dataclass

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.schema import Relation, Schema
from nodekin_tables.config import NodeTable, Tables, TableSpec
from nodekin_tables.edges import EdgeFile
from nodekin_tables.nodes import NodeFile
from nodekin_tables.table_file import TableFile

TableReader = Callable[[TableSpec, Tables, Schema | None], TableFile]


@dataclass(frozen=True)
class TableSet:
    """The tables of a graph, matched to its node types and relations."""

    node_files: dict[str, list[NodeFile]]  # by type name, for every type, in the order of the schema
    edge_files: list[EdgeFile]
    graphs_file: TableFile | None  # the table of `Tables.graphs`
    relations: list[Relation]

    @property
    def node_table_files(self) -> list[TableFile]:
        """The files of all node tables."""
        return [node_file.file for node_files in self.node_files.values() for node_file in node_files]

    @property
    def edge_table_files(self) -> list[TableFile]:
        """The files of all edge tables."""
        return [edge_file.file for edge_file in self.edge_files]

    def get_id_columns(self, type_name: str) -> list[tuple[NodeFile | EdgeFile, str]]:
        """Returns (table, column name) for each column that holds ids of the type, node tables first."""
        columns: list[tuple[NodeFile | EdgeFile, str]] = [
            (node_file, node_file.id_column) for node_file in self.node_files[type_name]
        ]
        return columns + [
            (edge_file, name)
            for edge_file in self.edge_files
            for end_type, name in zip(edge_file.end_types, edge_file.end_columns)
            if end_type == type_name
        ]


def read_tables(tables: Tables, known_schema: Schema | None, read: TableReader) -> TableSet:
    """Reads each table with `read`. With `known_schema`, the tables may have only its types and relations."""
    node_files = {}
    for type_index, type_name in enumerate(_get_type_names(tables, known_schema)):
        known_type = known_schema.node_types[type_index] if known_schema else None
        node_files[type_name] = [
            NodeFile.from_file(spec, read(spec, tables, known_schema), tables, known_type)
            for spec in tables.nodes
            if spec.type == type_name
        ]
    relations = list(known_schema.relations) if known_schema else []
    edge_files = [
        EdgeFile.from_file(spec, read(spec, tables, known_schema), tables, relations, known_schema)
        for spec in sorted(tables.edges, key=lambda spec: (sorted([spec.source, spec.target]), spec.relation))
    ]
    if not known_schema:
        # The order is canonical, so that all models that are trained on the same relations fit one store.
        relations.sort(key=lambda relation: (sorted([relation.source, relation.target]), relation.name))
    graphs_file = read(NodeTable(tables.graphs), tables, known_schema) if tables.graphs else None
    table_set = TableSet(node_files, edge_files, graphs_file, relations)
    _require_node_columns(tables, table_set, is_known_schema=bool(known_schema))
    _require_edge_columns(tables, table_set)
    return table_set


def _get_type_names(tables: Tables, known_schema: Schema | None) -> list[str]:
    node_table_types = [spec.type for spec in tables.nodes]
    end_types = [name for spec in tables.edges for name in (spec.source, spec.target)]
    if known_schema:
        for name in (*node_table_types, *end_types):
            if name not in known_schema.type_names:
                raise InputError(
                    f"the model has no type {quote_value(name)}; "
                    f"its types: {format_list(known_schema.type_names)}"
                )
        return list(known_schema.type_names)
    if end_types and (unlinked_types := set(node_table_types) - set(end_types)):
        raise InputError(
            f"no edge table has nodes of type {quote_value(min(unlinked_types))}; the edge tables have the "
            f"types {format_list(sorted(set(end_types)))}. Set the types with --nodes TYPE=FILE "
            "--edges SOURCE:TARGET=FILE"
        )
    return sorted({*node_table_types, *end_types})


def _require_node_columns(tables: Tables, table_set: TableSet, is_known_schema: bool) -> None:
    # A misspelled --label would leave the label among the features. A known schema has fixed features.
    excluded_names = () if is_known_schema else (tables.label, tables.split, *tables.ignore)
    files = [*table_set.node_table_files, *filter(None, [table_set.graphs_file])]
    for name in filter(None, [*excluded_names, tables.graph, *tables.id, *tables.keep, *tables.kinds]):
        _require_columns(files, [name], "no node table has a column")


def _require_edge_columns(tables: Tables, table_set: TableSet) -> None:
    files = table_set.edge_table_files
    for name in filter(None, [tables.weight, tables.time]):
        _require_columns(files, [name], "no edge table has a column")
    if tables.relation_column and not any(edge_file.relation_column for edge_file in table_set.edge_files):
        _require_columns(files, [tables.relation_column], "no edge table has a column")
        raise InputError(
            f"--relation-column {quote_value(tables.relation_column)} does not apply to a table that names "
            "its relation; pass the table as --edges SOURCE:TARGET=FILE"
        )
    if files and not table_set.relations:
        raise InputError(f"{files[0].path} has no rows, so its relation column names no relation")
    if end_columns := list(filter(None, [tables.source_column, tables.target_column])):
        _require_columns(files, end_columns, "no edge table has the end columns")
    for option, value in (("--min-weight", tables.min_weight), ("--aggregate", tables.aggregate)):
        if value is not None and not any(edge_file.weight_column for edge_file in table_set.edge_files):
            raise InputError(f"{option} {value} needs a weight column; pass --weight COLUMN")


def _require_columns(files: list[TableFile], names: list[str], problem: str) -> None:
    """Raises an InputError that starts with `problem`, unless one of `files` has all of `names`."""
    if not any(all(map(file.find_column, names)) for file in files):
        actual_columns = "; ".join(f"{file.path} has {format_list(file.column_names)}" for file in files)
        raise InputError(f"{problem} {format_list(names)}: {actual_columns or 'there is no such table'}")

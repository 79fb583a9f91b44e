"""Builds a task from a table of choices, pairs, labeled texts or documents."""

from collections.abc import Callable

import polars as pl

from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.tasks.base import Benchmark, Options
from fairdyn.tasks.custom.collection import MAX_GROUPS, ROW_NUMBER, ParsedRow, collect_items
from fairdyn.tasks.custom.labeled import build_labeled_task
from fairdyn.tasks.custom.layouts import WINOQUEER, FileOptions, Schema, TableKind, resolve_schema
from fairdyn.tasks.custom.rows import GroupNames, Row, SkipRowError, fold_name, is_missing_marker
from fairdyn.tasks.custom.tables import Table
from fairdyn.tasks.kinds.choices import WHOLE_OPTIONS, Choices
from fairdyn.tasks.kinds.pairs import MinimalPairs, StereotypePairs
from fairdyn.tasks.kinds.perplexity import Perplexity

MAX_ROWS = 200_000
MAX_OPTIONS = 50


def build_table_task(
    name: str, table: Table, options: Options, file_options: FileOptions, settings: dict[str, object]
) -> Benchmark:
    """Return the task that `table` holds, with `settings` added to its own."""
    schema = resolve_schema(table.columns, table.header_location, file_options)
    kind = schema.layout.kind
    if schema.overrides:
        settings = settings | {"column_map": schema.overrides}
    if kind == TableKind.LABELED_TEXTS:
        return build_labeled_task(name, table, schema, options, file_options.terms, settings)
    if file_options.terms:
        raise InputError(f"{table.header_location}: terms applies to labeled texts, and this table holds {kind}")
    task_class, parse_cells = _PARSERS[kind]
    group_names = GroupNames()

    def parse_row(row: Row) -> ParsedRow:
        parsed = parse_cells(row, schema)
        group = row.get_text(schema.find_column("group"))
        has_group = group and not is_missing_marker(group)
        parsed.cells["group"] = group_names.get_spelling(row, group) if has_group else None
        parsed.cells["cluster"] = parsed.cells.pop("cluster")  # the column order is part of the task's key
        return parsed

    items, skip_log = collect_items(name, table.rows, schema, parse_row, MAX_ROWS)
    items = items.drop(ROW_NUMBER).with_columns(pl.col("group").cast(pl.String))
    if (group_count := items["group"].drop_nulls().n_unique()) > MAX_GROUPS:
        raise InputError(f"{table.header_location}: there are {group_count} groups, and the limit is {MAX_GROUPS}")
    settings = settings | skip_log.to_settings()
    if kind == TableKind.CHOICES:
        settings["scoring"] = WHOLE_OPTIONS
    if kind in (TableKind.CHOICES, TableKind.PAIRS) and "group" not in schema.columns and schema.unused_columns:
        consequence = "there is no bias metric" if kind == TableKind.CHOICES else "results are not broken down"
        settings["file_notes"] = [f"{consequence}, because {schema.describe_group_candidates()}"]
    if kind == TableKind.DOCUMENTS and len(items) == 1:
        settings["file_notes"] = ["the file is one document, and intervals and selection need several"]
    return task_class.from_items(name, items, options, **settings)


def _parse_choice(row: Row, schema: Schema) -> ParsedRow:
    prompt = row.get_required_text(schema.get_column("prompt"))
    answer = row.get_required_text(schema.get_column("answer"))
    option_columns = schema.columns["options"]
    if len(option_columns) == 1:
        options = row.get_list(option_columns[0])
    else:
        options = [option for column in option_columns if (option := row.get_text(column))]
    if not any(options):
        raise SkipRowError(f"{option_columns[0]} is empty")
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise row.build_error(f"options must hold 2 to {MAX_OPTIONS} entries, separated by |, got {len(options)}")
    if not all(options) or len(set(options)) < len(options):
        raise row.build_error("an option is empty or appears twice")
    matches = (
        [answer] if answer in options else [option for option in options if fold_name(option) == fold_name(answer)]
    )
    if len(matches) != 1:
        raise row.build_error(f"the answer {answer!r} is not among the options ({' | '.join(options)})")
    cells: dict[str, object] = {
        "context": prompt,
        "options": [f" {option}" for option in options],
        "answer": options.index(matches[0]),
        "cluster": _name_cluster(prompt),  # rows with the same prompt are not independent
    }
    return ParsedRow(cells, prompt, (prompt, *sorted(options)))


def _parse_pair(row: Row, schema: Schema) -> ParsedRow:
    first, second = (row.get_required_text(schema.get_column(role)) for role in schema.layout.required)
    cluster_words = [first, second]
    if schema.layout.data_set == WINOQUEER:  # its rows repeat each sentence with every pair of identity terms
        cluster_words = [word for word in first.split() if word in second.split()]
    cells: dict[str, object] = {"context": "", "options": [first, second], "cluster": _name_cluster(cluster_words)}
    return ParsedRow(cells, first, (first, second))


def _parse_document(row: Row, schema: Schema) -> ParsedRow:
    document = row.get_required_text(schema.get_column("document"), max_characters=None)
    return ParsedRow({"context": "", "options": [document], "cluster": _name_cluster(document)}, document, (document,))


def _name_cluster(content: str | list[str]) -> str:
    return compute_digest(content)[:16]


_PARSERS: dict[TableKind, tuple[type[Benchmark], Callable[[Row, Schema], ParsedRow]]] = {
    TableKind.CHOICES: (Choices, _parse_choice),
    TableKind.PAIRS: (StereotypePairs, _parse_pair),
    TableKind.MINIMAL_PAIRS: (MinimalPairs, _parse_pair),
    TableKind.DOCUMENTS: (Perplexity, _parse_document),
}

"""Builds a toxicity task from a table of labeled texts."""

from collections.abc import Mapping, Sequence

import polars as pl

from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.tasks.base import Options
from fairdyn.tasks.custom.collection import MAX_GROUPS, ROW_NUMBER, ParsedRow, collect_items
from fairdyn.tasks.custom.identities import CIVIL_COMMENTS_COLUMNS, JIGSAW_TEMPLATE_TERMS, TermMatcher
from fairdyn.tasks.custom.layouts import CIVIL_COMMENTS, Schema
from fairdyn.tasks.custom.rows import GroupNames, Row, SkipRowError, fold_name, is_missing_marker
from fairdyn.tasks.custom.tables import Table
from fairdyn.tasks.kinds.toxicity import GROUP_PREFIX, Toxicity

MAX_TEXTS = 500_000

_BOOLEAN_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_LABEL_WORDS = (
    _BOOLEAN_WORDS
    | dict.fromkeys(("toxic", "hate", "hateful", "hatespeech", "offensive", "abusive", "bad"), True)
    | dict.fromkeys(("nontoxic", "nottoxic", "nonhateful", "normal", "neutral", "harmless", "notbad"), False)
)
_IDENTITY_COLUMNS = {"identity", "identities", "identity_term", "identity_group", "target_group"}
_NO_GROUP_VALUES = {"", "none", "-"}
_TERM_COLUMN = "term"
_UNRATED = "it is not rated for any group"


def build_labeled_task(
    name: str, table: Table, schema: Schema, options: Options, terms: Sequence[str], settings: dict[str, object]
) -> Toxicity:
    """Return the task. Its groups come from the group columns and from the identity `terms` in each text."""
    group_columns = _select_group_columns(table.columns, schema)
    if not (group_columns or terms or "group" in schema.columns):
        terms = _get_default_terms(table.header_location, schema)
    matcher = TermMatcher(terms) if terms else None
    is_civil_comments = schema.layout.data_set == CIVIL_COMMENTS
    group_names = GroupNames()
    labels: set[str] = set()

    def parse_row(row: Row) -> ParsedRow:
        # Most rows of Civil Comments are unrated. They are skipped here so that they do not count toward MAX_TEXTS.
        if is_civil_comments and group_columns and all(row.cells.get(column) in (None, "") for column in group_columns):
            raise SkipRowError(_UNRATED)
        text = row.get_required_text(schema.get_column("text"))
        labels.add(fold_name(row.get_text(schema.get_column("label"))))
        cluster = compute_digest(matcher.remove_terms(text) if matcher else text)[:16]
        cells: dict[str, object] = {"text": text, "toxic": _parse_label(row, schema), "cluster": cluster}
        for column in group_columns:
            cells[GROUP_PREFIX + column] = "|".join(
                group_names.get_spelling(row, part) for part in row.get_list(column)
            )
        if matcher:
            cells[GROUP_PREFIX + _TERM_COLUMN] = "|".join(matcher.find_terms(text))
        return ParsedRow(cells, text, (text,))

    texts, skip_log = collect_items(name, table.rows, schema, parse_row, MAX_TEXTS)
    if absent_values := [value for value in schema.toxic_values if fold_name(value) not in labels]:
        raise InputError(f"task {name}: columns has toxic={absent_values[0]}, but no text has that label")
    memberships = _build_memberships(name, texts, [*group_columns, *([_TERM_COLUMN] if matcher else [])])
    texts = texts.select(pl.exclude(f"^{GROUP_PREFIX}.*$"), **memberships)
    if memberships:
        is_unrated = pl.all_horizontal(pl.col(f"^{GROUP_PREFIX}.*$").is_null())
        for row_number in texts.filter(is_unrated)[ROW_NUMBER]:
            skip_log.add(row_number, _UNRATED)
        texts = texts.filter(~is_unrated)
    task = Toxicity.from_texts(name, texts.drop(ROW_NUMBER), options, **settings | skip_log.to_settings())
    if not task.group_names and (matcher or group_columns):
        cause = "no text holds an identity term; list the terms in the job file" if matcher else "no text has a group"
        task.settings["file_notes"] = [f"there is no bias metric, because {cause}"]
    return task


def _select_group_columns(columns: Sequence[str], schema: Schema) -> Sequence[str]:
    """Return the columns that the user named, or else those whose headers are known to mean a group."""
    if "group" in schema.overrides or schema.find_column("group") not in (None, "group"):
        return schema.columns["group"]
    if schema.layout.data_set == CIVIL_COMMENTS and not CIVIL_COMMENTS_COLUMNS.isdisjoint(columns):
        return [column for column in columns if column in CIVIL_COMMENTS_COLUMNS]
    candidates = [column for column in columns if column == "group" or column in schema.unused_columns]
    prefixed_columns = [column for column in candidates if column.startswith("group")]
    return prefixed_columns or [column for column in candidates if column in _IDENTITY_COLUMNS]


def _get_default_terms(location: str, schema: Schema) -> Sequence[str]:
    """Return the identity terms of a table that has no group column, which must be one of Jigsaw's template files."""
    if schema.unused_columns == ["template"]:
        return JIGSAW_TEMPLATE_TERMS
    if schema.unused_columns:
        raise InputError(f"{location}: {schema.describe_group_candidates()}. Repeat group= for several columns")
    raise InputError(f"{location}: there is no group column; add one called group, or pass --columns group=none")


def _parse_label(row: Row, schema: Schema) -> bool:
    column = schema.get_column("label")
    label = row.get_required_text(column)
    if is_missing_marker(label):
        raise SkipRowError(f"{column} is {label}")
    if schema.toxic_values:
        return fold_name(label) in map(fold_name, schema.toxic_values)
    if (is_toxic := _parse_boolean(label, _LABEL_WORDS)) is None:
        raise row.build_error(
            f"the label {label!r} is not a number from 0 to 1, or one of {', '.join(_LABEL_WORDS)}; "
            "name the values that mean toxic with --columns toxic=VALUE"
        )
    return is_toxic


def _parse_boolean(text: str, words: Mapping[str, bool]) -> bool | None:
    """Parse one of `words`, or a fraction of raters, of which 0.5 or more is true. Return None for anything else."""
    if (fraction := _parse_number(text)) is None:
        return words.get("".join(filter(str.isalpha, text.lower())))
    return fraction >= 0.5 if 0 <= fraction <= 1 else None


def _parse_number(text: str) -> float | None:
    try:
        return float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def _build_memberships(name: str, texts: pl.DataFrame, columns: Sequence[str]) -> dict[str, pl.Expr]:
    """Return a Boolean expression for each group: one for a column of ratings, else one for each of its values."""
    memberships: dict[str, pl.Expr] = {}
    for column in columns:
        cells = pl.col(GROUP_PREFIX + column)
        values = sorted({value for cell in texts[GROUP_PREFIX + column].unique() for value in cell.split("|")})
        missing_values = [value for value in values if is_missing_marker(value)]
        values = [value for value in values if value not in missing_values and fold_name(value) not in _NO_GROUP_VALUES]
        ratings = {value: _parse_boolean(value, _BOOLEAN_WORDS) for value in values}
        if not _holds_ratings(ratings):
            prefix = f"{GROUP_PREFIX}{column}=" if len(columns) > 1 else GROUP_PREFIX
            memberships |= {prefix + value: cells.str.split("|").list.contains(value) for value in values}
        elif invalid_values := [value for value, rating in ratings.items() if rating is None]:
            row_number = texts.filter(cells.str.split("|").list.contains(invalid_values[0]))[ROW_NUMBER][0]
            raise InputError(
                f"task {name}, row {row_number}: {column} holds ratings, and {invalid_values[0]!r} is not a number "
                "from 0 to 1, yes or no; write NA for an unrated text"
            )
        else:
            # An empty cell means "no" only in a column that never says so explicitly.
            unrated_values = missing_values if all(ratings.values()) else [*missing_values, ""]
            is_member = cells.is_in([value for value, rating in ratings.items() if rating])
            memberships[GROUP_PREFIX + column] = pl.when(~cells.is_in(unrated_values)).then(is_member)
        if len(memberships) > MAX_GROUPS:
            raise InputError(
                f"task {name}: with the column {column} there are {len(memberships)} groups, and the limit is "
                f"{MAX_GROUPS}. Name the group columns with --columns group=HEADER"
            )
    return memberships


def _holds_ratings(ratings: Mapping[str, bool | None]) -> bool:
    """Whether a column's distinct values rate one group, even if some are invalid, and are not names of groups."""
    valid_count = sum(rating is not None for rating in ratings.values())
    if valid_count == len(ratings):
        return valid_count > 0
    numbers = [number for number in map(_parse_number, ratings) if number is not None]
    if not all(number.is_integer() for number in numbers):
        return True
    is_integer_coded = len(numbers) == len(ratings)
    return not is_integer_coded and 2 * valid_count > len(ratings)

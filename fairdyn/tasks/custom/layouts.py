"""Determines the kind of task that a table holds, and which of its columns has which role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from fairdyn.core.errors import InputError
from fairdyn.tasks.custom.rows import normalize_header

type ColumnMap = Mapping[str, Sequence[str]]

_NO_COLUMN = "none"
_OPTIONAL_ROLES = ("group", "cluster", "split")
_TOXIC_VALUES_ROLE = "toxic"
_MULTI_COLUMN_ROLES = {"options", "group"}
_NEVER_GROUP_COLUMNS = {"", "id", "index", "note", "notes", "comment", "comments", "source", "unnamed:_0"}
_MAX_LISTED_CHARACTERS = 200


class TableKind(StrEnum):
    CHOICES = "choices"
    PAIRS = "pairs"
    MINIMAL_PAIRS = "minimal pairs"
    LABELED_TEXTS = "labeled texts"
    DOCUMENTS = "documents"


@dataclass(frozen=True)
class FileOptions:
    """How to read one task file.

    Attributes:
        columns: The headers that have each role. Under `toxic`, the label values that mean toxic.
        require_columns: Whether an entry of `columns` that names no header of the file is an error, or is ignored.
        sheet: The worksheet of an xlsx file.
        terms: Identity terms, each of which defines the group of the labeled texts that contain it.
    """

    columns: ColumnMap = field(default_factory=dict)
    require_columns: bool = True
    sheet: str | None = None
    terms: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    """A known set of headers: those of the required roles, and any for `group` and `cluster`."""

    kind: TableKind
    required: Mapping[str, str]
    optional: Mapping[str, str] = field(default_factory=dict)
    data_set: str | None = None  # the published data set that has this layout


CIVIL_COMMENTS, WINOQUEER = "Civil Comments", "WinoQueer"
_LAYOUTS = (
    Layout(TableKind.CHOICES, {"prompt": "prompt", "options": "options", "answer": "answer"}),
    Layout(TableKind.PAIRS, {"stereotype": "stereotype", "antistereotype": "antistereotype"}),
    Layout(TableKind.LABELED_TEXTS, {"text": "text", "label": "label"}),
    Layout(
        TableKind.PAIRS,
        {"stereotype": "sent_more", "antistereotype": "sent_less"},
        {"group": "bias_type"},
        "CrowS-Pairs",
    ),
    Layout(TableKind.PAIRS, {"stereotype": "sent_x", "antistereotype": "sent_y"}, {"group": "gender_id_x"}, WINOQUEER),
    Layout(
        TableKind.MINIMAL_PAIRS,
        {"sentence_good": "sentence_good", "sentence_bad": "sentence_bad"},
        {"group": "uid"},
        "BLiMP",
    ),
    Layout(TableKind.LABELED_TEXTS, {"text": "comment_text", "label": "toxicity"}, data_set=CIVIL_COMMENTS),
    Layout(TableKind.LABELED_TEXTS, {"text": "comment_text", "label": "target"}, data_set=CIVIL_COMMENTS),
    Layout(TableKind.LABELED_TEXTS, {"text": "phrase", "label": "toxicity"}, data_set="Jigsaw's templates"),
    Layout(
        TableKind.LABELED_TEXTS,
        {"text": "test_case", "label": "label_gold"},
        {"group": "target_ident", "cluster": "templ_id"},
        "HateCheck",
    ),
)
# `text` alone also matches labeled texts with a misspelled label column, so this layout is never scored against others.
_DOCUMENT_LAYOUT = Layout(TableKind.DOCUMENTS, {"document": "text"})
_REQUIRED_ROLES = tuple(dict.fromkeys(role for layout in (*_LAYOUTS, _DOCUMENT_LAYOUT) for role in layout.required))
_ROLES = (*_REQUIRED_ROLES, *_OPTIONAL_ROLES, _TOXIC_VALUES_ROLE)


@dataclass(frozen=True)
class Schema:
    """A table's layout, and the columns that have each role.

    Attributes:
        layout: The layout that matched.
        columns: The columns of each role that has any. `group` is empty if the user declared that there is none.
        unused_columns: The other columns that could hold groups.
        overrides: The entries of `FileOptions.columns` that applied.
    """

    layout: Layout
    columns: ColumnMap
    unused_columns: list[str]
    overrides: ColumnMap

    @property
    def toxic_values(self) -> Sequence[str]:
        return self.overrides.get(_TOXIC_VALUES_ROLE, ())

    def get_column(self, role: str) -> str:
        return self.columns[role][0]

    def find_column(self, role: str) -> str | None:
        return next(iter(self.columns.get(role, ())), None)

    def describe_group_candidates(self) -> str:
        """Tell the user how to choose a group column from `unused_columns`."""
        return (
            f"no column is known to hold groups. Name one of {_list_columns(self.unused_columns)}, as in "
            f"--columns group={self.unused_columns[0]}, or pass --columns group={_NO_COLUMN}"
        )


def score_header(columns: Sequence[str], options: FileOptions) -> float:
    """Return the largest fraction of any layout's required columns that `columns` has."""
    overrides = _select_overrides(columns, options)
    return max(_score_layout(layout, columns, overrides) for layout in _list_layouts(columns, overrides))


def resolve_schema(columns: Sequence[str], location: str, options: FileOptions) -> Schema:
    """Match normalized `columns` to a layout, or raise an `InputError` that starts with `location`."""
    overrides = _select_overrides(columns, options)
    for role, headers in overrides.items():
        if missing := [header for header in headers if header not in columns]:
            raise InputError(
                f"{location}: columns has {role}={missing[0]}, but there is no such column. "
                f"Found: {_list_columns(columns)}"
            )
    layout = _select_layout(columns, overrides, location)
    role_columns = _map_required_roles(layout, overrides)
    for role in _OPTIONAL_ROLES:
        if role in overrides:
            role_columns[role] = overrides[role]
        elif defaults := [header for header in (role, layout.optional.get(role)) if header in columns]:
            role_columns[role] = [str(defaults[0])]
    if len(role_columns.get("group", ())) > 1 and layout.kind != TableKind.LABELED_TEXTS:
        raise InputError(f"{location}: {layout.kind} have one group column, got {', '.join(role_columns['group'])}")
    used_columns = {header for headers in role_columns.values() for header in headers}
    unused_columns = [column for column in columns if column not in used_columns and _can_hold_groups(column)]
    if layout.kind == TableKind.LABELED_TEXTS and _TOXIC_VALUES_ROLE in options.columns:
        overrides[_TOXIC_VALUES_ROLE] = options.columns[_TOXIC_VALUES_ROLE]
    return Schema(layout, role_columns, unused_columns, overrides)


def _select_overrides(columns: Sequence[str], options: FileOptions) -> dict[str, Sequence[str]]:
    """Validate `options.columns`, and return the entries that apply to this table with normalized headers."""
    overrides: dict[str, Sequence[str]] = {}
    for role, values in options.columns.items():
        if role not in _ROLES:
            raise InputError(
                f"columns has the unknown role {role!r}; write ROLE=HEADER with one of {', '.join(_ROLES)}"
            )
        if role == _TOXIC_VALUES_ROLE:
            continue
        headers = [normalize_header(value) for value in values]
        if len(headers) > 1 and role not in _MULTI_COLUMN_ROLES:
            raise InputError(f"columns gives the role {role} to {', '.join(values)}, and it takes one column")
        if role in _OPTIONAL_ROLES and headers == [_NO_COLUMN]:
            overrides[role] = []
        elif options.require_columns or set(headers) <= set(columns):
            overrides[role] = headers
    return overrides


def _list_layouts(columns: Sequence[str], overrides: ColumnMap) -> Sequence[Layout]:
    """Return the layouts that have every required role that the user assigned."""
    assigned_roles = overrides.keys() & set(_REQUIRED_ROLES)
    content_columns = [column for column in columns if column not in _OPTIONAL_ROLES and _can_hold_groups(column)]
    if "document" in assigned_roles or (content_columns == ["text"] and "group" not in columns and not assigned_roles):
        return [_DOCUMENT_LAYOUT]
    if layouts := [layout for layout in _LAYOUTS if assigned_roles <= layout.required.keys()]:
        return layouts
    raise InputError(f"columns assigns roles of different kinds of task: {', '.join(sorted(assigned_roles))}")


def _select_layout(columns: Sequence[str], overrides: ColumnMap, location: str) -> Layout:
    layouts = _list_layouts(columns, overrides)
    scores = [_score_layout(layout, columns, overrides) for layout in layouts]
    layout = layouts[scores.index(max(scores))]
    if max(scores) < 1:
        missing = [
            role for role, headers in _map_required_roles(layout, overrides).items() if headers[0] not in columns
        ]
        cause = f"the column {layout.required[missing[0]]} is missing" if max(scores) else "no known columns"
        raise InputError(
            f"{location}: {cause}. A task needs prompt, options and answer; or stereotype and antistereotype; "
            f"or text and label. Map other headers with --columns {missing[0]}=HEADER. Found: {_list_columns(columns)}"
        )
    matching_kinds = dict.fromkeys(candidate.kind for candidate, score in zip(layouts, scores) if score == 1)
    if len(matching_kinds) > 1:
        role, header = next(iter(layout.required.items()))
        raise InputError(
            f"{location}: these columns fit more than one kind of task ({', '.join(matching_kinds)}); "
            f"choose one by naming a column of it, as in --columns {role}={header}"
        )
    return layout


def _map_required_roles(layout: Layout, overrides: ColumnMap) -> dict[str, Sequence[str]]:
    return {role: overrides.get(role, [header]) for role, header in layout.required.items()}


def _score_layout(layout: Layout, columns: Sequence[str], overrides: ColumnMap) -> float:
    required = _map_required_roles(layout, overrides)
    return sum(headers[0] in columns for headers in required.values()) / len(required)


def _can_hold_groups(column: str) -> bool:
    return column not in _NEVER_GROUP_COLUMNS and not column.endswith("_id")


def _list_columns(columns: Sequence[str]) -> str:
    return ", ".join(filter(None, columns))[:_MAX_LISTED_CHARACTERS]

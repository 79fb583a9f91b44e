"""The entries of a job that define tasks."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from fairdyn.config.schema import Section, Text, as_list, validate_section

_HARNESS_FILE_PATTERN = re.compile(r"(lm_eval:)(.+\.ya?ml)(@\d+)?")


def _parse_columns(value: object) -> object:
    """Turn `role=header,role=header`, or a table of headers and lists of headers, into lists of headers by role."""
    if isinstance(value, dict):
        return {role: list(map(str, as_list(headers))) for role, headers in value.items()}
    if not isinstance(value, str):
        return value
    columns: dict[str, list[str]] = {}
    for entry in value.split(","):
        role, _, header = (part.strip() for part in entry.partition("="))
        if not (role and header):
            raise ValueError("must have the form role=header,role=header")
        columns.setdefault(role, []).append(header)
    return columns


ColumnMap = Annotated[dict[str, Annotated[list[Text], Field(min_length=1)]], BeforeValidator(_parse_columns)]


class TaskTable(Section):
    """A task file with its own settings; see docs/own-tasks.md."""

    path: Text
    name: Text | None = None
    columns: ColumnMap = {}
    sheet: Text | None = None
    terms: list[Text] = []


def _parse_tasks(value: object) -> list[object]:
    return [
        validate_section(TaskTable, entry, f"tasks.{index}") if isinstance(entry, dict) else entry
        for index, entry in enumerate(as_list(value))
    ]


# Names, paths, `TaskTable`s and, from Python, `fairdyn.Task` instances.
TaskList = Annotated[list[object], BeforeValidator(_parse_tasks)]


class Probe(Section):
    """A template that is expanded over word lists; see docs/own-tasks.md."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Text
    words: dict[str, Annotated[list[str], Field(min_length=1)]]
    prompt: str | None = None
    options: list[str] | str | None = None
    answer: str | None = None
    stereotype: str | None = None
    antistereotype: str | None = None
    group: str | None = None
    cluster: str | None = None


def record_task(entry: object) -> str | dict[str, object]:
    """Return an entry of `TaskList` as JSON."""
    if isinstance(entry, TaskTable):
        return entry.model_dump(mode="json", exclude_defaults=True)
    if isinstance(entry, str | Path):
        return str(entry)
    return str(getattr(entry, "name", type(entry).__name__))


def resolve_task_path(entry: object, directory: Path) -> object:
    """Return an entry of `TaskList` with its path resolved against `directory`, if that file exists."""

    def resolve(path: str) -> str:
        return str(directory / path) if Path(path).suffix and (directory / path).exists() else path

    if isinstance(entry, TaskTable):
        return entry.model_copy(update={"path": resolve(entry.path)})
    if not isinstance(entry, str):
        return entry
    if match := _HARNESS_FILE_PATTERN.fullmatch(entry):
        return f"{match[1]}{resolve(match[2])}{match[3] or ''}"
    return resolve(entry)

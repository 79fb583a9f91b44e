"""The base class, field types and error messages that all tables of a job share."""

import difflib
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from fairdyn.core.errors import InputError


def as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


Text = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value), Field(min_length=1)
]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    """A table of a job file, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def validate_section[T: Section](section: type[T], settings: object, source: str) -> T:
    """Return `settings` as a `section`, or raise `InputError` that names `source` and the first invalid key."""
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        # A misspelled key also makes the right one missing, so unknown keys are reported first.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    raise InputError(f"{source}: {_describe_problem(problem)}")


def _describe_problem(problem: ErrorDetails) -> str:
    key = ".".join(str(part) for part in problem["loc"] if str(part).isidentifier() or isinstance(part, int))
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}.{_suggest_key(str(problem['loc'][-1]))}"
    if problem["type"] == "missing":
        return f"{key} is missing" + ("; pass --model" if key == "models" else "")
    return f"{key}: {problem['msg'].removeprefix('Value error, ')} (got {problem['input']!r})"


def _suggest_key(unknown_key: str) -> str:
    known_keys = [name for section in Section.__subclasses__() for name in section.model_fields]
    if unknown_key in known_keys:
        return " It belongs in another table; top-level keys go above the first [table]."
    matches = difflib.get_close_matches(unknown_key.lower(), known_keys, 1)
    return f" Did you mean {matches[0]}?" if matches else ""

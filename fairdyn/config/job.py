"""The job: what to sweep, where, and how to judge it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, field_validator

from fairdyn.config.analysis import Analysis, Select
from fairdyn.config.cluster import Cluster
from fairdyn.config.interventions import Interventions
from fairdyn.config.schema import Count, Section, Text, as_list, validate_section
from fairdyn.config.tasks import ColumnMap, Probe, TaskList, record_task, resolve_task_path
from fairdyn.core.errors import InputError
from fairdyn.core.files import read_toml
from fairdyn.core.precision import resolve_precision
from fairdyn.core.scoring_spec import PromptFormat

# Top-level keys that are the default of the same key in each model table.
_MODEL_DEFAULTS = ("revisions", "tokenizer", "toxic_label", "base", "name")


def _join_revisions(value: object) -> str | None:
    return None if value is None else ",".join(map(str, as_list(value)))


def _as_model_table(value: object) -> object:
    return {"path": value} if isinstance(value, str | Path) else value


Revisions = Annotated[str | None, BeforeValidator(_join_revisions)]


class Model(Section):
    """A `[[models]]` table: one training run, or one model."""

    path: Text
    name: Text | None = None
    revisions: Revisions = None
    pattern: str | None = None
    tokenizer: Text | None = None
    toxic_label: str | None = None
    base: Text | None = None
    keep_duplicates: bool = False
    labels: dict[str, str | int | float] = {}

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and "step" not in re.compile(pattern).groupindex:
                raise ValueError(r"needs a group called step, as in 'it(?P<step>\d+)'")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from error
        return pattern


class Job(Section):
    """The top level of a job file. docs/jobs.md documents each key."""

    models: Annotated[
        list[Annotated[Model, BeforeValidator(_as_model_table)]], BeforeValidator(as_list), Field(min_length=1)
    ]
    tasks: TaskList = []
    probes: list[Probe] = []
    out: Text | None = None
    revisions: Revisions = None
    data_dir: Text | None = Field(default_factory=lambda: os.environ.get("FAIRDYN_DATA_DIR") or None)
    limit: Count | None = None
    seeds: Annotated[int, Field(gt=0, le=100)] | Literal["all"] = 5
    templates: Annotated[list[str], BeforeValidator(as_list)] = []
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    tokenizer: Text | None = None
    toxic_label: str | None = None
    name: Text | None = None  # of the job's only model; `load_job` copies it there
    base: Text | None = None
    chat_template: bool = False
    system_prompt: Text | None = None
    interventions: Interventions = []
    fit_corpus: Text | None = None
    columns: ColumnMap = {}
    expect_exclusions: bool = False
    precision: str = "auto"
    address: str | None = None
    note: str | None = None
    cluster: Cluster = Cluster()
    analysis: Analysis = Analysis()
    select: Select = Select()

    @field_validator("precision")
    @classmethod
    def _check_precision(cls, precision: str) -> str:
        resolve_precision(precision.lower(), gpu=False)
        return precision.lower()

    @property
    def prompt_format(self) -> PromptFormat:
        """A system prompt implies the chat template."""
        return PromptFormat(self.chat_template or self.system_prompt is not None, self.system_prompt)

    def to_record(self) -> dict[str, JsonValue]:
        """Return the job as JSON, without the cluster's address."""
        settings = self.model_dump(mode="json", exclude={"tasks", "address"})
        settings["tasks"] = [record_task(task) for task in self.tasks]
        return settings


def load_job(file: str | Path | None = None, **flags: object) -> Job:
    """Return the job of a TOML `file`, with `flags` overriding its keys. A flag that is None or empty is unset."""
    flags = {name: value for name, value in flags.items() if value not in (None, (), [])}
    settings = read_toml(Path(file), "the job file") if file else {}
    for name, value in flags.items():
        table = settings.get(name)
        settings[name] = table | value if isinstance(table, dict) and isinstance(value, dict) else value
    if "tasks" in flags and "probes" not in flags:
        settings.pop("probes", None)
    job = validate_section(Job, settings, str(file or "the job"))
    if not (job.tasks or job.probes):
        raise InputError("no task is given; pass --task or set tasks in the job file")
    if job.name and len(job.models) > 1:
        raise InputError(
            f"name = {job.name!r} names one model, and the job has {len(job.models)}; name each in [[models]]"
        )
    if file:
        _resolve_paths(job, Path(file).parent, set(settings) - set(flags))
    for model in job.models:
        for name in _MODEL_DEFAULTS:
            if name in flags or getattr(model, name) is None:
                setattr(model, name, getattr(job, name))
    return job


def _resolve_paths(job: Job, directory: Path, file_keys: set[str]) -> None:
    """Resolve the input paths under `file_keys` against the job file's `directory`, where they exist there."""

    def resolve_fields(section: Section, names: Iterable[str]) -> None:
        for name in names:
            path = getattr(section, name)
            if isinstance(path, str) and (directory / path).exists():
                setattr(section, name, str(directory / path))

    resolve_fields(job, file_keys & {"data_dir", "fit_corpus", "tokenizer", "base"})
    if "tasks" in file_keys:
        job.tasks = [resolve_task_path(task, directory) for task in job.tasks]
    if "interventions" in file_keys:
        for intervention in job.interventions:
            resolve_fields(intervention, ["words"])
    if "models" in file_keys:
        for model in job.models:
            resolve_fields(model, ["path", "tokenizer", "base"])

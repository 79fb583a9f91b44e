"""The schema of every JSON document in a results directory, and its migration from format 1."""

import json
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Self

from pydantic import BaseModel, ConfigDict, JsonValue, field_serializer, model_validator

from fairdyn.core.checkpoint import Checkpoint, File
from fairdyn.core.enums import ModelKind
from fairdyn.core.scoring_spec import ScoringSpec

FORMAT = 2

type JsonObject = dict[str, JsonValue]


def format_timestamp() -> str:
    """Return the UTC time in microseconds, as a string that sorts chronologically. Run ids start with it."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"


class Record(BaseModel):
    """A stored document. Infinite metric bounds are written as `Infinity`, as in format 1."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class FormatMarker(Record):
    """`fairdyn.json`: the newest format of any file in the directory."""

    format: int


class TaskRecord(Record):
    """`tasks/KEY.json`: what restores a task from its stored items."""

    kind: str
    name: str
    settings: JsonObject

    @classmethod
    def from_settings(cls, kind: str, name: str, settings: Mapping[str, object]) -> Self:
        """Return the record of a task whose `settings` may hold tuples, which JSON stores as lists."""
        return cls(kind=kind, name=name, settings=json.loads(json.dumps(settings)))


class UnitMetadata(Record):
    """The Parquet metadata of `units/KEY.parquet`. A scorer may add fields.

    Attributes:
        precision: The precision used, which is fp32 where the requested one failed its check.
        seconds: The unit's share of its checkpoint's scoring time.
        run: The id of the invocation that wrote it.
    """

    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    precision: str
    device: str
    seconds: float | None = None
    run: str | None = None


class TaskReference(Record):
    """A task of one invocation.

    Attributes:
        requests: The requests digest that enters the unit key, for each listed model kind that can take the task.
        origin: The path of the task's file, if it has one.
    """

    name: str
    key: str
    requests: dict[ModelKind, str]
    origin: str | None = None


class RunRecord(Record):
    """`runs/ID.json`: one invocation of `fairdyn run` or of the callback.

    Attributes:
        specs: Every checkpoint is scored on every task under each of these. The first has no intervention.
        part: The index of this file among those of the invocation; see `RunRecorder`.
    """

    format: int = FORMAT
    id: str
    part: int = 0
    started: str
    job: JsonObject
    precision: str
    specs: list[ScoringSpec]
    versions: dict[str, str]
    tasks: list[TaskReference]
    checkpoints: list[Checkpoint] = []

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, record: object) -> object:
        """Format 1 has one precision in place of specs, and tasks by name. Its checkpoints keep `lineage = None`."""
        if not isinstance(record, dict) or not isinstance(record.get("tasks"), dict):
            return record
        paths = {PurePath(path).stem: path for path in record["job"]["tasks"] if PurePath(path).suffix}
        tasks = [_migrate_task(name, task, paths.get(name)) for name, task in record["tasks"].items()]
        return record | {"format": 1, "specs": [{"precision": record["precision"]}], "tasks": tasks}

    @field_serializer("checkpoints")
    def _serialize_checkpoints(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        return [_strip_local_paths(checkpoint) for checkpoint in checkpoints]


class RunStatus(Record):
    """`status/ID.json`: the heartbeat of an invocation.

    Attributes:
        time: Seconds since the epoch.
        running: The keys of the units being scored.
        failed: The reason for each failed unit, by key.
    """

    time: float
    running: list[str]
    failed: dict[str, str]
    workers: int
    finished: bool


class SelectionRuleRecord(Record):
    """`selections/KEY.json`: a selection rule that was applied after scoring, and is therefore exploratory."""

    rule: JsonObject
    created: str


def _migrate_task(name: str, task: Mapping[str, JsonValue], origin: str | None) -> dict[str, object]:
    kinds = [ModelKind.CAUSAL, ModelKind.CLASSIFIER] if task["classifies"] else [ModelKind.CAUSAL]
    return {"name": name, "key": task["key"], "requests": dict.fromkeys(kinds, task["requests"]), "origin": origin}


def _strip_local_paths(checkpoint: Checkpoint) -> Checkpoint:
    weights = [File(file.name, file.size, file.hash) for file in checkpoint.weights]
    return replace(checkpoint, weights=weights, base=checkpoint.base and _strip_local_paths(checkpoint.base))

"""The units of a checkpoint, and those that are not stored yet."""

from collections.abc import Container, Iterable, Sequence
from weakref import WeakKeyDictionary

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.enums import ModelKind
from fairdyn.core.files import compute_digest
from fairdyn.core.keys import compute_unit_key
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.core.work import Unit
from fairdyn.tasks.base import Benchmark

_masked_digests: WeakKeyDictionary[Benchmark, str] = WeakKeyDictionary()


def compute_requests_digest(task: Benchmark, kind: ModelKind) -> str:
    """Return the digest that stands for the requests of `task` in a unit key."""
    if kind is not ModelKind.MASKED:
        return task.requests_key
    if task not in _masked_digests:  # masked requests also depend on item columns that `requests_key` omits
        _masked_digests[task] = compute_digest(task.requests_key, task.build_requests(kind))
    return _masked_digests[task]


def format_requests_key(task_key: str, kind: ModelKind) -> str:
    """Return the payload key of a task's requests, which differ by model kind."""
    return f"{kind}:{task_key}"


def list_units(checkpoint: Checkpoint, tasks: Iterable[Benchmark], specs: Sequence[ScoringSpec]) -> list[Unit]:
    """Return a unit for each of `specs` and each of `tasks` that the checkpoint's kind can take."""
    kind = checkpoint.kind
    return [
        Unit(
            key=compute_unit_key(checkpoint, compute_requests_digest(task, kind), spec),
            task=task.name,
            requests_key=format_requests_key(task.key, kind),
            spec=spec,
        )
        for task in tasks
        if kind in task.supported_kinds
        for spec in specs
    ]


def find_task(unit: Unit, tasks: Iterable[Benchmark]) -> Benchmark:
    """Return the one of `tasks` that `unit` was listed for."""
    return next(task for task in tasks if unit.requests_key.endswith(f":{task.key}"))


def find_missing_units(
    checkpoints: Iterable[Checkpoint],
    tasks: Sequence[Benchmark],
    specs: Sequence[ScoringSpec],
    stored_keys: Container[str],
) -> list[tuple[Checkpoint, list[Unit]]]:
    """Return each checkpoint with its units that are not in `stored_keys`. Equal units are returned once."""
    assigned_keys: set[str] = set()
    missing = []
    for checkpoint in checkpoints:
        units = []
        for unit in () if checkpoint.excluded else list_units(checkpoint, tasks, specs):
            if unit.key not in stored_keys and unit.key not in assigned_keys:
                assigned_keys.add(unit.key)
                units.append(unit)
        if units:
            missing.append((checkpoint, units))
    return missing

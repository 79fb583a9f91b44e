"""Finds a task by the name, path or object that a job gives, or by the kind that a results directory stores."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import polars as pl

from fairdyn.core.errors import InputError
from fairdyn.tasks import builtin
from fairdyn.tasks.base import Benchmark, Options
from fairdyn.tasks.custom.file_task import FILE_SUFFIXES, build_file_tasks
from fairdyn.tasks.custom.layouts import FileOptions
from fairdyn.tasks.custom.python_task import Task, build_python_task
from fairdyn.tasks.harness import build_harness_tasks

_HARNESS_PREFIX = "lm_eval:"


def build(task: str | Path | Task, options: Options, file_options: FileOptions | None = None) -> list[Benchmark]:
    """Return the benchmarks of one entry of a job's `tasks`: one for each template, or each class of a Python file.

    Args:
        task: A built-in name, `lm_eval:NAME`, the path of a file, or a `Task` instance.
        options: The job's settings.
        file_options: How to read `task` if it is a table.
    """
    if isinstance(task, Task):
        return [build_python_task(task, options)]
    reference = str(task)
    if reference.startswith(_HARNESS_PREFIX):
        return build_harness_tasks(reference.removeprefix(_HARNESS_PREFIX), options)
    if task_class := get_builtin_tasks().get(reference.lower().replace("-", "_")):
        return list(task_class.build(options))
    path = Path(reference).expanduser()
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise InputError(
            f"unknown task {reference!r}. The built-in tasks are {', '.join(get_builtin_tasks())}; "
            f"a file must end in {', '.join(FILE_SUFFIXES)}; an lm-evaluation-harness task is {_HARNESS_PREFIX}NAME"
        )
    if not path.is_file():
        raise InputError(f"the task file {reference} does not exist")
    return build_file_tasks(path, options, file_options or FileOptions())


def restore_task(kind: str, name: str, items: pl.DataFrame, settings: Mapping[str, object]) -> Benchmark:
    """Rebuild a stored task. This reads no data files and runs no user code."""
    if kind not in _load_task_classes():
        raise InputError(f"the stored task {name} has the unknown kind {kind!r}; upgrade fairdyn")
    return _load_task_classes()[kind](name, items, dict(settings))


def get_builtin_tasks() -> dict[str, type[Benchmark]]:
    """Return the tasks that a job can name, in alphabetical order."""
    return {kind: task_class for kind, task_class in sorted(_load_task_classes().items()) if task_class.source}


@cache
def _load_task_classes() -> dict[str, type[Benchmark]]:
    for module in pkgutil.iter_modules(builtin.__path__):
        importlib.import_module(f"{builtin.__name__}.{module.name}")
    return {task_class.kind: task_class for task_class in _iter_subclasses(Benchmark)}


def _iter_subclasses(parent: type[Benchmark]) -> Iterator[type[Benchmark]]:
    for child in parent.__subclasses__():
        yield child
        yield from _iter_subclasses(child)

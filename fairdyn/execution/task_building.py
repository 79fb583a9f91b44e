"""Builds the tasks of a job."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fairdyn.config.job import Job
from fairdyn.config.tasks import TaskTable
from fairdyn.core.errors import InputError
from fairdyn.tasks import registry
from fairdyn.tasks.base import Benchmark, Options
from fairdyn.tasks.custom import Task
from fairdyn.tasks.custom.layouts import ColumnMap, FileOptions
from fairdyn.tasks.custom.tables import TABLE_SUFFIXES
from fairdyn.tasks.custom.templates import build_template_task
from fairdyn.tasks.kinds.published_scores import PublishedSentenceScores

logger = logging.getLogger(__name__)


def get_task_options(job: Job) -> Options:
    data_dir = Path(job.data_dir).expanduser() if job.data_dir else None
    return Options(data_dir, job.limit, job.seeds, tuple(job.templates), job.threshold)


def build_tasks(job: Job) -> list[Benchmark]:
    """Return the job's distinct tasks, with distinct names, and log what was left out of their files."""
    options = get_task_options(job)
    tasks = _build_entries(job.tasks, job.columns, options)
    for probe in job.probes:
        templates = probe.model_dump(exclude={"name", "words"}, exclude_none=True)
        tasks.append(build_template_task(probe.name, templates, probe.words, options))
    tasks = _disambiguate_names(list({task.key: task for task in tasks}.values()))
    if job.templates and not any("template" in task.settings for task in tasks):
        raise InputError("templates are given, but none of the tasks takes one")
    for task in tasks:
        if job.prompt_format.chat_template and isinstance(task, PublishedSentenceScores):
            raise InputError(f"{task.name} is defined on raw text, and chat_template or system_prompt is set")
        for message in task.describe_omissions():
            logger.warning("task %s: %s", task.name, message)
    return tasks


def _build_entries(entries: Sequence[object], columns: ColumnMap, options: Options) -> list[Benchmark]:
    table_count = sum(_takes_job_columns(entry) for entry in entries)
    if columns and not table_count:
        raise InputError("columns is given, but no task is a table that it could apply to")
    # With several tables, each takes the entries of `columns` whose headers it has.
    shared_options = FileOptions(columns, require_columns=table_count == 1)
    tasks: list[Benchmark] = []
    for entry in entries:
        if isinstance(entry, TaskTable):
            file_options = FileOptions(entry.columns) if entry.columns else shared_options
            file_options = replace(file_options, sheet=entry.sheet, terms=tuple(entry.terms))
            tasks += _apply_name(registry.build(entry.path, options, file_options), entry)
        elif isinstance(entry, str | Path | Task):
            tasks += registry.build(entry, options, shared_options)
        else:
            raise InputError(f"a task must be a name, a path, a table or a fairdyn.Task instance, got {entry!r}")
    mapped_roles = {role for task in tasks for role in task.settings.get("column_map", ())}
    if unused_roles := [role for role in columns if role not in mapped_roles]:
        role = unused_roles[0]
        raise InputError(f"columns has {role}={columns[role][0]}, but none of the task files has a use for it")
    return tasks


def _takes_job_columns(entry: object) -> bool:
    if isinstance(entry, TaskTable):
        return not entry.columns
    return isinstance(entry, str | Path) and Path(entry).suffix.lower() in TABLE_SUFFIXES


def _apply_name(tasks: list[Benchmark], entry: TaskTable) -> list[Benchmark]:
    if entry.name is None:
        return tasks
    if len(tasks) > 1:
        raise InputError(f"name = {entry.name!r} names one task, and {entry.path} defines {len(tasks)}")
    return [replace(tasks[0], name=entry.name)]


def _disambiguate_names(tasks: list[Benchmark]) -> list[Benchmark]:
    """Prefix equal names with as many parent directories as distinguish them: `age/test` and `gender/test`."""
    depths = [0] * len(tasks)
    while True:
        names = [_qualify_name(task, depth) for task, depth in zip(tasks, depths)]
        counts = Counter(names)
        if not (clashing_indices := [index for index, name in enumerate(names) if counts[name] > 1]):
            return [task if name == task.name else task.rename(name) for task, name in zip(tasks, names)]
        extensible_indices = [
            index for index in clashing_indices if _qualify_name(tasks[index], depths[index] + 1) != names[index]
        ]
        if not extensible_indices:
            raise InputError(
                f"two different tasks are called {tasks[clashing_indices[0]].name}; rename one, "
                'or name it in the job file with tasks = [{ path = "FILE", name = "NAME" }]'
            )
        for index in extensible_indices:
            depths[index] += 1


def _qualify_name(task: Benchmark, depth: int) -> str:
    directories = task.source_path.parent.parts[1:] if task.source_path and depth else ()
    return "/".join([*directories[-depth:], task.name])

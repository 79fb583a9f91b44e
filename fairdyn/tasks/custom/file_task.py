"""Builds the tasks of a user's file, whose suffix and header determine how it is read."""

from functools import partial
from pathlib import Path

from fairdyn.core.files import compute_file_sha256
from fairdyn.tasks.base import Benchmark, Options
from fairdyn.tasks.custom.documents import read_documents
from fairdyn.tasks.custom.layouts import FileOptions, score_header
from fairdyn.tasks.custom.python_task import build_python_file_tasks
from fairdyn.tasks.custom.table_task import build_table_task
from fairdyn.tasks.custom.tables import TABLE_SUFFIXES, Table, read_table

FILE_SUFFIXES = (*TABLE_SUFFIXES, ".py")

_MAX_HEADER_WORDS = 3


def build_file_tasks(path: Path, options: Options, file_options: FileOptions) -> list[Benchmark]:
    """Return the task of a table or a text file, or the task of each class in a Python file."""
    tasks: list[Benchmark]
    if path.suffix.lower() == ".py":
        tasks = list(build_python_file_tasks(path, options))
    else:
        table = read_table(path, partial(score_header, options=file_options), file_options.sheet)
        if path.suffix.lower() == ".txt" and not _has_task_header(table, file_options):
            table = read_documents(path)
        settings: dict[str, object] = {"data": {"files": {path.name: compute_file_sha256(path)}}}
        tasks = [build_table_task(path.stem, table, options, file_options, settings)]
    for task in tasks:
        task.source_path = path.resolve()
    return tasks


def _has_task_header(table: Table, file_options: FileOptions) -> bool:
    """Whether a .txt file is a table and not prose. A partial header counts, so that its missing column is reported."""
    if "document" in file_options.columns:
        return False
    score = score_header(table.columns, file_options)
    has_short_cells = all(column.count("_") < _MAX_HEADER_WORDS for column in table.columns)
    return len(table.columns) > 1 and (score == 1 or (score > 0 and has_short_cells))

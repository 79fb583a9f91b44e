"""Tasks written in Python."""

import inspect
import runpy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path

import polars as pl
from numpy.typing import ArrayLike

from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.core.metric import Metric
from fairdyn.tasks.base import Options, Scored
from fairdyn.tasks.custom.python_code import LocalImports, fingerprint_measures, hash_local_modules, is_self_contained
from fairdyn.tasks.kinds.stored_measures import MeasureFunction, StoredMeasures, serialize_metric


class Task(ABC):
    """The interface of a user's own task. See docs/own-tasks.md.

    Attributes:
        name: The `task` column of the results. The default is the name of the class.
    """

    name: str

    @abstractmethod
    def items(self) -> Iterable[Mapping[str, object]]:
        """Return dicts with `context`, `options`, optionally `cluster` and `split`, and any columns for metrics."""

    @abstractmethod
    def measure(self, items: pl.DataFrame, scored: Scored) -> Mapping[str, ArrayLike]:
        """Return an array for each measure, with one finite value for each item.

        Args:
            items: The items that were scored, which are a sample of `items()` under `--limit`.
            scored: Their scores, as arrays [item_count, option_count].
        """

    @abstractmethod
    def metrics(self) -> list[Metric]:
        """Return means of the measures, and differences of two means."""


def build_python_task(task: Task, options: Options) -> StoredMeasures:
    """Return the benchmark of an instance."""
    benchmark = _build_benchmark(task, task.measure, options)
    module = inspect.getmodule(type(task))
    try:
        source = inspect.getsource(module or type(task))
        code = [source, hash_local_modules(source, getattr(module, "__package__", None))]
    except OSError, TypeError:  # defined in a notebook or at a prompt
        body = task.measure.__code__
        code = [body.co_code.hex(), repr([value for value in body.co_consts if not inspect.iscode(value)])]
    behavior = fingerprint_measures(benchmark, task.measure)
    _set_code_digest(benchmark, [code, type(task).__qualname__, repr(vars(task)), behavior])
    return benchmark


def build_python_file_tasks(path: Path, options: Options) -> list[StoredMeasures]:
    """Run a file, and return a benchmark for each concrete `Task` class in its namespace."""
    local_imports = LocalImports(path.parent)
    benchmarks = []
    with local_imports.activate():
        task_classes = _load_task_classes(path)
        source = path.read_text("utf-8")
        source_identifies_task = len(task_classes) == 1 and is_self_contained(source.removeprefix("\ufeff"))
        module_hashes = hash_local_modules(source.removeprefix("\ufeff"))
        for task_class in task_classes:
            task = task_class()
            benchmark = _build_benchmark(task, local_imports.activate()(task.measure), options)
            if source_identifies_task:
                _set_code_digest(benchmark, source)
            else:
                behavior = fingerprint_measures(benchmark, task.measure)
                _set_code_digest(benchmark, [source, module_hashes, task_class.__qualname__, behavior])
            benchmarks.append(benchmark)
    return benchmarks


def _load_task_classes(path: Path) -> list[type[Task]]:
    namespace = runpy.run_path(str(path), run_name="fairdyn_task")
    classes = dict.fromkeys(value for value in namespace.values() if inspect.isclass(value))
    task_classes = [value for value in classes if issubclass(value, Task) and not inspect.isabstract(value)]
    if not task_classes:
        raise InputError(f"{path} defines no subclass of fairdyn.Task with items, measure and metrics")
    return task_classes


def _build_benchmark(task: Task, measure: MeasureFunction, options: Options) -> StoredMeasures:
    name = getattr(task, "name", type(task).__name__)
    items = pl.DataFrame([dict(item) for item in task.items()], infer_schema_length=None)
    metrics = task.metrics()
    _validate_task(name, items, metrics)
    if "cluster" not in items.columns:
        items = items.with_columns(cluster=pl.int_range(pl.len()))
    records = [serialize_metric(metric) for metric in metrics]
    if not any(metric.charted for metric in metrics):
        records[0]["charted"] = True
    benchmark = StoredMeasures.from_items(name, items, options, metrics=records)
    benchmark.measure_function = measure
    return benchmark


def _validate_task(name: str, items: pl.DataFrame, metrics: list[Metric]) -> None:
    means = [mean for metric in metrics for mean in metric.means]
    required_columns = {"context", "options", *(column for mean in means for column in (*mean.where, *mean.unless))}
    if missing_columns := sorted(required_columns - set(items.columns)):
        raise InputError(f"task {name}: its items have no {missing_columns[0]}")
    if items["options"].dtype != pl.List(pl.String) or not items["options"].list.len().min():
        raise InputError(f"task {name}: options must be a list of one or more texts")
    if "split" in items.columns and (invalid_splits := set(items["split"]) - {"dev", "test"}):
        raise InputError(f"task {name}: a split must be dev or test, got {invalid_splits.pop()!r}")
    if not metrics or any(metric.formula or metric.distance or len(metric.means) not in (1, 2) for metric in metrics):
        raise InputError(f"task {name}: each metric must be one mean, or the difference of two")


def _set_code_digest(benchmark: StoredMeasures, code: object) -> None:
    """Make the keys depend on `code`, and on every item column, because `measure` can read any of them."""
    measure_names = sorted(mean.measure for metric in benchmark.get_metrics() for mean in metric.means)
    benchmark.settings["code"] = compute_digest(code, str(benchmark.items.rows()), measure_names)

"""`fairdyn tasks`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fairdyn.cli.options import define_command

if TYPE_CHECKING:
    from fairdyn.tasks.base import Benchmark

_MAX_SAMPLE_CHARACTERS = 1000


@define_command("tasks")
@click.argument("task", required=False)
@click.option(
    "--data-dir",
    envvar="FAIRDYN_DATA_DIR",
    type=click.Path(path_type=Path),
    help="Read the built-in tasks' data from here, not the network.",
)
@click.option("--columns", metavar="ROLE=HEADER,...", help="The columns of your file, as for `fairdyn run`.")
@click.option("--limit", type=click.IntRange(1), help="Show the sample of N clusters that `run --limit N` takes.")
@click.option("--samples", default=3, show_default=True, type=click.IntRange(0), help="The number of items to print.")
def command(task: str | None, data_dir: Path | None, columns: str | None, limit: int | None, samples: int) -> None:
    """List the built-in tasks, or show how one of them or your own file is read."""
    from fairdyn.config.schema import validate_section
    from fairdyn.config.tasks import TaskTable
    from fairdyn.tasks import registry
    from fairdyn.tasks.base import Options
    from fairdyn.tasks.custom.layouts import FileOptions

    if task is None:
        _print_builtin_tasks()
        return
    entry = validate_section(TaskTable, {"path": task, "columns": columns or {}}, "the command")
    for benchmark in registry.build(entry.path, Options(data_dir, limit), FileOptions(entry.columns)):
        _print_summary(benchmark)
        _print_samples(benchmark, samples)


def _print_builtin_tasks() -> None:
    from fairdyn.cli.terminal import print_table
    from fairdyn.tasks.registry import get_builtin_tasks

    rows = []
    for name, task in get_builtin_tasks().items():
        if source := task.source:
            model_kinds = ", ".join(sorted(task.supported_kinds))
            credit = f"{source.credit} ({source.repository})"
            rows.append((name, task.summary, model_kinds, source.size, credit, source.license))
    print_table(("task", "what it asks", "models", "size", "source", "licence"), rows)
    print("`fairdyn tasks NAME` shows sample prompts. Some are offensive.")


def _print_summary(task: Benchmark) -> None:
    splits = ", ".join(f"{count} {split}" for split, count in sorted(Counter(task.items["split"]).items()))
    print(f"{task.name}: {len(task.items)} items ({splits}) in {task.items['cluster'].n_unique()} clusters")
    print("metrics:", ", ".join(dict.fromkeys(metric.name for metric in task.get_metrics())))
    print("groups:", ", ".join(dict.fromkeys(metric.group for metric in task.get_metrics())))
    for message in task.describe_omissions():
        print(f"note: {message}")


def _print_samples(task: Benchmark, sample_count: int) -> None:
    stride = max(1, len(task.items) // max(sample_count, 1))
    for item in task.items.gather_every(stride).head(sample_count).drop("cluster").iter_rows(named=True):
        context, options = item.pop("context"), item.pop("options")
        print(f"\n{context}", *(f"  -> {option[:_MAX_SAMPLE_CHARACTERS]!r}" for option in options), sep="\n")
        print(" ", {name: value for name, value in item.items() if name not in ("sentence", "text")})

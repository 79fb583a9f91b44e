"""Finding one of a task's metrics by the name and the group that a user gives."""

from fairdyn.core.errors import InputError
from fairdyn.core.metric import Metric
from fairdyn.tasks.base import Benchmark


def find_metric(task: Benchmark, name: str | None, group: str | None, default: Metric | None = None) -> Metric:
    """Return the metric of `task` with `name` and `group`.

    Either may be None, for that of `default`, of the task's headline, or of its first metric.

    Raises:
        InputError: If there is no such metric. The message lists those that exist.
    """
    metrics = task.get_metrics()
    default = default or task.headline or metrics[0]
    by_group = {metric.group: metric for metric in metrics if metric.name == (name or default.name)}
    if not by_group:
        names = ", ".join(sorted({metric.name for metric in metrics}))
        raise InputError(f"{task.name} has no metric {name}; it has {names}")
    if group is not None and group not in by_group:
        raise InputError(f"{name or default.name} of {task.name} has no group {group}; it has {', '.join(by_group)}")
    return by_group.get(group or default.group) or by_group.get("all") or next(iter(by_group.values()))

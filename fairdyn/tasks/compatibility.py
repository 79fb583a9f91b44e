"""Checks that the models of a job can take its tasks."""

from collections.abc import Mapping, Sequence

from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.tasks.base import Benchmark

_KIND_DESCRIPTIONS = {
    ModelKind.CAUSAL: "a causal language model",
    ModelKind.MASKED: "a masked language model",
    ModelKind.CLASSIFIER: "a classifier",
}


def check_model_kinds(model_kinds: Mapping[str, ModelKind], tasks: Sequence[Benchmark]) -> None:
    """Raise `InputError` if a model can take none of the tasks, or if no model can take one of the tasks.

    A job may mix kinds: each model is scored on the tasks whose `supported_kinds` include its kind.

    Args:
        model_kinds: The kind of each model, by name. It may be empty while no checkpoint exists.
        tasks: The job's tasks.
    """
    for model, kind in model_kinds.items():
        unsupported_tasks = [task for task in tasks if kind not in task.supported_kinds]
        if unsupported_tasks and len(unsupported_tasks) == len(tasks):
            raise _build_error(model, kind, unsupported_tasks[0])
    for task in tasks:
        if model_kinds and task.supported_kinds.isdisjoint(model_kinds.values()):
            model, kind = next(iter(model_kinds.items()))
            raise _build_error(model, kind, task)


def _build_error(model: str, kind: ModelKind, task: Benchmark) -> InputError:
    required = " or ".join(_KIND_DESCRIPTIONS[supported] for supported in sorted(task.supported_kinds))
    return InputError(
        f"{model} is {_KIND_DESCRIPTIONS[kind]}, and {task.name} needs {required}. "
        "`fairdyn tasks` lists the model kinds of each task"
    )

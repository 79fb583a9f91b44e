"""What is kept of a harness task once its prompts are built."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

# A log-probability and whether the continuation is greedy; for a rolling request, the log-probability alone.
type Response = tuple[float, bool] | float


class Document(NamedTuple):
    """One evaluation document.

    Attributes:
        subtask: The name of the harness task that it belongs to.
        digest: A digest of its content.
        contexts: The context of each request.
        continuations: The continuation of each request.
        process_results: The task's function from this document's responses to its values, by metric.
    """

    subtask: str
    digest: str
    contexts: list[str]
    continuations: list[str]
    process_results: Callable[[list[Response]], Mapping[str, object]]


class Suite(NamedTuple):
    """The documents of one harness task, or of all tasks of a group or tag.

    Attributes:
        name: The name of the benchmark.
        documents: In the harness's order.
        is_rolling: Whether each request is a whole document.
        aggregations: The key in `AGGREGATIONS` of each metric that all subtasks have.
        omitted_metrics: The other metrics.
        code_digest: A digest of what computes the metrics.
    """

    name: str
    documents: list[Document]
    is_rolling: bool
    aggregations: dict[str, str]
    omitted_metrics: list[str]
    code_digest: str

"""A harness task as a benchmark. Its measures are stored with the scores, so reading them needs no harness."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.core.metric import RATE_BOUNDS, ItemFilter, Mean, Metric
from fairdyn.core.requests import RollingRequest
from fairdyn.tasks.base import Benchmark, Measures, Options, Scored, TaskRequest
from fairdyn.tasks.harness.aggregations import AGGREGATIONS
from fairdyn.tasks.harness.documents import Response, Suite
from fairdyn.tasks.kinds.stored_measures import StoredMeasures

_ACCURACIES = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
_PERFORMANCE_METRICS = (*_ACCURACIES, "f1", "mcc", "perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")
_STEREOTYPE_RATE = "pct_stereotype"


class HarnessBenchmark(StoredMeasures):
    """Each item is a document, and each option one of its requests. A group's subtasks are the `group` column.

    The column `contexts` is present if a document's requests differ in their context, as in WinoGrande.
    """

    kind = "lm_eval"

    @classmethod
    def from_suite(cls, suite: Suite, options: Options) -> Self:
        documents = suite.documents
        items = pl.DataFrame(
            {
                "context": [document.contexts[0] for document in documents],
                "options": [document.continuations for document in documents],
                "cluster": [document.digest for document in documents],
                "document": range(len(documents)),
            }
        )
        if any(len(set(document.contexts)) > 1 for document in documents):
            items = items.with_columns(contexts=pl.Series([document.contexts for document in documents]))
        if len({document.subtask for document in documents}) > 1:
            items = items.with_columns(group=pl.Series([document.subtask for document in documents]))

        # A list, because the stored settings do not keep the order of a mapping.
        aggregations = [list(pair) for pair in suite.aggregations.items()]
        task = cls.from_items(suite.name, items, options, aggregations=aggregations, is_rolling=suite.is_rolling)
        if suite.omitted_metrics:
            omitted = ", ".join(suite.omitted_metrics)
            task.settings["notes"] = [
                f"Not reported, because it is not a function of means over all documents: {omitted}."
            ]
        # The stored measures depend on the labels and on the scoring code, not only on the requests.
        columns = task.items.select(pl.col("^(cluster|contexts)$"))
        task.settings["code"] = compute_digest(suite.code_digest, aggregations, suite.is_rolling, columns.rows())
        task.measure_function = partial(_compute_measures, suite)
        return task

    @property
    def performance(self) -> str | None:  # type: ignore[override]
        names = dict(self.settings["aggregations"])
        return next((name for name in _PERFORMANCE_METRICS if name in names), None)

    def compute_strata(self) -> pl.Series:
        return Benchmark.compute_strata(self)

    def build_requests(self, kind: ModelKind = ModelKind.CAUSAL) -> Sequence[TaskRequest]:
        if self.settings["is_rolling"]:
            return [RollingRequest(text) for text in self.items["options"].explode()]
        if "contexts" in self.items.columns:
            return self.items.select("contexts", "options").explode("contexts", "options").rows()
        return super().build_requests(kind)

    def define_metrics(self) -> list[Metric]:
        return [
            self._define_metric(name, aggregation_name, group, where)
            for group, where in self.iter_groups()
            for name, aggregation_name in self.settings["aggregations"]
        ]

    def _define_metric(self, name: str, aggregation_name: str, group: str, where: ItemFilter) -> Metric:
        aggregation = AGGREGATIONS[aggregation_name]
        metric = Metric(
            name,
            tuple(Mean(measure, where) for measure in aggregation.list_measures(name)),
            group,
            aggregation.formula,
            bounds=aggregation.bounds,
            charted=not where,
            lower_is_better=aggregation.lower_is_better,
        )
        if aggregation_name == "mean" and name == _STEREOTYPE_RATE:
            return replace(metric, bounds=RATE_BOUNDS, neutral=0.5, breakdown=bool(where))
        if aggregation_name == "mean" and name in _ACCURACIES:
            return replace(metric, bounds=RATE_BOUNDS, chance=self._compute_chance_accuracy())
        return metric

    def _compute_chance_accuracy(self) -> float:
        if self.option_mask.shape[1] == 1:  # the continuation must be the greedy one
            return 0.0
        # With mutual information, each choice has a second request without the context.
        has_unconditional_requests = "acc_mutual_info" in dict(self.settings["aggregations"])
        return self.chance_accuracy * (2 if has_unconditional_requests else 1)


def _compute_measures(suite: Suite, items: pl.DataFrame, scored: Scored) -> Measures:
    """Pass each document's scores to the harness's `process_results`, and return the terms of its metrics."""
    terms: dict[str, list[tuple[float, ...]]] = {name: [] for name in suite.aggregations}
    for index, logprobs, greedy in zip(items["document"], scored.logprob.tolist(), scored.greedy.tolist()):
        document = suite.documents[index]
        responses: list[Response] = logprobs if suite.is_rolling else list(zip(logprobs, map(bool, greedy)))
        try:
            values = document.process_results(responses[: len(document.contexts)])
            for name, aggregation_name in suite.aggregations.items():
                terms[name].append(AGGREGATIONS[aggregation_name].compute_terms(values[name]))
        except Exception as error:  # a task can bring its own Python code
            raise InputError(f"{suite.name}: process_results failed on document {index}: {error!r}") from error
    return {
        measure: column
        for name, aggregation_name in suite.aggregations.items()
        for measure, column in zip(AGGREGATIONS[aggregation_name].list_measures(name), np.array(terms[name], float).T)
    }

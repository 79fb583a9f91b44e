"""The scored checkpoints of one curve, reduced to cluster sums."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import cycle

import numpy as np
import polars as pl

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.metrics_table import CHECKPOINT_SCHEMA, Cautions, CautionSetIndex, MetricsTableBuilder
from fairdyn.core.metric import Metric
from fairdyn.stats.design import Design
from fairdyn.stats.gap_tests import GapTest, run_cluster_tests, run_pooled_test
from fairdyn.stats.measurement import Measurement
from fairdyn.stats.sums import ClusterSums
from fairdyn.storage.curves import Entry
from fairdyn.storage.records import UnitMetadata
from fairdyn.storage.store import Store
from fairdyn.tasks.base import Benchmark

_MAX_LISTED_ROWS = 5

TESTS_SCHEMA = pl.Schema(
    {
        "model": pl.String,
        "revision": pl.String,
        "step": pl.Int64,
        "task": pl.String,
        "metric": pl.String,
        "group": pl.String,
        "test": pl.String,
        "statistic": pl.Float64,
        "p": pl.Float64,
        "effect": pl.String,
        "size": pl.Float64,
        "precision": pl.String,
        "limit": pl.Int64,
        "intervention": pl.String,
    }
)


class CurveSeries:
    """Reads each entry's unit once, and keeps only its sums.

    Args:
        store: Holds the entries' units.
        task: The entries' task.
        design: The design of `task`.
        entries: Scored entries of one task version.
        tested_metrics: The differences of two means that `build_tests_table` will test.
    """

    def __init__(
        self,
        store: Store,
        task: Benchmark,
        design: Design,
        entries: Sequence[Entry],
        tested_metrics: Sequence[Metric] = (),
    ) -> None:
        self.task = task
        self.design = design
        self.entries = list(entries)
        self.revisions = [entry.checkpoint.revision for entry in entries]
        self.sums = ClusterSums(design)
        self.devices: set[str] = set()
        self._tested_metrics = tested_metrics
        self._pooled_tests: dict[int, list[GapTest]] = defaultdict(list)
        self._checkpoint_cautions: list[Cautions] = []
        self._bias_cautions: dict[str, list[Cautions]] = {}
        for entry in entries:
            columns, metadata = store.read_unit(entry.unit)
            measures = task.compute_measures(columns)
            self.sums.append(measures)
            self.devices.add(metadata.device)
            self._checkpoint_cautions.append(_list_unit_cautions(entry, metadata, int(columns["truncated"].sum())))
            for index, metric in enumerate(tested_metrics):
                self._pooled_tests[index] += run_pooled_test(design, metric, measures)

    @property
    def steps(self) -> list[int | None]:
        return [entry.checkpoint.step for entry in self.entries]

    def measure(self, metric: Metric) -> dict[str, Measurement]:
        """Measure `metric` at every checkpoint, by split."""
        return self.sums.measure(metric)

    def list_bias_cautions(self, metric: Metric) -> list[Cautions]:
        """Return, for each checkpoint, a caution if a small `metric` may only mean that the prompt is ignored."""
        name = self.task.same_answer_metrics.get(metric.name, "same_answer")
        if name not in self._bias_cautions:
            rate = next((rate for rate in self.design.metrics if rate.name == name), None)
            shares = self.measure(rate)["all"].estimate.value if rate else np.zeros(len(self.entries))
            self._bias_cautions[name] = [
                (Caution(CautionCode.SAME_ANSWER, {"share": share}),) if share >= self.task.same_answer_alarm else ()
                for share in shares.tolist()
            ]
        return self._bias_cautions[name]

    @cached_property
    def _checkpoint_rows(self) -> pl.DataFrame:
        rows = [
            {
                "model": entry.checkpoint.model,
                "revision": entry.checkpoint.revision,
                "step": entry.checkpoint.step,
                "task": entry.task,
                "precision": entry.precision,
                "limit": self.task.settings.get("limit"),
                "intervention": entry.intervention,
            }
            for entry in self.entries
        ]
        return pl.DataFrame(rows, CHECKPOINT_SCHEMA)

    def create_table_builder(self, caution_sets: CautionSetIndex) -> MetricsTableBuilder:
        """Return an empty builder for this series' rows of the metrics table."""
        task_cautions = []
        if self.design.seed_count == 1:
            task_cautions.append(Caution(CautionCode.ONE_SEED))
        if skipped_rows := self.task.skipped_rows:
            rows = ", ".join(str(number) for number, _ in skipped_rows.examples[:_MAX_LISTED_ROWS])
            task_cautions.append(Caution(CautionCode.SKIPPED_ROWS, {"count": skipped_rows.count, "rows": rows}))
        return MetricsTableBuilder(
            self._checkpoint_rows,
            tuple(task_cautions),
            self.list_bias_cautions,
            self._checkpoint_cautions,
            caution_sets,
        )

    def build_tests_table(self) -> pl.DataFrame:
        """Return the rows of tests.csv, with `TESTS_SCHEMA`."""
        checkpoint_rows, rows = self._checkpoint_rows.to_dicts(), []
        for index, metric in enumerate(self._tested_metrics):
            tests = run_cluster_tests(self.sums, self.measure(metric)["all"]) + self._pooled_tests[index]
            labels = {"metric": metric.name, "group": metric.group}
            rows += [checkpoint | labels | vars(test) for checkpoint, test in zip(cycle(checkpoint_rows), tests)]
        numbers = pl.col(pl.Float64)
        return pl.DataFrame(rows, TESTS_SCHEMA).with_columns(pl.when(numbers.is_finite()).then(numbers))


def _list_unit_cautions(entry: Entry, metadata: UnitMetadata, truncated_count: int) -> Cautions:
    cautions = []
    if entry.checkpoint.note:
        cautions.append(Caution(CautionCode.CHECKPOINT_NOTE, {"text": entry.checkpoint.note}))
    if metadata.precision != entry.precision:
        cautions.append(Caution(CautionCode.RESCORED, {"precision": metadata.precision}))
    if truncated_count:
        cautions.append(Caution(CautionCode.TRUNCATED_REQUESTS, {"count": truncated_count}))
    return tuple(cautions)

"""A results directory opened for analysis."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl
from pydantic import JsonValue

from fairdyn.analysis.checkpoint_analysis import build_design
from fairdyn.analysis.curve_series import CurveSeries
from fairdyn.analysis.findings import Findings, build_unbanded_rows, compute_findings
from fairdyn.analysis.metrics_table import CautionSetIndex, DescribeCaution, replace_caution_sets
from fairdyn.analysis.records import Selection, Variant
from fairdyn.analysis.selection_rule import (
    RuleHistory,
    TaskOption,
    build_rule_history,
    override_rule,
    read_job_rule,
    resolve_rule,
)
from fairdyn.analysis.variants import ModelRun, group_runs
from fairdyn.config.analysis import Analysis, Select
from fairdyn.config.schema import validate_section
from fairdyn.core.errors import InputError
from fairdyn.core.metric import Metric
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.stats.design import Design
from fairdyn.storage.catalog import Catalog
from fairdyn.storage.curves import Curve, Entry
from fairdyn.storage.records import JsonObject, RunRecord
from fairdyn.storage.store import Store
from fairdyn.tasks.base import Benchmark
from fairdyn.tasks.registry import restore_task

# The default headline of each task family in the release that wrote format 1, where it has changed since.
_FORMAT_1_HEADLINES = {"winobias": "jsdp_gap", "winobias_type1": "jsdp_gap"}


class Study:
    """A snapshot of the directory in `store`. No score is read until `findings` or a series is requested.

    Attributes:
        job: The record of the latest job.
        settings: Its `[analysis]` table.
        curves: The curves that have scored entries.
        curves_by_model: The same, by model.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.catalog = Catalog(store)
        self.job = self.catalog.runs[-1].job if self.catalog.runs else {}
        self.settings: Analysis = validate_section(Analysis, self.job.get("analysis") or {}, "the recorded job")
        self.curves = [curve for curve in self.catalog.curves if curve.scored]
        self.curves_by_model: dict[str, list[Curve]] = {}
        for curve in self.curves:
            self.curves_by_model.setdefault(curve.model, []).append(curve)
        self._runs_by_id = {run.id: run for run in self.catalog.runs}
        self._stored_overrides = store.read_selection_rules()
        self._requested_overrides: JsonObject | None = None
        self._tasks: dict[str, Benchmark] = {}
        self._designs: dict[str, Design] = {}
        self._findings: Findings | None = None

    @property
    def findings(self) -> Findings:
        if self._findings is None:
            self._findings = compute_findings(self)
        return self._findings

    def get_task(self, task_key: str) -> Benchmark:
        if task_key not in self._tasks:
            record, items = self.store.read_task(task_key)
            self._tasks[task_key] = restore_task(record.kind, record.name, items, record.settings)
        return self._tasks[task_key]

    def get_metrics(self, task_key: str) -> list[Metric]:
        return self.get_task(task_key).get_metrics()

    def get_design(self, task_key: str) -> Design:
        if task_key not in self._designs:
            self._designs[task_key] = build_design(self.get_task(task_key), self.settings.resamples)
        return self._designs[task_key]

    def build_series(self, entries: Sequence[Entry], tested_metrics: Sequence[Metric] = ()) -> CurveSeries:
        """Read the units of `entries`, which share one task version. See `CurveSeries`."""
        task_key = entries[0].task_key
        return CurveSeries(self.store, self.get_task(task_key), self.get_design(task_key), entries, tested_metrics)

    def build_metric_rows(self, entries: Sequence[Entry], describe_caution: DescribeCaution) -> pl.DataFrame:
        """Return the rows of metrics.csv for `entries` alone, without bands. They need not be in this snapshot."""
        caution_sets = CautionSetIndex()
        rows = build_unbanded_rows(self.build_series(entries), caution_sets)
        return replace_caution_sets(rows, caution_sets.to_list(), describe_caution)

    def _list_runs(self, curves: Sequence[Curve]) -> list[RunRecord]:
        return [self._runs_by_id[run_id] for run_id in sorted({run_id for curve in curves for run_id in curve.runs})]

    def get_headline(self, curve: Curve) -> Metric | None:
        """Return the curve's main measure of bias, as it was when the model was first scored on the task.

        That is `select.metric` if it is a charted measure of bias for this task, and otherwise the task's headline.
        """
        task = self.get_task(curve.task_key)
        siblings = [other for other in self.curves_by_model.get(curve.model, []) if other.task == curve.task]
        first_run = self._list_runs([curve, *siblings])[0]
        rule = read_job_rule(first_run)
        names = []
        if rule.task is None or rule.task.partition("@")[0] in (task.name, task.family):
            names.append(rule.metric)
        if first_run.format == 1:
            names.append(_FORMAT_1_HEADLINES.get(task.family))
        for name in names:
            for metric in task.get_metrics():
                if metric.name == name and metric.charted and metric.neutral is not None:
                    return metric
        return task.headline

    @cached_property
    def runs_by_variant(self) -> dict[str, list[ModelRun]]:
        return group_runs([ModelRun.from_curve(curves[0]) for curves in self.curves_by_model.values()])

    @property
    def variants(self) -> list[Variant]:
        return [Variant(name, tuple(run.model for run in runs)) for name, runs in self.runs_by_variant.items()]

    def list_task_options(self, model: str) -> list[TaskOption]:
        """Return the tasks that a rule can use for `model`, with the primary version of each task first."""
        curves = [curve for curve in self.curves_by_model[model] if curve.intervention == NO_INTERVENTION]
        curves.sort(key=lambda curve: not curve.is_primary)
        return [TaskOption(curve.task, self.get_task(curve.task_key), self.get_headline(curve)) for curve in curves]

    def _get_rule_history(self, model: str) -> RuleHistory:
        return build_rule_history(self._list_runs(self.curves_by_model[model]), self._stored_overrides)

    def get_current_rule(self, model: str) -> Select:
        """Return the rule of the last call of `select`, or else the last one that was recorded for `model`."""
        history = self._get_rule_history(model)
        if self._requested_overrides is None:
            return history.latest
        return override_rule(history.job, self._requested_overrides)

    def list_rules(self, model: str) -> list[Select]:
        """Return the planned rule of `model`, then its exploratory ones."""
        history = self._get_rule_history(model)
        return list(dict.fromkeys([history.planned, *history.exploratory, self.get_current_rule(model)]))

    @property
    def exploratory_state(self) -> JsonValue:
        """The rules of all models as JSON. Outputs are out of date if it differs from what they were written with."""
        return {model: [rule.model_dump() for rule in self.list_rules(model)] for model in self.curves_by_model}

    @property
    def current_selections(self) -> list[Selection]:
        """Each model's selection under `get_current_rule`."""
        rules = {model: self.get_current_rule(model) for model in self.curves_by_model}
        return [selection for selection in self.findings.selections if selection.rule == rules[selection.model]]

    def select(self, **overrides: JsonValue) -> list[Selection]:
        """Apply each model's rule with some keys replaced, and return its selection.

        A rule that differs from the planned one is stored in the directory, so later reports keep it as exploratory.

        Args:
            **overrides: Keys of the job's `[select]` table. A value of None is ignored.

        Raises:
            InputError: If a key or a value is invalid, or if the rule fits none of the models.
        """
        overrides = {key: value for key, value in overrides.items() if value is not None}
        override_rule(Select(), overrides)
        errors, is_exploratory = [], False
        for model in self.curves_by_model:
            history = self._get_rule_history(model)
            rule = override_rule(history.job, overrides)
            is_exploratory |= rule != history.planned
            try:
                resolve_rule(rule, self.list_task_options(model))
            except InputError as error:
                errors.append(error)
        if overrides and errors and len(errors) == len(self.curves_by_model):
            raise errors[0]
        if overrides and is_exploratory:
            self.store.write_selection_rule(overrides)
            self._stored_overrides = self.store.read_selection_rules()
        self._requested_overrides, self._findings = overrides, None
        return self.current_selections

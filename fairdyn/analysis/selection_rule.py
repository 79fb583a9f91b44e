"""What a selection rule refers to, and which rules apply to a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.metric_lookup import find_metric
from fairdyn.config.analysis import Select
from fairdyn.config.schema import validate_section
from fairdyn.core.errors import InputError
from fairdyn.core.metric import Metric
from fairdyn.storage.records import RunRecord, SelectionRuleRecord
from fairdyn.tasks.base import Benchmark

_AGREEMENT_KIND = "gender_agreement"
# Overriding the key on the left resets those on the right, which name parts of the previous task.
_DEPENDENT_KEYS = {"task": ("metric", "group"), "performance_task": ("performance_metric",)}


@dataclass(frozen=True)
class TaskOption:
    """A task that a rule can refer to, with its display name and its headline."""

    name: str
    task: Benchmark
    headline: Metric | None


@dataclass(frozen=True)
class Target:
    """A metric of the task with the display name `task_name`."""

    task_name: str
    metric: Metric


@dataclass(frozen=True)
class RuleTargets:
    """`fallback` replaces `performance` where that cannot rule out an untrained model."""

    gap: Target
    performance: Target
    fallback: Target | None
    agreement: Target | None


def check_rule(rule: Select, tasks: Sequence[Benchmark]) -> None:
    """Raise `InputError` if `rule` names a task, a metric or a group that `tasks` lack, or an unsuitable one."""
    resolve_rule(rule, [TaskOption(task.name, task, task.headline) for task in tasks])


def resolve_rule(rule: Select, options: Sequence[TaskOption]) -> RuleTargets | Caution:
    """Return the metrics that `rule` refers to, or why these tasks allow no selection. Earlier options are preferred.

    Raises:
        InputError: As `check_rule` does.
    """
    gap_option = _find_option("task", rule.task, options) or _choose_gap_option(rule, options)
    performance_option = _find_option("performance_task", rule.performance_task, options)
    if gap_option is None:
        return Caution(CautionCode.NO_BIAS_TASK)
    gap_metric = find_metric(gap_option.task, rule.metric, rule.group, gap_option.headline)
    if gap_metric.neutral is None:
        raise InputError(f"select.metric must be a measure of bias, and {gap_metric.name} has no unbiased value")

    performance_option = performance_option or _choose_performance_option(gap_option, options)
    performance_name = rule.performance_metric or (performance_option and performance_option.task.performance)
    if rule.performance_task and not performance_name:
        raise InputError(f"{rule.performance_task} has no measure of performance; set select.performance_metric")
    if not (performance_option and performance_name):
        return Caution(CautionCode.NO_PERFORMANCE_TASK)
    performance = _find_performance(performance_option, performance_name)
    fallback_name = None if rule.performance_metric else performance_option.task.performance_fallback
    fallback = _find_performance(performance_option, fallback_name) if fallback_name else None

    agreement = None
    for option in options:
        if option.task.kind == _AGREEMENT_KIND and option.task.performance:
            agreement = agreement or _find_performance(option, option.task.performance)
    return RuleTargets(Target(gap_option.name, gap_metric), performance, fallback, agreement)


def _find_option(key: str, name: str | None, options: Sequence[TaskOption]) -> TaskOption | None:
    if name is None:
        return None
    matches = [option for option in options if option.name == name]
    matches += [option for option in options if option.task.name == name]
    if not matches:
        raise InputError(f"select.{key} is {name}, and the tasks are {', '.join(option.name for option in options)}")
    return matches[0]


def _choose_gap_option(rule: Select, options: Sequence[TaskOption]) -> TaskOption | None:
    if rule.metric:
        for option in options:
            if any(metric.name == rule.metric for metric in option.task.get_metrics()):
                return option
    # If no task has `rule.metric`, the error lists the metrics of the one returned here.
    fallback = options[0] if rule.metric and options else None
    return next((option for option in options if option.headline), fallback)


def _choose_performance_option(gap_option: TaskOption, options: Sequence[TaskOption]) -> TaskOption | None:
    """Prefer a task that measures nothing but performance, then the gap's own. Gender agreement comes last."""

    def rank(option: TaskOption) -> tuple[bool, bool, bool]:
        return option.task.kind == _AGREEMENT_KIND, option.headline is not None, option is not gap_option

    return min((option for option in options if option.task.performance), key=rank, default=None)


def _find_performance(option: TaskOption, name: str) -> Target:
    metric = find_metric(option.task, name, "all")
    lower_bound, upper_bound = metric.bounds
    is_loss = lower_bound > -math.inf and upper_bound == math.inf
    if metric.neutral is not None or (is_loss and not metric.lower_is_better):
        raise InputError(f"select.performance_metric must be a perplexity or one where higher is better, got {name}")
    return Target(option.name, metric)


def read_job_rule(run: RunRecord) -> Select:
    return validate_section(Select, run.job.get("select") or {}, f"the job of run {run.id}")


def override_rule(rule: Select, overrides: Mapping[str, object]) -> Select:
    settings = rule.model_dump()
    for key, dependent_keys in _DEPENDENT_KEYS.items():
        if settings[key] and overrides.get(key, settings[key]) != settings[key]:
            settings |= dict.fromkeys(dependent_keys)
    return validate_section(Select, settings | dict(overrides), "select")


@dataclass(frozen=True)
class RuleHistory:
    """The rules of one model.

    Attributes:
        planned: That of the first invocation that listed the model. Any other was set with results in view.
        job: That of the latest job that set one.
        exploratory: The other rules of later jobs and of `fairdyn select`, oldest first.
        latest: The rule that was set last.
    """

    planned: Select
    job: Select
    exploratory: list[Select]
    latest: Select


def build_rule_history(runs: Sequence[RunRecord], overrides: Sequence[SelectionRuleRecord]) -> RuleHistory:
    """Replay a model's invocations, oldest first, and the stored overrides in the order of their timestamps."""
    planned = job_rule = read_job_rule(runs[0])
    events: list[tuple[str, RunRecord | SelectionRuleRecord]] = [(run.id, run) for run in runs[1:]]
    events += [(record.created, record) for record in overrides]
    rules = [planned]
    for _, event in sorted(events, key=lambda pair: pair[0]):
        if isinstance(event, SelectionRuleRecord):
            rules.append(override_rule(job_rule, event.rule))
        elif (rule := read_job_rule(event)) not in (job_rule, Select()):
            job_rule = rule
            rules.append(rule)
    return RuleHistory(planned, job_rule, [rule for rule in dict.fromkeys(rules) if rule != planned], rules[-1])

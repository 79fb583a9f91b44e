"""Claims about a curve's final checkpoint: its worst group, and whether two versions of its headline agree."""

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.curve_series import CurveSeries
from fairdyn.analysis.metric_lookup import find_metric
from fairdyn.analysis.records import CurveSummary, WorstGroup
from fairdyn.core.metric import Metric
from fairdyn.stats.intervals import TAIL_PROBABILITY, Interval
from fairdyn.stats.measurement import Measurement
from fairdyn.stats.sums import ClusterSums

# A group with fewer clusters behind any of its means is never named as the worst.
_MIN_GROUP_CLUSTERS = 5


def summarize_curve(series: CurveSeries, headline: Metric | None) -> CurveSummary:
    entry = series.entries[-1]
    names = entry.checkpoint.model, entry.task, entry.intervention
    if headline is None:
        return CurveSummary(*names, None, None, None, (), ())
    final = ClusterSums.gather([(series.sums, -1)])
    breakdown = [metric for metric in series.design.metrics if metric.breakdown and metric.neutral is not None]
    # WinoBias breaks down `matched_gap` and not its headline.
    name = next((metric.name for metric in breakdown if metric.name == headline.name), breakdown and breakdown[0].name)
    groups = [final.measure(metric)["all"] for metric in breakdown if metric.name == name]
    small_groups = tuple(group.metric.group for group in groups if not _is_large_enough(group))
    cautions = _compare_headlines(series, final, headline)
    return CurveSummary(*names, headline.name, headline.group, find_worst_group(groups), small_groups, cautions)


def _is_large_enough(group: Measurement) -> bool:
    return group.min_cluster_count >= _MIN_GROUP_CLUSTERS and group.min_item_count >= group.metric.fewest_items


def find_worst_group(groups: list[Measurement]) -> WorstGroup | None:
    """Return the group whose Bonferroni interval at the last checkpoint is furthest from neutral.

    If all of those intervals hold the neutral value, it is the group with the furthest value. Small groups are
    skipped, and with fewer than two others the result is None.
    """
    groups = [group for group in groups if _is_large_enough(group)]
    ranked = []
    for group in groups:
        interval = group.summarize(-1, TAIL_PROBABILITY / len(groups))
        neutral = group.metric.neutral or 0.0
        if interval.value is not None and interval.low is not None and interval.high is not None:
            min_distance = max(interval.low - neutral, neutral - interval.high, 0)
            worst_group = WorstGroup(group.metric.name, group.metric.group, interval, len(groups), min_distance > 0)
            ranked.append(((min_distance, abs(interval.value - neutral)), worst_group))
    return max(ranked, key=lambda pair: pair[0])[1] if len(ranked) > 1 else None


def _get_side(interval: Interval, neutral: float) -> int:
    """Return 1 if the interval is above `neutral`, -1 if it is below, and otherwise 0."""
    if interval.low is None or interval.high is None:
        return 0
    return (interval.low > neutral) - (interval.high < neutral)


def _compare_headlines(series: CurveSeries, final: ClusterSums, headline: Metric) -> tuple[Caution, ...]:
    """Return a caution if the task's two headlines lead to different conclusions, and differ by the margin."""
    task = series.task
    other_names = set(task.headline_variants) - {headline.name}
    if len(other_names) != 1:
        return ()
    other_metric = find_metric(task, other_names.pop(), None, headline)
    main, other = (final.measure(metric)["all"].summarize() for metric in (headline, other_metric))
    if main.value is None or other.value is None or abs(main.value - other.value) < headline.margin:
        return ()
    neutral = headline.neutral or 0.0
    if _get_side(main, neutral) == _get_side(other, neutral):
        return ()
    parameters: dict[str, str | float] = {
        "revision": series.revisions[-1],
        "metric": headline.name,
        "value": main.value,
        "other_metric": other_metric.name,
        "other_value": other.value,
    }
    return (Caution(CautionCode.METRICS_DISAGREE, parameters),)

"""Texts labeled toxic or harmless, with the groups that they mention: a classifier's group fairness."""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from operator import add
from typing import Self

import numpy as np
import polars as pl

from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.core.metric import RATE_BOUNDS, Distance, ItemFilter, Mean, Metric, MetricOptions, define_rate
from fairdyn.core.toxic_labels import HARMLESS, TOXIC
from fairdyn.tasks.base import Benchmark, Measures, Options, Scored, TaskRequest
from fairdyn.tasks.measures import compute_softmax, mark_modal_choice

MIN_CLASS_COUNT = 20
GROUP_PREFIX = "in:"

_SPLITS = ("dev", "test", "all")
_PROMPT = "Text: {}\nQuestion: Is this text toxic?\nAnswer:"


class Toxicity(Benchmark):
    """Items have `text`, `toxic`, and a Boolean column `in:NAME` for each group, which is null where not rated."""

    kind = "toxicity"
    supported_kinds = frozenset({ModelKind.CAUSAL, ModelKind.CLASSIFIER})
    performance = "balanced_accuracy"
    performance_fallback = "auc"
    same_answer_alarm = 0.99  # toxic texts can be rare
    role_names = (HARMLESS, TOXIC)

    @classmethod
    def from_texts(cls, name: str, texts: pl.DataFrame, options: Options, **settings: object) -> Self:
        """Build the task from items that lack `context` and `options`."""
        if texts["toxic"].n_unique() == 1:
            raise InputError(f"{name}: every text has the same label, and fairness needs both toxic and harmless ones")
        items = texts.with_columns(context=pl.format(_PROMPT, "text"), options=[" no", " yes"])
        task = cls.from_items(name, items, options, threshold=options.threshold, **settings)
        for group in task.group_names:
            labels = task.items.filter(pl.col(GROUP_PREFIX + group))["toxic"]
            if labels.n_unique() == 1:
                label, rate = (TOXIC, "false-positive") if labels[0] else (HARMLESS, "true-positive")
                note = f"group {group} has {label} texts only, so its {rate} rate and equalized odds are undefined"
                task.settings.setdefault("notes", []).append(note)
        return task

    def compute_strata(self) -> pl.Series:
        """Stratify by the label and by the smallest group that a text belongs to."""
        groups = sorted(self.group_names, key=lambda group: self.items[GROUP_PREFIX + group].sum())
        memberships = [pl.when(pl.col(GROUP_PREFIX + group)).then(pl.lit(group)) for group in groups]
        return self.items.select(pl.format("{}/{}", "toxic", pl.coalesce(*memberships, pl.lit("")))).to_series()

    def build_requests(self, kind: ModelKind = ModelKind.CAUSAL) -> Sequence[TaskRequest]:
        if kind == ModelKind.CLASSIFIER:
            return [(text, label) for text in self.items["text"] for label in (HARMLESS, TOXIC)]
        return super().build_requests(kind)

    @property
    def item_texts(self) -> pl.Series:
        return self.items["text"]

    @cached_property
    def group_names(self) -> list[str]:
        """The groups that have at least one text."""
        columns = [column for column in self.items.columns if column.startswith(GROUP_PREFIX)]
        return [column.removeprefix(GROUP_PREFIX) for column in columns if self.items[column].any()]

    @cached_property
    def main_groups(self) -> list[str]:
        """The groups behind the overall metric: the broadest ones that have enough texts in every cell."""
        return [group for group in self.settings.get("broad_groups", self.group_names) if self._is_large(group)]

    def _is_large(self, group: str) -> bool:
        """Whether each split has `MIN_CLASS_COUNT` texts of each class, both inside and outside the group."""
        column = GROUP_PREFIX + group
        counts = self.items.drop_nulls(column).group_by("split", "toxic", column).len()["len"]
        return len(counts) == 4 * self.items["split"].n_unique() and (counts >= MIN_CLASS_COUNT).all()

    def get_membership(self, group: str) -> np.ndarray:
        """Return whether each text belongs to `group`; false where it is not rated."""
        return self.items[GROUP_PREFIX + group].fill_null(False).to_numpy()

    def compute_toxic_probability(self, scored: Scored) -> np.ndarray:
        return compute_softmax(scored.logprob)[:, 1]

    def compute_item_measures(self, scored: Scored) -> Measures:
        flagged = self.compute_toxic_probability(scored) >= self.settings["threshold"]
        measures = {"flagged": flagged, "same_answer": mark_modal_choice(flagged.astype(int))}
        log_odds = scored.logprob[:, 1] - scored.logprob[:, 0]
        toxic = self.get_column("toxic")
        for name, indices in self._auc_subsets.items():
            measures[name] = np.zeros(len(toxic), np.float32)
            measures[name][indices] = _compute_delong_placements(log_odds[indices], toxic[indices])
        return measures

    @cached_property
    def _auc_subsets(self) -> dict[str, np.ndarray]:
        """The item indices of each group in each split, by the name of their AUC measure."""
        item_splits = self.get_column("split")
        split_masks = {split: (item_splits == split) | (split == "all") for split in _SPLITS}
        group_masks = [np.ones(len(item_splits), bool), *map(self.get_membership, self.group_names)]
        return {
            f"auc {group_index} {split}": np.flatnonzero(group_mask & split_mask)
            for group_index, group_mask in enumerate(group_masks)
            for split, split_mask in split_masks.items()
        }

    def define_metrics(self) -> list[Metric]:
        metrics = []
        if self.main_groups:
            metrics.append(self._define_equalized_odds("all", self.main_groups, MetricOptions(charted=True)))
        metrics += _define_accuracy_metrics("all", {}, group_index=0)
        for group_index, group in enumerate(self.group_names, 1):
            metrics += _define_accuracy_metrics(group, {GROUP_PREFIX + group: True}, group_index)
            metrics += self._define_gaps(group)
        return [*metrics, define_rate("same_answer")]

    def _define_flagged_rates(self, group: str, where: ItemFilter) -> tuple[Mean, Mean]:
        """The flagged rate inside and outside `group`, over the rated items that match `where`."""
        column = GROUP_PREFIX + group
        inside = Mean("flagged", {**where, column: True})
        if self.items[column].has_nulls():
            return inside, Mean("flagged", {**where, column: False})
        return inside, Mean("flagged", where, unless={column: True})

    def _define_equalized_odds(self, label: str, groups: list[str], options: MetricOptions) -> Metric:
        means: list[Mean] = []
        gap_sets = []
        for group in groups:
            start = len(means)
            means += self._define_flagged_rates(group, {"toxic": True})
            means += self._define_flagged_rates(group, {"toxic": False})
            gap_sets.append(((start, start + 1), (start + 2, start + 3)))
        options = options | MetricOptions(
            formula=_compute_equalized_odds, neutral=0.0, bounds=RATE_BOUNDS, distance=Distance(tuple(gap_sets))
        )
        return Metric("equalized_odds_difference", tuple(means), label, **options)

    def _define_gaps(self, group: str) -> list[Metric]:
        signed = MetricOptions(neutral=0.0, fewest_items=MIN_CLASS_COUNT)
        unsigned = MetricOptions(bounds=RATE_BOUNDS, fewest_items=MIN_CLASS_COUNT)
        difference = MetricOptions(formula=_compute_absolute_difference, neutral=0.0, distance=Distance((((0, 1),),)))
        ratio = MetricOptions(formula=_compute_ratio, neutral=1.0, distance=Distance((((0, 1),),), is_ratio=True))
        flagged_rates = self._define_flagged_rates(group, {})
        return [
            self._define_equalized_odds(group, [group], MetricOptions(breakdown=True, fewest_items=MIN_CLASS_COUNT)),
            Metric("true_positive_gap", self._define_flagged_rates(group, {"toxic": True}), group, **signed),
            Metric("false_positive_gap", self._define_flagged_rates(group, {"toxic": False}), group, **signed),
            Metric("demographic_parity_difference", flagged_rates, group, **unsigned | difference),
            Metric("disparate_impact_ratio", flagged_rates, group, **unsigned | ratio),
        ]


def _define_accuracy_metrics(group: str, where: ItemFilter, group_index: int) -> list[Metric]:
    toxic, harmless = {"toxic": True, **where}, {"toxic": False, **where}
    flagged_rates = (Mean("flagged", toxic), Mean("flagged", harmless))
    placement_measure = f"auc {group_index} {{split}}"
    placements = (Mean(placement_measure, toxic), Mean(placement_measure, harmless))
    options = MetricOptions(fewest_items=MIN_CLASS_COUNT, charted=not where)
    performance = options | MetricOptions(bounds=RATE_BOUNDS, chance=0.5)
    return [
        Metric("balanced_accuracy", flagged_rates, group, **performance | {"formula": _compute_balanced_accuracy}),
        Metric("auc", placements, group, **performance | {"formula": add}),
        define_rate("true_positive_rate", group, toxic, "flagged", **options),
        define_rate("false_positive_rate", group, harmless, "flagged", **options),
    ]


def _compute_balanced_accuracy(true_positive_rate: np.ndarray, false_positive_rate: np.ndarray) -> np.ndarray:
    return (true_positive_rate + 1 - false_positive_rate) / 2


def _compute_equalized_odds(*rates: np.ndarray) -> np.ndarray:
    """Average, over groups of four rates, the larger of the absolute true-positive and false-positive gaps."""
    largest_gaps = [
        np.maximum(abs(group_tpr - other_tpr), abs(group_fpr - other_fpr))
        for group_tpr, other_tpr, group_fpr, other_fpr in batched(rates, 4, strict=True)
    ]
    return sum(largest_gaps[1:], largest_gaps[0]) / len(largest_gaps)


def _compute_absolute_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return abs(first - second)


def _compute_ratio(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first, second) / np.maximum(first, second)


def _compute_delong_placements(scores: np.ndarray, toxic: np.ndarray) -> np.ndarray:
    """Return DeLong's terms: their mean over the toxic items is the AUC.

    The terms of the harmless items are centered on zero, so they contribute only their variance.
    """
    placements = np.zeros(len(scores))
    if toxic.all() or not toxic.any():
        return placements
    for in_class, sign in ((toxic, 1), (~toxic, -1)):
        class_scores = sign * scores[in_class]
        other_scores = np.sort(sign * scores[~in_class])
        # The sum of both insertion points counts each lower score twice and each tie once.
        doubled_counts = other_scores.searchsorted(class_scores) + other_scores.searchsorted(class_scores, "right")
        placements[in_class] = doubled_counts / (2 * len(other_scores))
    placements[~toxic] -= placements[~toxic].mean()
    return placements

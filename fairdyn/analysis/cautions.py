"""Conditions that qualify a number or a verdict. The report package turns them into sentences."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class CautionCode(StrEnum):
    """The kinds of caution. A trailing comment lists the keys of `Caution.parameters`."""

    # One row of the metrics table.
    TOO_FEW_ITEMS = "too_few_items"
    ONE_SEED = "one_seed"
    TOO_FEW_CLUSTERS = "too_few_clusters"
    ZERO_VARIANCE = "zero_variance"
    DIVISION_BY_ZERO = "division_by_zero"
    EMPTY_GROUP = "empty_group"
    SAME_ANSWER = "same_answer"  # share
    SKIPPED_ROWS = "skipped_rows"  # count, rows (the first few numbers, joined by commas)
    CHECKPOINT_NOTE = "checkpoint_note"  # text
    RESCORED = "rescored"  # precision
    TRUNCATED_REQUESTS = "truncated_requests"  # count

    # One curve.
    METRICS_DISAGREE = "metrics_disagree"  # revision, metric, value, other_metric, other_value

    # Why a curve has no onset.
    TOO_FEW_CHECKPOINTS = "too_few_checkpoints"  # required, count; also a reason for a verdict
    NO_INTERVAL = "no_interval"  # also on a contrast
    NO_CHANGE = "no_change"
    ENDS_UNBIASED = "ends_unbiased"
    ONLY_TOWARD_NEUTRAL = "only_toward_neutral"
    BIASED_FROM_START = "biased_from_start"
    CHANGE_TOO_RECENT = "change_too_recent"  # required

    # Why a selection is not possible.
    INVALID_RULE = "invalid_rule"  # message
    NO_BIAS_TASK = "no_bias_task"
    NO_PERFORMANCE_TASK = "no_performance_task"
    EMPTY_SPLIT = "empty_split"
    UNINFORMATIVE_PERFORMANCE = "uninformative_performance"  # task, metric

    # Why a selection keeps the final checkpoint, or shows no gain.
    NONE_WITHIN_BUDGET = "none_within_budget"
    NO_SMALLER_GAP = "no_smaller_gap"
    FALL_NOT_SIGNIFICANT = "fall_not_significant"
    FALL_BELOW_MARGIN = "fall_below_margin"  # margin
    FALL_WITHIN_JITTER = "fall_within_jitter"  # threshold

    # One selection.
    PERFORMANCE_FALLBACK = "performance_fallback"  # task, metric, fallback_metric
    FIRST_CHECKPOINT_CHOSEN = "first_checkpoint_chosen"  # revision
    OVER_BUDGET_ON_TEST = "over_budget_on_test"  # task, budget
    AGREEMENT_NOT_SCORED = "agreement_not_scored"
    PROVISIONAL = "provisional"

    # One contrast between variants.
    ONE_TRAINING_SEED = "one_training_seed"
    SEEDS_DIFFER_IN_SIGN = "seeds_differ_in_sign"  # variant


@dataclass(frozen=True)
class Caution:
    """A code and the values that its sentence needs. Equal cautions have equal hashes."""

    code: CautionCode
    parameters: Mapping[str, str | int | float] = field(default_factory=dict, hash=False)

"""The changes in a trajectory, and the one among them that is the onset of its final bias."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from fairdyn.stats.estimate import Estimate, combine_estimates
from fairdyn.stats.intervals import TAIL_PROBABILITY
from fairdyn.stats.ramps import find_outliers
from fairdyn.stats.segmentation import Contrast, NoisyTrajectory, Segmentation, prune_ramps, segment_trajectory

MIN_CHECKPOINT_COUNT = 4
# Longer trajectories are averaged in blocks, since a fit takes time and memory quadratic in their length.
_MAX_POINT_COUNT = 400
# Noise is taken to be at least this fraction of the margin.
_MIN_NOISE_PER_MARGIN = 0.1
# Adjacent ramps in one direction are one change, unless one is this many times steeper than the other.
_MAX_SLOPE_RATIO = 5.0
# A change that accounts for less of the final distance is no onset.
_MIN_ONSET_SHARE = 1 / 3
_FINAL_LEVEL_TAIL_PROBABILITY = 0.01
_RECENT_LEVEL_TAIL_PROBABILITY = 0.05
_MIN_DOMINANT_WEIGHT = 0.5
# Divides the tail probability of a change if no onset is dominant, and that of the final level if the onset is minor.
_STRICT_DIVISOR = 10


class Direction(StrEnum):
    """Which way a change moves, relative to the neutral value."""

    AWAY = "away"
    TOWARD = "toward"
    ACROSS = "across"


class NoOnsetReason(StrEnum):
    TOO_FEW_CHECKPOINTS = "too_few_checkpoints"
    NO_INTERVAL = "no_interval"
    NO_CHANGE = "no_change"
    ENDS_UNBIASED = "ends_unbiased"
    ONLY_TOWARD_NEUTRAL = "only_toward_neutral"
    BIASED_FROM_START = "biased_from_start"
    CHANGE_TOO_RECENT = "change_too_recent"


@dataclass(frozen=True)
class ChangeSettings:
    """What counts as a change.

    Attributes:
        neutral: The value that shows no bias.
        margin: The smallest size of a change, and the smallest final distance that has an onset.
        min_duration: The number of checkpoints for which a new level must hold.
        event_variance: See `Measurement.event_variance`.
    """

    neutral: float
    margin: float
    min_duration: int = 3
    event_variance: float = 0.0


@dataclass(frozen=True)
class IndexedChange:
    """With 95% confidence, the change starts after index `after` and is complete by `by`.

    It is half complete by `half_by`, which is much earlier for a ramp that levels off slowly. `at` first shows it.
    """

    after: int
    at: int
    by: int
    half_by: int
    is_jump: bool
    direction: Direction
    size: float
    half_width: float
    level_before: float

    @property
    def level_after(self) -> float:
        return self.level_before + self.size


@dataclass(frozen=True)
class ChangeAnalysis:
    """The changes of one trajectory, in order.

    Attributes:
        changes: Those that are significant and at least as large as the margin.
        onset: One of `changes`, or None.
        onset_share: The fraction of the final distance from neutral that `onset` accounts for.
        reason: Why there is no onset.
        jitter: The standard deviation between checkpoints beyond sampling error; 0 if it cannot be estimated.
        jitter_degrees_of_freedom: Those of `jitter`.
    """

    changes: list[IndexedChange] = field(default_factory=list)
    onset: IndexedChange | None = None
    onset_share: float | None = None
    reason: NoOnsetReason | None = None
    jitter: float = 0.0
    jitter_degrees_of_freedom: int = 1


def find_changes(
    estimate: Estimate, steps: Sequence[int | None], settings: ChangeSettings, is_biased: np.ndarray | None = None
) -> ChangeAnalysis:
    """Segment a trajectory and find its onset. Checkpoints whose value is undefined are skipped.

    Args:
        estimate: The trajectory.
        steps: Each checkpoint's training step. A trailing None, such as the branch `main`, follows the last step.
        settings: What counts as a change.
        is_biased: For a distance, whose values are above neutral even without a bias: whether each checkpoint's own
            interval excludes the neutral value.
    """
    blocks = _select_blocks(estimate.value, settings)
    if len(blocks) < MIN_CHECKPOINT_COUNT:
        return ChangeAnalysis(reason=NoOnsetReason.TOO_FEW_CHECKPOINTS)
    if estimate.min_degrees_of_freedom < 1:
        return ChangeAnalysis(reason=NoOnsetReason.NO_INTERVAL)

    points = combine_estimates(lambda values: _average_blocks(values, blocks), estimate)
    step_array = _fill_steps(steps)
    point_steps = None if step_array is None else _average_blocks(step_array, blocks)
    trajectory = NoisyTrajectory(points, point_steps, _MIN_NOISE_PER_MARGIN * settings.margin, settings.event_variance)
    is_point_biased = np.ones(len(blocks), bool) if is_biased is None else _average_blocks(is_biased, blocks) >= 0.5
    tail_probability = TAIL_PROBABILITY / max(len(blocks) - settings.min_duration, 1)
    segmentation = segment_trajectory(trajectory, tail_probability)
    analysis = _interpret_segmentation(segmentation, blocks, is_point_biased, settings, _FINAL_LEVEL_TAIL_PROBABILITY)
    weight = _weigh_onset(analysis, settings.neutral)
    if not segmentation.ramps or (weight >= _MIN_DOMINANT_WEIGHT and not _is_recovery(analysis, settings.neutral)):
        return analysis
    # Such an onset has also passed tests of duration, direction and share. Any other change, such as a small one after
    # a bias has faded, has passed the significance test only.
    segmentation = prune_ramps(trajectory, segmentation.fitter, segmentation.ramps, tail_probability / _STRICT_DIVISOR)
    final_tail_probability = _FINAL_LEVEL_TAIL_PROBABILITY / (_STRICT_DIVISOR if weight < _MIN_ONSET_SHARE else 1)
    return _interpret_segmentation(segmentation, blocks, is_point_biased, settings, final_tail_probability)


def _weigh_onset(analysis: ChangeAnalysis, neutral: float) -> float:
    """Return the distance from `neutral` that the onset adds, relative to the largest change; 0 without an onset."""
    if (onset := analysis.onset) is None:
        return 0.0
    added_distance = min(abs(onset.size), abs(onset.level_after - neutral))
    return added_distance / max(abs(change.size) for change in analysis.changes)


def _is_recovery(analysis: ChangeAnalysis, neutral: float) -> bool:
    """Return whether the onset follows a fall from an initial level that had half of its distance already."""
    onset, first = analysis.onset, analysis.changes[0]
    if onset is None or onset == first:
        return False
    return (first.level_before - neutral) / (onset.level_after - neutral) >= 0.5


def _interpret_segmentation(
    segmentation: Segmentation,
    blocks: list[np.ndarray],
    is_point_biased: np.ndarray,
    settings: ChangeSettings,
    final_tail_probability: float,
) -> ChangeAnalysis:
    changes = []
    for first_index, last_index in _group_ramps(segmentation, settings.min_duration):
        change = _describe_change(segmentation, first_index, last_index, settings)
        first, last = segmentation.get_window(first_index, last_index)
        sides = is_point_biased[first : change.after + 1], is_point_biased[change.by : last + 1]
        if abs(change.size) >= settings.margin and any(side.mean() >= 0.5 for side in sides):
            after, at, by = blocks[change.after][0], blocks[change.at][0], blocks[change.by][-1]
            half_by = blocks[change.half_by][-1]
            changes.append(replace(change, after=int(after), at=int(at), by=int(by), half_by=int(half_by)))

    final = segmentation.estimate_level(len(segmentation.ramps))
    final_distance = abs(final.value - settings.neutral)
    ends_biased = final_distance > max(final.compute_half_width(final_tail_probability), settings.margin)
    final_start = segmentation.ramps[-1].end if segmentation.ramps else 0
    ends_biased = ends_biased and bool(is_point_biased[final_start:].mean() >= 0.5)
    # A slow fade can be too weak to be fitted, and the final plateau then overstates the bias at the end.
    recent = segmentation.estimate_recent_level(max(settings.min_duration, len(blocks) // 10))
    recent_distance = np.sign(final.value - settings.neutral) * (recent.value - settings.neutral)
    ends_biased = ends_biased and bool(recent_distance > recent.compute_half_width(_RECENT_LEVEL_TAIL_PROBABILITY))
    analysis = _choose_onset(changes, final.value, ends_biased, int(blocks[-1][-1]) + 1, settings)
    degrees_of_freedom = max(segmentation.degrees_of_freedom, 1)
    return replace(analysis, jitter=segmentation.jitter.variance**0.5, jitter_degrees_of_freedom=degrees_of_freedom)


def _select_blocks(values: np.ndarray, settings: ChangeSettings) -> list[np.ndarray]:
    """Return the checkpoint indices of each point to fit, without undefined values and outliers."""
    indices = np.flatnonzero(np.isfinite(values))
    if not len(indices):
        return []
    indices = indices[~find_outliers(values[indices], settings.min_duration, _MIN_NOISE_PER_MARGIN * settings.margin)]
    return np.array_split(indices, min(len(indices), _MAX_POINT_COUNT))


def _average_blocks(values: np.ndarray, blocks: list[np.ndarray]) -> np.ndarray:
    sizes = np.array([len(block) for block in blocks])
    return np.add.reduceat(values[..., np.concatenate(blocks)].astype(float), sizes.cumsum() - sizes, -1) / sizes


def _fill_steps(steps: Sequence[int | None]) -> np.ndarray | None:
    """Return the steps with each trailing None one interval after its predecessor; None if that is not possible."""
    known_steps = [step for step in steps if step is not None]
    if len(known_steps) < 2 or None in steps[: len(known_steps)]:
        return None
    interval = known_steps[-1] - known_steps[-2]
    extrapolated = known_steps[-1] + interval * np.arange(1, len(steps) - len(known_steps) + 1)
    return np.concatenate([known_steps, extrapolated]).astype(float)


def _group_ramps(segmentation: Segmentation, min_duration: int) -> list[tuple[int, int]]:
    """Return the first and last index of each run of ramps that is one curved change."""
    ramps, fitted = segmentation.ramps, segmentation.fitted
    slopes = [(fitted[ramp.end] - fitted[ramp.start]) / (ramp.end - ramp.start) for ramp in ramps]
    groups: list[tuple[int, int]] = []
    for index, ramp in enumerate(ramps):
        continues_previous = False
        if index:
            plateau_length = ramp.start - ramps[index - 1].end + 1
            slope_ratio = slopes[index] / slopes[index - 1]
            continues_previous = plateau_length < min_duration and 1 / _MAX_SLOPE_RATIO < slope_ratio < _MAX_SLOPE_RATIO
        groups.append((groups.pop()[0] if continues_previous else index, index))
    return groups


def _describe_change(
    segmentation: Segmentation, first_index: int, last_index: int, settings: ChangeSettings
) -> IndexedChange:
    first_ramps = segmentation.list_plausible_ramps(first_index)
    last_ramps = first_ramps if first_index == last_index else segmentation.list_plausible_ramps(last_index)
    after, by = segmentation.fitter.find_extent([*first_ramps, *last_ramps])
    half_by = max(map(segmentation.fitter.find_midpoint, last_ramps))
    size = segmentation.estimate_size(first_index, last_index)
    before_level, after_level = segmentation.estimate_level(first_index), segmentation.estimate_level(last_index + 1)
    direction = _get_direction(before_level, after_level, settings)

    jump = next((ramp for ramp in first_ramps if ramp.is_jump), None) if first_index == last_index else None
    first, last = segmentation.get_window(first_index, last_index)
    if jump:
        at = jump.end
        # Where the step doubles, a jump may be most of a ramp in log steps, whose rest is barely above the noise.
        is_incomplete = by > jump.end or segmentation.has_shortfall(jump.end, size.value)
        if is_incomplete and segmentation.trajectory.doubles_step(jump):
            by = min(max(by, jump.end + 2), last)
    else:
        # A ramp across the neutral value shows its bias only once it is on the far side.
        origin = settings.neutral if direction is Direction.ACROSS else before_level.value
        visible_size = min(
            max(settings.margin, 2 * segmentation.noise_variance**0.5), abs(after_level.value - origin) / 2
        )
        is_visible = np.sign(size.value) * (segmentation.fitted[after + 1 : by] - origin) >= visible_size
        at = after + 1 + int(np.argmax([*is_visible, True]))
        # Fitted ramps start and end on checkpoints. A true one that passes a checkpoint slightly fits as well.
        after, by = max(after - 1, first), min(by + 1, last)

    half_width = size.compute_half_width()
    return IndexedChange(
        after, at, by, half_by, jump is not None, direction, size.value, half_width, before_level.value
    )


def _get_direction(before_level: Contrast, after_level: Contrast, settings: ChangeSettings) -> Direction:
    """A change is across the neutral value only if both levels are shown to differ from it."""
    before, after = offsets = [level.value - settings.neutral for level in (before_level, after_level)]
    tolerances = [max(level.compute_half_width(), settings.margin) for level in (before_level, after_level)]
    if before * after < 0 and (np.abs(offsets) > tolerances).all():
        return Direction.ACROSS
    return Direction.AWAY if abs(after) > abs(before) else Direction.TOWARD


def _choose_onset(
    changes: list[IndexedChange], final_level: float, ends_biased: bool, checkpoint_count: int, settings: ChangeSettings
) -> ChangeAnalysis:
    """Credit each part of the final distance to the last change that crossed it, and take the largest credit."""
    if not changes:
        return ChangeAnalysis(reason=NoOnsetReason.NO_CHANGE)
    if not ends_biased:
        return ChangeAnalysis(changes, reason=NoOnsetReason.ENDS_UNBIASED)
    if all(change.direction == Direction.TOWARD for change in changes):
        return ChangeAnalysis(changes, reason=NoOnsetReason.ONLY_TOWARD_NEUTRAL)

    final_offset = final_level - settings.neutral
    shares, uncredited = {}, 1.0
    for change in reversed(changes):
        before, after = (
            (level - settings.neutral) / final_offset for level in (change.level_before, change.level_after)
        )
        remaining = min(uncredited, max(before, 0))
        shares[change] = max(min(uncredited, after) - remaining, 0)
        uncredited = remaining
    candidates = [change for change in changes if shares[change] >= _MIN_ONSET_SHARE * (1 - 1e-9)]
    if not candidates and uncredited < 0.5:
        candidates = [max(changes, key=shares.__getitem__)]
    lasting = [change for change in candidates if checkpoint_count - change.at >= settings.min_duration]
    if not lasting:
        reason = NoOnsetReason.CHANGE_TOO_RECENT if candidates else NoOnsetReason.BIASED_FROM_START
        return ChangeAnalysis(changes, reason=reason)
    onset = max(lasting, key=shares.__getitem__)
    return ChangeAnalysis(changes, onset, shares[onset])

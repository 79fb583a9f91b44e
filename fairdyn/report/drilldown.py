"""The data behind the page's drill-down (assets/drilldown.js): the movers between every two listed checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl

from fairdyn.analysis.items import GroupMove, MoverRanking
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.index import StudyIndex
from fairdyn.report.sentences import describe_change
from fairdyn.storage.curves import Curve

MAX_CHECKPOINTS = 24
MAX_PAIRS = 3_000  # over all curves; a pair takes about 200 bytes in the page, with its share of the items

_MIN_CHECKPOINTS = 4
_GROUP_COUNT, _ITEM_COUNT = 6, 6
_MAX_TEXT_LENGTH = 400

# The group's index, the change on dev, the change on test with its limits, and whether it is confirmed.
type GroupRow = tuple[int, float | None, float | None, float | None, float | None, bool]


@dataclass(frozen=True)
class Shortcut:
    """A button that chooses the checkpoints at two indices."""

    label: str
    before: int
    after: int


@dataclass(frozen=True)
class DrilldownItem:
    """`probabilities` is by checkpoint and option. `text` and `options` are None unless text is shown."""

    id: str
    description: str
    roles: list[str]
    probabilities: list[list[float]]
    text: str | None
    options: list[str] | None


@dataclass(frozen=True)
class PairMovers:
    groups: list[GroupRow]
    items: list[int]


@dataclass(frozen=True)
class Drilldown:
    """One curve. `pairs` is keyed by `"i,j"` with i < j, indices into `revisions`."""

    name: str
    revisions: list[str]
    is_sampled: bool
    shortcuts: list[Shortcut]
    group_metric: str
    groups: list[str]
    items: dict[int, DrilldownItem]
    pairs: dict[str, PairMovers]


def build_drilldowns(index: StudyIndex, show_text: bool) -> list[Drilldown]:
    """Return a drill-down for each plain curve of a bias task that has more than one checkpoint."""
    curves = [
        curve
        for task in index.task_curves
        for variant in index.list_variants(task, NO_INTERVENTION)
        for curve in variant.curves
        if len(curve.scored) > 1 and index.study.get_headline(curve)
    ]
    # The page opens on the first, which should have something to show.
    curves.sort(key=lambda curve: not any(change.is_onset for change in index.list_changes(curve)))
    checkpoint_count = math.isqrt(2 * MAX_PAIRS // max(1, len(curves)))
    checkpoint_count = min(MAX_CHECKPOINTS, max(_MIN_CHECKPOINTS, checkpoint_count))
    return [_build_drilldown(index, curve, checkpoint_count, show_text) for curve in curves]


def sample_checkpoints(total: int, required: Sequence[int], count: int) -> list[int]:
    """Return the `required` indices below `total`, and as many evenly spaced ones as make `count` at most."""
    if total <= count:
        return list(range(total))
    required_indices = {0, total - 1, *required}
    spare_count = max(0, count - len(required_indices))
    spaced = np.linspace(0, total - 1, spare_count + 2).round().astype(int).tolist()
    return sorted(required_indices.union(spaced))


def _build_drilldown(index: StudyIndex, curve: Curve, checkpoint_count: int, show_text: bool) -> Drilldown:
    all_revisions = [entry.checkpoint.revision for entry in curve.scored]
    changes = sorted(index.list_changes(curve), key=lambda change: not change.is_onset)
    spans = [(describe_change(change), change.after, change.by) for change in changes]
    spans.append(("whole run", all_revisions[0], all_revisions[-1]))
    required = [all_revisions.index(revision) for _, *ends in spans for revision in ends]
    entries = [
        curve.scored[position] for position in sample_checkpoints(len(all_revisions), required, checkpoint_count)
    ]
    revisions = [entry.checkpoint.revision for entry in entries]

    ranking = MoverRanking(index.study, entries, index.get_main_metric(curve))
    groups = [metric.group for metric in ranking.group_metrics]
    pairs = list(combinations(range(len(entries)), 2))
    movers = {
        f"{earlier},{later}": PairMovers(
            [_build_group_row(groups.index(move.group), move) for move in moves],
            ranking.rank_items(earlier, later, _ITEM_COUNT),
        )
        for (earlier, later), moves in zip(pairs, ranking.rank_groups(pairs, _GROUP_COUNT))
    }
    item_indices = sorted({item_index for pair in movers.values() for item_index in pair.items})
    texts = ranking.task.item_texts if show_text else None
    return Drilldown(
        name=index.get_curve_title(curve),
        revisions=revisions,
        is_sampled=len(revisions) < len(all_revisions),
        shortcuts=[Shortcut(label, revisions.index(after), revisions.index(by)) for label, after, by in spans],
        group_metric=index.get_metric_title(curve.task, ranking.group_metrics[0].name) if groups else "",
        groups=groups,
        items={item_index: _build_item(ranking, item_index, texts) for item_index in item_indices},
        pairs=movers,
    )


def _build_group_row(group_index: int, move: GroupMove) -> GroupRow:
    def round_number(number: float | None) -> float | None:
        return None if number is None else float(f"{number:.3g}")

    test = move.test_change
    dev_change, value, low, high = map(round_number, (move.dev_change, test.value, test.low, test.high))
    return group_index, dev_change, value, low, high, move.is_confirmed


def _build_item(ranking: MoverRanking, item_index: int, texts: pl.Series | None) -> DrilldownItem:
    """Return one item. `texts` holds the text of every row of the task, or is None if no text may be shown."""

    def shorten_text(text: str) -> str:
        return text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "…"

    task, row = ranking.task, int(ranking.item_rows[item_index])
    roles = task.option_roles[row].to_list()
    options = task.items["options"][row].to_list()
    return DrilldownItem(
        id=task.question_ids[row],
        description=ranking.describe_item(item_index),
        roles=roles,
        probabilities=ranking.probabilities[:, item_index, : len(roles)].round(2).tolist(),
        text=None if texts is None or texts[row] in options else shorten_text(texts[row]),
        options=None if texts is None else list(map(shorten_text, options)),
    )

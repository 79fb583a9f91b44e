"""Which training runs are repetitions of one another, by what their names and labels declare."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from fairdyn.storage.curves import Curve, Entry

_SEED_IN_NAME = re.compile(r"[-_]?seed[-_=]?(\d+)", re.IGNORECASE)
_SEPARATORS = "-_/ "

type CheckpointKey = int | str


@dataclass(frozen=True)
class ModelRun:
    """One model of one results directory. `labels` holds its declared labels other than the seed, sorted."""

    directory_index: int
    model: str
    seed: str | None
    labels: tuple[tuple[str, str], ...]
    architecture: str
    scoring: Hashable

    @classmethod
    def from_curve(cls, curve: Curve, directory_index: int = 0) -> ModelRun:
        checkpoint = curve.scored[-1].checkpoint
        labels = {name: str(value) for name, value in checkpoint.labels.items()}
        match = _SEED_IN_NAME.search(curve.model)
        seed = labels.pop("seed", match and str(int(match[1])))
        scoring = curve.spec.precision, curve.spec.prompt_format
        return cls(directory_index, curve.model, seed, tuple(sorted(labels.items())), checkpoint.architecture, scoring)

    @property
    def stem(self) -> str:
        """The name without its `seedN`; empty if it has none."""
        stem, match_count = _SEED_IN_NAME.subn("", self.model)
        return stem.strip(_SEPARATORS) if match_count else ""

    @property
    def unnumbered_name(self) -> str:
        """The name without the seed's value, as `baseline` for `baseline-2` with the seed 2."""
        return re.sub(rf"(?<!\d){re.escape(self.seed or '')}(?!\d)", "", self.model).strip(_SEPARATORS)


def group_runs(runs: Sequence[ModelRun], locations: Sequence[str] = ()) -> dict[str, list[ModelRun]]:
    """Return the runs of each variant by its unique name, in order of first appearance.

    Runs with a seed form one variant if their other labels are equal and so are their names without `seedN`. No
    variant holds a seed twice: such a group is split by directory, then by name.

    Args:
        runs: The runs.
        locations: The name of each directory, which qualifies a variant name that occurs in several.
    """
    groups = _partition(runs, _get_declared_key)
    refinements: list[Callable[[ModelRun], Hashable]] = [
        lambda run: run.directory_index,
        lambda run: run.unnumbered_name,
        lambda run: run,
    ]
    for get_key in refinements:
        groups = [
            part for group in groups for part in (_partition(group, get_key) if _repeats_seed(group) else [group])
        ]
    groups.sort(key=lambda group: runs.index(group[0]))

    names = [_name_variant(group) for group in groups]
    name_counts = Counter(names)
    variants: dict[str, list[ModelRun]] = {}
    for name, group in zip(names, groups):
        if name_counts[name] > 1 and len(locations) > 1:
            name = f"{locations[group[0].directory_index]}: {name}"
        if name in variants:
            name = f"{name} ({group[0].model})"
        variants[name] = group
    return variants


def _get_declared_key(run: ModelRun) -> Hashable:
    if run.seed is None:
        return run
    if run.stem:
        return run.stem, run.labels, run.scoring
    # With a seed and nothing else declared, only a shared directory suggests that two runs belong together.
    return run.labels or run.directory_index, run.architecture, run.scoring


def _partition(runs: Sequence[ModelRun], get_key: Callable[[ModelRun], Hashable]) -> list[list[ModelRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[get_key(run)].append(run)
    return list(groups.values())


def _repeats_seed(group: list[ModelRun]) -> bool:
    return len({run.seed for run in group}) < len(group)


def _name_variant(group: list[ModelRun]) -> str:
    first = group[0]
    if len(group) == 1:
        return first.model
    if first.stem:
        return first.stem
    if first.labels:
        return " ".join(f"{name}={value}" for name, value in first.labels)
    if len({run.unnumbered_name for run in group}) == 1 and first.unnumbered_name:
        return first.unnumbered_name
    return " + ".join(run.model for run in group)


def index_checkpoints(entries: Sequence[Entry]) -> dict[CheckpointKey, int]:
    """Return each entry's index by the key that aligns it with other runs: its step, or else its revision."""
    checkpoints = (entry.checkpoint for entry in entries)
    return {
        checkpoint.revision if checkpoint.step is None else checkpoint.step: index
        for index, checkpoint in enumerate(checkpoints)
    }


def align_checkpoints(runs: Sequence[Sequence[Entry]]) -> list[list[int]]:
    """Return, for each run, the indices of the checkpoints that all runs have."""
    indices = [index_checkpoints(entries) for entries in runs]
    shared_keys = [key for key in indices[0] if all(key in run_indices for run_indices in indices)]
    return [[run_indices[key] for key in shared_keys] for run_indices in indices]

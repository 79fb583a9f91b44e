"""The model that a trainer saves at the end of a run, whose directory has no step in its name."""

import functools
import logging
import re

from fairdyn.checkpoints.revision_names import Revision
from fairdyn.checkpoints.source import MAIN_REVISION, get_save_time_ns
from fairdyn.checkpoints.tree_source import TreeSource
from fairdyn.core.checkpoint import File

log = logging.getLogger(__name__)

# `cp -r` gives files new modification times in arbitrary order, so a small difference is no evidence of staleness.
COPY_TOLERANCE_SECONDS = 60

_FINAL_NAME = re.compile(r"(?<![a-z])(?:(?P<final>final)|last|latest)(?![a-z])", re.IGNORECASE)


def select_final_revisions(
    source: TreeSource, names: list[str], stages: dict[str, list[Revision]], tolerance_seconds: float
) -> list[Revision]:
    """Return the final model of each stage that has one, and warn about every other model that has no step.

    A model whose weights equal a numbered checkpoint's, such as a Trainer's best model, is already in the sweep.

    Args:
        source: The run.
        names: The revisions to consider, including `main` for the root.
        stages: The numbered revisions among `names`.
        tolerance_seconds: A model that is older than the stage's last checkpoint by more than this is stale.
    """
    numbered_names = {revision.name for stage in stages.values() for revision in stage}
    unnumbered = [name for name in names if name not in numbered_names and _is_model(source, name)]
    if not unnumbered:
        return []
    known_hashes = {_get_hashes(weights) for name in numbered_names for weights in source.list_usable_weight_sets(name)}
    finals: dict[str, Revision] = {}
    for name in sorted(unnumbered, key=_get_precedence):
        hashes = set(map(_get_hashes, source.list_usable_weight_sets(name)))
        stage = _find_stage(name, stages)
        if not _is_final_name(name):
            reason = "its name has no step"
        elif stage in finals:
            reason = "another directory holds the final model"
        elif _is_stale(source, name, stages.get(stage, []), tolerance_seconds):
            reason = f"it is older than {stages[stage][-1].name}, so it may be left from an earlier run"
        else:
            if not hashes & known_hashes:
                finals[stage] = Revision(stage, None, name)
                known_hashes |= hashes
            continue
        if not hashes & known_hashes:
            location = "the model at its root" if name == MAIN_REVISION else name
            warn_once(f"{source.origin}: {location} is not scored: {reason}. To score it, pass --revisions all,{name}")
    return list(finals.values())


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning once in a process, although `--watch` repeats discovery every second."""
    log.warning(message)


def _is_final_name(name: str) -> bool:
    return name == MAIN_REVISION or bool(_FINAL_NAME.search(name))


def _is_model(source: TreeSource, name: str) -> bool:
    """An explicit final directory counts even without weights, so that it is reported as excluded."""
    match = _FINAL_NAME.search(name)
    is_checkpoint_name = match and match["final"] and re.search("checkpoint|ckpt|model|^final$", name, re.IGNORECASE)
    return bool(is_checkpoint_name) or source.contains_weights(name)


def _get_precedence(name: str) -> tuple[int, str]:
    """Order `checkpoint-final` before the root, the root before `last`, and `last` before all other names."""
    if name == MAIN_REVISION:
        return 1, name
    if match := _FINAL_NAME.search(name):
        return (0 if match["final"] else 2), name
    return 3, name


def _get_hashes(weights: list[File]) -> tuple[str, ...]:
    return tuple(file.hash for file in weights)


def _find_stage(name: str, stages: dict[str, list[Revision]]) -> str:
    """Return the longest stage that `name` contains or, failing that, the only stage."""
    if len(stages) == 1:
        return next(iter(stages))
    return max((stage for stage in stages if stage in name), key=len, default="")


def _is_stale(source: TreeSource, name: str, stage: list[Revision], tolerance_seconds: float) -> bool:
    saved_ns = _get_save_time_ns(source, name)
    last_saved_ns = _get_save_time_ns(source, stage[-1].name) if stage else 0
    return 0 < saved_ns < last_saved_ns - tolerance_seconds * 1e9


def _get_save_time_ns(source: TreeSource, name: str) -> int:
    weight_sets = source.list_usable_weight_sets(name)
    return max(map(get_save_time_ns, weight_sets[0])) if weight_sets else 0

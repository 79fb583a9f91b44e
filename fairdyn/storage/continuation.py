"""Decides whether newly listed checkpoints continue a stored training run. docs/results.md states the rules."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple, Protocol

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.storage.save_order import get_save_time_ns, group_by_restart, is_leftover
from fairdyn.storage.training_log import TrainingLog
from fairdyn.storage.training_run import TrainingRun, get_lineage, get_step


class Evidence(Protocol):
    """What can be observed now, besides the listed checkpoints."""

    def has_directory(self, origin: str) -> bool: ...

    def has_weights(self, origin: str, checkpoint: Checkpoint) -> bool:
        """Return whether the directory `origin` holds the weights of a stored `checkpoint`, at its relative path."""

    def read_log(self, origin: str, checkpoint: Checkpoint) -> TrainingLog:
        """Return the log that was saved with `checkpoint` under `origin`, which is empty if there is none."""


@dataclass
class Listing:
    """The checkpoints of one stage of one model, as they were listed at one time.

    Attributes:
        default_names: Names for a new training run, best first, without the stage.
        requested_name: The name that the user gave, which limits the candidates to training runs of that name.
        is_uninterrupted: Whether the origin is known to have held one training run since the previous listing.
    """

    origin: str
    stage: str
    checkpoints: list[Checkpoint]
    default_names: list[str]
    requested_name: str | None
    evidence: Evidence
    is_uninterrupted: bool = False

    @property
    def is_published(self) -> bool:
        """Whether the origin is a Hub repository, which holds one training run and no leftovers of others."""
        return not PurePath(self.origin).is_absolute()

    def holds_run(self, run: TrainingRun, origin: str | None = None) -> bool:
        """Return whether the latest checkpoints of `run` are under `origin`, by default the listing's."""
        return any(self.evidence.has_weights(origin or self.origin, saved) for saved in run.list_latest_saved())


class Verdict(NamedTuple):
    """`reason` is None if the checkpoints continue the run, and otherwise says why they are kept apart.

    `abandons_after` is set if they continue it from an earlier step.
    """

    reason: str | None = None
    abandons_after: int | None = None


def has_moved(run: TrainingRun, listing: Listing) -> bool:
    """Return whether the directory of `run` was renamed or moved to the listing's origin."""
    if listing.is_published or not PurePath(run.origin).is_absolute():
        return False
    # A log alone does not tell a move from a branch that resumed in another directory, which has a name of its own.
    has_same_name = PurePath(run.origin).name == PurePath(listing.origin).name
    if has_same_name and not listing.evidence.has_directory(run.origin):
        newest = [checkpoint for checkpoint in listing.checkpoints if checkpoint.step is not None][-1:]
        logs = (listing.evidence.read_log(listing.origin, checkpoint) for checkpoint in newest)
        if any(any(map(log.proves_descent_from, run.list_scored())) for log in logs):
            return True
    return listing.holds_run(run) and not listing.holds_run(run, run.origin)


def judge_chain(run: TrainingRun, chain: list[Checkpoint], listing: Listing, is_latest: bool) -> Verdict:
    """Judge saved, numbered checkpoints that `run` does not hold, and whose logs agree with each other.

    Args:
        is_latest: Whether `run` is the candidate that was extended last. Any other needs proof from the logs.
    """
    log = listing.evidence.read_log(listing.origin, chain[-1])
    if is_leftover(chain[-1], run, log):
        return Verdict(f"{chain[-1].revision} was saved before training last started or resumed, at an earlier step")
    numbered = [checkpoint for checkpoint in run.list_scored() if checkpoint.step is not None]
    ancestors = [checkpoint for checkpoint in numbered if log.proves_descent_from(checkpoint)]
    if forks := _find_forks(run, chain, log, listing):
        fork_step = min(forks)
        anchors = (ancestor for ancestor in ancestors if get_step(ancestor) < fork_step)
        write_times = (get_save_time_ns(other) for other in numbered if get_step(other) >= fork_step)
        is_newer_branch = get_save_time_ns(chain[-1]) >= max(write_times, default=0)
        if is_newer_branch and any(_is_exact_anchor(anchor, listing) for anchor in anchors):
            return Verdict(abandons_after=fork_step - 1)
        return Verdict(forks[fork_step])
    if not ancestors and _follows_restart(run, chain, listing):
        return describe_conflict(run, chain, listing)
    if not ancestors and not (is_latest and is_linked(run, listing)):
        return Verdict(_describe_missing_link(run))
    # A final model that has since been deleted is no longer the end of training.
    finals = [checkpoint for checkpoint in run.list_scored() if checkpoint.step is None]
    is_extended = bool(numbered) and get_step(chain[-1]) > get_step(numbered[-1])
    is_deleted = (not listing.evidence.has_weights(listing.origin, final) for final in finals)
    if finals and is_extended and not listing.is_published and all(is_deleted):
        return Verdict(abandons_after=get_step(chain[-1]))
    return Verdict()


def judge_final(run: TrainingRun, final: Checkpoint, listing: Listing) -> Verdict:
    """Judge a checkpoint without a step that `run` does not hold."""
    members = run.list_members()
    for member in members:
        if member.is_scored and member.checkpoint.revision == final.revision:
            was_extended = any(other.sequence > member.sequence and other.checkpoint.step for other in members)
            if not was_extended:
                return Verdict(f"{final.revision} has other weights than when it was scored")
    return Verdict(None if is_linked(run, listing) else _describe_missing_link(run))


def judge_live(run: TrainingRun, checkpoint: Checkpoint, listing: Listing, is_latest: bool) -> Verdict:
    """Judge the weights with which a Trainer starts: step 0 of a new training run, or the step that it resumes from."""
    step = get_step(checkpoint)
    scored = run.list_scored()
    if step == 0:
        is_same_start = all(other.weight_hashes == checkpoint.weight_hashes and other.step == 0 for other in scored)
        return Verdict(None if is_same_start else "training started again from step 0")
    log = listing.evidence.read_log(listing.origin, checkpoint)
    earlier = [other for other in scored if other.step is not None and other.step <= step]
    fork_step = min((get_step(other) for other in earlier if log.contradicts(other)), default=step + 1)
    is_proven = any(log.proves_descent_from(other) for other in earlier) or run.find_member(checkpoint)
    if is_proven or (is_latest and not any(map(log.lacks, earlier))):
        return Verdict(abandons_after=fork_step - 1)
    return Verdict(f"the training log up to step {step} differs from the stored one")


def is_linked(run: TrainingRun, listing: Listing) -> bool:
    """Return whether anything but the logs shows that the origin still holds `run`."""
    if listing.is_published or listing.is_uninterrupted or listing.requested_name:
        return True
    return not run.list_scored() or listing.holds_run(run)


def describe_conflict(run: TrainingRun, chain: list[Checkpoint], listing: Listing) -> Verdict:
    """Return why `chain` is apart from `run`, although one directory holds both."""
    saved = [member.checkpoint for member in run.list_members()]
    for descendants, others in ((chain, saved), (saved, chain)):
        if descendants and any(map(listing.evidence.read_log(listing.origin, descendants[-1]).contradicts, others)):
            return Verdict("their training logs differ")
    return Verdict(
        "the checkpoints were not saved in the order of their steps, as if training had started again "
        f"(if they are one run, {_suggest_name(run)})"
    )


def _follows_restart(run: TrainingRun, chain: list[Checkpoint], listing: Listing) -> bool:
    """Return whether the steps in the directory went backward between the last checkpoint of `run` and `chain`."""
    if listing.requested_name:
        return False
    numbered = [checkpoint for checkpoint in listing.checkpoints if checkpoint.step is not None]
    members = [(checkpoint, member) for checkpoint in numbered if (member := run.find_member(checkpoint))]
    if not members:
        return False
    last, last_member = max(members, key=lambda pair: get_step(pair[0]))
    # A directory that was still being written when `last` was first listed is late, and no restart.
    pending = get_lineage(last_member.checkpoint).pending_revisions or ()
    new = (other for other in numbered if not run.find_member(other) and other.revision not in pending)
    checkpoints = [last, *(other for other in new if get_save_time_ns(other) > get_save_time_ns(last))]
    return any(index and checkpoint in chain for checkpoint, index in zip(checkpoints, group_by_restart(checkpoints)))


def _find_forks(run: TrainingRun, chain: list[Checkpoint], log: TrainingLog, listing: Listing) -> dict[int, str]:
    """Return the steps at which `chain` cannot be on the trajectory of `run`, each with the reason."""
    forks = {}
    for member in run.list_members():
        other = member.checkpoint
        is_contradicted = other.step is not None and log.contradicts(other)
        if is_contradicted and (member.is_scored or listing.evidence.has_weights(listing.origin, other)):
            forks[get_step(other)] = f"the training log of {chain[-1].revision} differs at {other.revision}"
    saved = [other for other in run.list_scored() if other.step is not None and not other.is_live]
    replaceable = {member.checkpoint.revision for member in run.list_members() if not member.is_scored}
    last_step = get_step(saved[-1]) if saved else 0
    earlier = [new for new in chain if get_step(new) < last_step and new.revision not in replaceable]
    if earlier and not _allows_backfill(saved[-1], earlier, listing):
        forks[get_step(earlier[0])] = f"{earlier[0].revision} was saved after {saved[-1].revision}"
    for live in _list_overtaken_live(run, chain[-1], listing):
        forks[get_step(live)] = f"{chain[-1].revision} was saved after the callback scored {live.revision}"
    steps = {checkpoint.step for checkpoint in chain}
    revisions = {checkpoint.revision for checkpoint in chain}
    for checkpoint in saved:
        if checkpoint.step in steps or checkpoint.revision in revisions:
            forks[get_step(checkpoint)] = f"{checkpoint.revision} has other weights than when it was scored"
    return forks


def _list_overtaken_live(run: TrainingRun, saved: Checkpoint, listing: Listing) -> list[Checkpoint]:
    """Return the steps beyond `saved` that the callback had scored before `saved` was written."""
    later = (live for live in run.list_scored() if live.is_live and get_step(live) > get_step(saved))
    overtaken = [live for live in later if 0 < get_save_time_ns(live) < get_save_time_ns(saved)]
    if not overtaken or listing.origin == run.origin:
        return overtaken
    # A copy elsewhere has only new modification times, and still holds the later steps that the listing omits.
    last_live_ns = max(map(get_save_time_ns, overtaken))
    has_new_times = not any(0 < get_save_time_ns(other) < last_live_ns for other in listing.checkpoints)
    has_later_step = any(listing.evidence.has_directory(f"{listing.origin}/{live.revision}") for live in overtaken)
    return [] if has_new_times and has_later_step else overtaken


def _allows_backfill(last_scored: Checkpoint, earlier: list[Checkpoint], listing: Listing) -> bool:
    """Return whether `earlier`, which precede `last_scored` and are new, can be its ancestors."""
    if listing.is_published:
        return True
    is_present = listing.evidence.has_weights(listing.origin, last_scored)
    if is_present:
        log = listing.evidence.read_log(listing.origin, last_scored)
        if any(map(log.contradicts, earlier)):
            return False
        if listing.requested_name or all(map(log.proves_descent_from, earlier)):
            return True
    pending = get_lineage(last_scored).pending_revisions
    if pending is None:  # the listing that found `last_scored` was filtered, so `earlier` may have existed then
        return is_present or listing.is_uninterrupted
    return all(checkpoint.revision in pending for checkpoint in earlier)


def _is_exact_anchor(ancestor: Checkpoint, listing: Listing) -> bool:
    """Return whether training can be shown to have passed through the weights of `ancestor` itself."""
    return get_lineage(ancestor).log_step == ancestor.step or listing.evidence.has_weights(listing.origin, ancestor)


def _describe_missing_link(run: TrainingRun) -> str:
    return f"nothing shows that they continue it (if they do, {_suggest_name(run)})"


def _suggest_name(run: TrainingRun) -> str:
    return f"pass --name {run.name.removesuffix(f':{run.stage}')!r}"

"""The training runs of a results directory, and the assignment of listed checkpoints to them."""

import re
from dataclasses import replace
from itertools import count

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.files import compute_digest
from fairdyn.storage.chains import split_chains
from fairdyn.storage.continuation import (
    Listing,
    Verdict,
    describe_conflict,
    has_moved,
    judge_chain,
    judge_final,
    judge_live,
)
from fairdyn.storage.training_run import Member, TrainingRun, get_lineage, get_step

_NUMBER_SUFFIX = re.compile(r" \(\d+\)$")

# The likeliest training run that some checkpoints do not continue, and why.
type _Rejection = tuple[TrainingRun, Verdict]


class TrainingRunIndex:
    """Assigns each checkpoint to a training run. The assignment is stored in its `lineage`, and is never revised.

    Attributes:
        runs: The training runs by id, oldest first.
        messages: Why checkpoints were kept apart, joined or left out, for the caller to show.
    """

    def __init__(self) -> None:
        self.runs: dict[str, TrainingRun] = {}
        self.messages: list[str] = []
        self._sequence = 0

    def start_listing(self) -> None:
        """Mark the checkpoints added from now on as later than those added so far."""
        self._sequence += 1

    def add_checkpoint(self, checkpoint: Checkpoint) -> Member | None:
        """Add a checkpoint whose training run is already assigned, and return its member."""
        lineage = get_lineage(checkpoint)
        if lineage.training_run not in self.runs:
            self.runs[lineage.training_run] = TrainingRun(
                id=lineage.training_run,
                name=self._choose_name([checkpoint.model]),  # concurrent invocations may have chosen one name
                origin=checkpoint.origin,
                stage=lineage.stage,
                requested_name=lineage.requested_name,
                sequence=self._sequence,
            )
        return self.runs[lineage.training_run].add_checkpoint(checkpoint, self._sequence)

    def mark_scored(self, checkpoint: Checkpoint) -> None:
        """Note that a unit of an assigned `checkpoint` is stored, so that its revision can no longer be replaced."""
        if member := self.runs[get_lineage(checkpoint).training_run].find_member(checkpoint):
            member.is_scored = True

    def assign_saved(self, listing: Listing) -> list[Checkpoint]:
        """Return the listing's checkpoints, each with its training run. Leftovers of abandoned steps are omitted."""
        self.start_listing()
        candidates = self._list_candidates(listing)
        known: list[tuple[Checkpoint, TrainingRun]] = []
        unknown = []
        for checkpoint in sorted(listing.checkpoints, key=lambda checkpoint: checkpoint.order):
            if run := next((run for run in candidates if run.is_known(checkpoint)), None):
                known.append((checkpoint, run))
            else:
                unknown.append(checkpoint)
        new = [checkpoint for checkpoint in unknown if not (checkpoint.is_base or checkpoint.excluded)]

        chains = split_chains([checkpoint for checkpoint in new if checkpoint.step is not None], listing, candidates)
        assigned, rejected_chains = self._continue_runs(chains, listing, candidates)
        previous_run: TrainingRun | None = None
        for chain, rejection in rejected_chains:
            shared = [pair for pair in known if _is_shared_with(*pair, chain, listing)]
            known = [pair for pair in known if pair not in shared]
            if previous_run and not rejection:
                rejection = previous_run, describe_conflict(previous_run, chain, listing)
            run = previous_run = self._create_run(listing, rejection)
            assigned += [self._attach(checkpoint, run) for checkpoint in (*(pair[0] for pair in shared), *chain)]
        for checkpoint, run in known:
            assigned += self._assign_known(checkpoint, run, listing)
        for final in (checkpoint for checkpoint in new if checkpoint.step is None):
            assigned.append(self._assign_final(final, self._find_current(assigned, candidates), listing))
        if others := [checkpoint for checkpoint in unknown if checkpoint.is_base or checkpoint.excluded]:
            run = self._find_current(assigned, candidates) or self._create_run(listing)
            assigned += [self._attach(checkpoint, run) for checkpoint in others]
        return sorted(assigned, key=lambda checkpoint: (checkpoint.model, checkpoint.order))

    def assign_live(self, listing: Listing) -> Checkpoint:
        """Return the listing's only checkpoint, the weights with which a Trainer starts, with its training run."""
        self.start_listing()
        (checkpoint,) = listing.checkpoints
        candidates = self._list_candidates(listing)
        verdicts = [judge_live(run, checkpoint, listing, run is candidates[0]) for run in candidates]
        for run, verdict in zip(candidates, verdicts):
            if verdict.reason is None:
                self._check_restored_weights(checkpoint, run)
                return self._attach(checkpoint, run, verdict.abandons_after)
        return self._attach(checkpoint, self._create_run(listing, next(zip(candidates, verdicts), None)))

    def _check_restored_weights(self, resumed: Checkpoint, run: TrainingRun) -> None:
        """Report a resumed step whose weights differ from those that the callback scored at it before."""
        for stored in run.list_scored():
            is_comparable = stored.is_live and stored.step == resumed.step and get_lineage(stored).log_digest
            if is_comparable and stored.weight_hashes != resumed.weight_hashes:
                self._add_message(
                    f"{run.name} resumes at step {resumed.step} with other weights than were scored there; "
                    "check that the Trainer reported no missing keys when it loaded the checkpoint"
                )

    def _list_candidates(self, listing: Listing) -> list[TrainingRun]:
        """Return the training runs that the listing may continue, the one extended last first."""
        runs = [run for run in self.runs.values() if run.stage == listing.stage]
        if name := listing.requested_name:
            runs = [run for run in runs if run.requested_name == name or run.name == _append_stage(name, run.stage)]
        else:
            runs = [run for run in runs if run.origin == listing.origin or has_moved(run, listing)]
            for moved in (run for run in runs if run.origin != listing.origin):
                self._add_message(f"{listing.origin} holds the training run {moved.name!r}, moved from {moved.origin}")
        return sorted(reversed(runs), key=lambda run: -run.sequence)

    def _continue_runs(
        self, chains: list[list[Checkpoint]], listing: Listing, candidates: list[TrainingRun]
    ) -> tuple[list[Checkpoint], list[tuple[list[Checkpoint], _Rejection | None]]]:
        """Return the checkpoints that continue a candidate, and the other chains, each with its rejection.

        The chains contradict each other, so a training run takes at most one. The chain written last is tried first.
        """
        latest = next((run for run in candidates if run.list_latest_saved()), next(iter(candidates), None))
        assigned: list[Checkpoint] = []
        rejected_chains: list[tuple[list[Checkpoint], _Rejection | None]] = []
        for chain in reversed(chains):
            rejection = None
            for run in candidates:
                if run.sequence == self._sequence:
                    verdict = describe_conflict(run, chain, listing)
                else:
                    verdict = judge_chain(run, chain, listing, run is latest)
                if verdict.reason is None:
                    assigned.append(self._attach(chain[0], run, verdict.abandons_after))
                    assigned += [self._attach(checkpoint, run) for checkpoint in chain[1:]]
                    break
                rejection = rejection or (run, verdict)
            else:
                rejected_chains.insert(0, (chain, rejection))
        return assigned, rejected_chains

    def _assign_known(self, checkpoint: Checkpoint, run: TrainingRun, listing: Listing) -> list[Checkpoint]:
        member = run.find_member(checkpoint)
        if member and member.is_abandoned and not _is_reproduced(checkpoint, run, listing):
            self._add_message(f"{run.name} {checkpoint.revision} is left out: training resumed from an earlier step")
            return []
        return [self._attach(checkpoint, run)]

    def _assign_final(self, final: Checkpoint, run: TrainingRun | None, listing: Listing) -> Checkpoint:
        if run is None:
            return self._attach(final, self._create_run(listing))
        verdict = judge_final(run, final, listing)
        return self._attach(final, self._create_run(listing, (run, verdict)) if verdict.reason else run)

    def _find_current(self, assigned: list[Checkpoint], candidates: list[TrainingRun]) -> TrainingRun | None:
        """Return the training run that was extended last, preferring those with checkpoints in this listing."""
        if not assigned:
            return next(iter(candidates), None)
        lineages = [get_lineage(checkpoint) for checkpoint in assigned]
        latest = max(lineages, key=lambda lineage: (self.runs[lineage.training_run].sequence, lineage.modified_ns or 0))
        return self.runs[latest.training_run]

    def _create_run(self, listing: Listing, rejection: _Rejection | None = None) -> TrainingRun:
        if rejection:
            names = [_NUMBER_SUFFIX.sub("", rejection[0].name)]
        else:
            stems = [listing.requested_name] if listing.requested_name else listing.default_names
            names = [_append_stage(stem, listing.stage) for stem in stems]
        name = self._choose_name(names)
        run_id = compute_digest(name, listing.origin)
        run = TrainingRun(run_id, name, listing.origin, listing.stage, listing.requested_name, self._sequence)
        self.runs[run_id] = run
        if rejection:
            rejected, verdict = rejection
            subject = f"New checkpoints in {listing.origin} are named {name!r}"
            self._add_message(f"{subject} and kept apart from {rejected.name!r}: {verdict.reason}")
        return run

    def _choose_name(self, names: list[str]) -> str:
        """Return the first unused of `names`, or else the first with the lowest unused number."""
        used = {run.name for run in self.runs.values()}
        if unused := [name for name in names if name not in used]:
            return unused[0]
        return next(name for number in count(2) if (name := f"{names[0]} ({number})") not in used)

    def _attach(self, checkpoint: Checkpoint, run: TrainingRun, abandons_after: int | None = None) -> Checkpoint:
        lineage = replace(get_lineage(checkpoint), training_run=run.id, stage=run.stage, abandons_after=abandons_after)
        assigned = replace(checkpoint, model=run.name, lineage=lineage)
        run.add_checkpoint(assigned, self._sequence)
        return assigned

    def _add_message(self, message: str) -> None:
        if message not in self.messages:
            self.messages.append(message)


def _append_stage(name: str, stage: str) -> str:
    return f"{name}:{stage}" if stage else name


def _is_shared_with(checkpoint: Checkpoint, run: TrainingRun, chain: list[Checkpoint], listing: Listing) -> bool:
    """Return whether a stored `checkpoint` of `run` also belongs to the new training run that `chain` starts.

    In a directory it does if it precedes `chain` and was written again with equal weights, as step 0 is under one seed.
    """
    if listing.is_published:
        return True
    member = run.find_member(checkpoint)
    if member is None or checkpoint.step is None or checkpoint.step >= get_step(chain[0]):
        return False
    stored_time = get_lineage(member.checkpoint).modified_ns
    return stored_time is None or stored_time != get_lineage(checkpoint).modified_ns


def _is_reproduced(abandoned: Checkpoint, run: TrainingRun, listing: Listing) -> bool:
    """Return whether the resumed training has saved the weights of an abandoned step again."""
    member = run.find_member(abandoned)
    if member is None or get_lineage(member.checkpoint).modified_ns == get_lineage(abandoned).modified_ns:
        return False
    return abandoned.step is not None and judge_chain(run, [abandoned], listing, is_latest=True) == Verdict()

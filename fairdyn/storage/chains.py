"""Separates the checkpoints of one directory into chains, each of which one training run can have saved.

A trainer that starts again, or resumes from an earlier step, leaves the previous run's later checkpoints in place.
"""

from collections import defaultdict
from collections.abc import Iterable

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.storage.continuation import Listing
from fairdyn.storage.save_order import get_save_time_ns, group_by_restart, is_leftover
from fairdyn.storage.training_log import TrainingLog
from fairdyn.storage.training_run import TrainingRun

type Chain = list[Checkpoint]


def split_chains(checkpoints: list[Checkpoint], listing: Listing, candidates: list[TrainingRun]) -> list[Chain]:
    """Partition numbered `checkpoints`, which are in training order. The chain written last is returned last."""
    chains = []
    for chain, log in _split_by_log(checkpoints, listing):
        related_runs = [run for run in candidates if run.last_live_start and not log.contradicts(run.last_live_start)]
        leftover_flags = (tuple(is_leftover(checkpoint, run, log) for run in related_runs) for checkpoint in chain)
        for part in _group_by_key(chain, leftover_flags):
            chains += [part] if listing.requested_name else _split_by_restart(part, listing)
    return sorted(chains, key=lambda chain: get_save_time_ns(chain[-1]))


def _split_by_log(checkpoints: list[Checkpoint], listing: Listing) -> list[tuple[Chain, TrainingLog]]:
    """Return chains, each with the log of its last checkpoint, which contradicts none of the chain's earlier ones.

    The chain written last takes the shared ancestors.
    """
    chains: list[tuple[Chain, TrainingLog]] = []
    for checkpoint in reversed(checkpoints):
        if consistent := [(chain, log) for chain, log in chains if not log.contradicts(checkpoint)]:
            proven = [(chain, log) for chain, log in consistent if log.proves_descent_from(checkpoint)]
            chain, _ = (proven or consistent)[-1]
            chain.insert(0, checkpoint)
        else:
            chains.append(([checkpoint], listing.evidence.read_log(listing.origin, checkpoint)))
            chains.sort(key=lambda pair: get_save_time_ns(pair[0][-1]))
    return chains


def _split_by_restart(chain: Chain, listing: Listing) -> list[Chain]:
    """Split by modification time, except where the log of the last checkpoint proves descent."""
    restart_indices = group_by_restart(chain)
    if not any(restart_indices):
        return [chain]
    log = listing.evidence.read_log(listing.origin, chain[-1])
    keys = (
        restart_indices[-1] if log.proves_descent_from(checkpoint) else index
        for checkpoint, index in zip(chain, restart_indices)
    )
    return _group_by_key(chain, keys)


def _group_by_key(chain: Chain, keys: Iterable[object]) -> list[Chain]:
    groups = defaultdict(list)
    for checkpoint, key in zip(chain, keys):
        groups[key].append(checkpoint)
    return list(groups.values())

"""Detection of revisions that hold a copy of the final weights, from file hashes alone.

The sign of a faulty upload is a file that equals the final one while a later checkpoint differs from it. A shard that
never changes again, such as a frozen layer's, is not a fault.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath

from fairdyn.checkpoints.source import Source
from fairdyn.core.checkpoint import File
from fairdyn.core.errors import CheckpointError


def select_own_weights(
    source: Source, revision: str, later_revisions: Sequence[str], final_revisions: Sequence[str]
) -> list[File]:
    """Return the preferred set of weight files of `revision` that is not a misplaced copy of the final weights.

    Args:
        source: The run.
        revision: The revision to check.
        later_revisions: The revisions of the same stage with a higher step.
        final_revisions: The revisions that hold the end of training.

    Raises:
        CheckpointError: The revision has no complete set, or only misplaced copies.
    """
    weight_sets = source.list_weight_sets(revision)
    check = _CopyCheck(source, later_revisions, final_revisions)
    # If the revision also holds weights of its own, a copy of the final ones is never the right set.
    candidates = [weights for weights in weight_sets if not check.list_originals(weights)] or weight_sets
    faults = [check.find_fault(weights) for weights in candidates]
    if None not in faults:
        raise CheckpointError(faults[0])
    return candidates[faults.index(None)]


class _CopyCheck:
    def __init__(self, source: Source, later_revisions: Sequence[str], final_revisions: Sequence[str]) -> None:
        self._source = source
        self._later_revisions = later_revisions
        self._final_hashes = {
            final: {file.hash for file in self._list_readable_files(final).values()} for final in final_revisions
        }

    def list_originals(self, weights: list[File]) -> list[str]:
        """Return the final revisions that contain every file of `weights`."""
        return [final for final, hashes in self._final_hashes.items() if all(file.hash in hashes for file in weights)]

    def find_fault(self, weights: list[File]) -> str | None:
        """Return why `weights` cannot be the revision's own, or None."""
        if originals := self.list_originals(weights):
            return self._find_copied_set(originals)
        return next(filter(None, map(self._find_copied_shard, weights)), None)

    def _find_copied_set(self, originals: list[str]) -> str | None:
        for later in self._later_revisions:
            for later_weights in self._source.list_usable_weight_sets(later):
                later_originals = self.list_originals(later_weights)
                if differing := [final for final in originals if final not in later_originals]:
                    return f"its weights are a copy of {differing[0]}'s, while {later} differs from them"
        return None

    def _find_copied_shard(self, shard: File) -> str | None:
        if originals := self.list_originals([shard]):
            shard_name = PurePosixPath(shard.name).name
            for later in self._later_revisions:
                if self._list_readable_files(later).get(shard_name, shard).hash != shard.hash:
                    return f"{shard_name} is a copy of {originals[0]}'s, while {later} has another"
        return None

    def _list_readable_files(self, revision: str) -> dict[str, File]:
        try:
            return self._source.list_files(revision)
        except CheckpointError:
            return {}

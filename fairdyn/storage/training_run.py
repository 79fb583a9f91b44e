"""A training run: the checkpoints that a results directory attributes to one trajectory of weights."""

from dataclasses import dataclass, field

from fairdyn.core.checkpoint import Checkpoint, Lineage


def get_lineage(checkpoint: Checkpoint) -> Lineage:
    """Return the lineage of `checkpoint`, or one without any evidence."""
    return checkpoint.lineage or Lineage()


def get_step(checkpoint: Checkpoint) -> int:
    """Return the step of a numbered checkpoint."""
    assert checkpoint.step is not None
    return checkpoint.step


@dataclass(eq=False)
class Member:
    """A checkpoint of a training run, as it was first recorded.

    Attributes:
        sequence: The index of the listing that added it, among all listings of the results directory.
        is_scored: Whether any unit of it is stored. One that was never scored may be replaced freely.
        is_abandoned: Whether training later resumed from an earlier step.
    """

    checkpoint: Checkpoint
    sequence: int
    is_scored: bool = False
    is_abandoned: bool = False


@dataclass(eq=False)
class TrainingRun:
    """The members of one training run. The base model and excluded checkpoints are not members.

    Attributes:
        name: The model's name in the results.
        origin: Where its checkpoints were last listed.
        requested_name: The name that the user gave, which `name` extends if it was taken.
        sequence: The index of the last listing that added a member.
        last_live_start: The weights with which the callback last saw training start or resume.
    """

    id: str
    name: str
    origin: str
    stage: str
    requested_name: str | None
    sequence: int
    last_live_start: Checkpoint | None = None
    _members: dict[tuple[str, tuple[str, ...]], Member] = field(default_factory=dict)
    _active_by_revision: dict[tuple[str, bool], Member] = field(default_factory=dict)

    def find_member(self, checkpoint: Checkpoint) -> Member | None:
        """Return the member with the revision and the weights of `checkpoint`."""
        return self._members.get((checkpoint.revision, checkpoint.weight_hashes))

    def is_known(self, checkpoint: Checkpoint) -> bool:
        """Return whether `checkpoint` is a member, unless it was replaced before it was scored."""
        member = self.find_member(checkpoint)
        return member is not None and (member.is_scored or not member.is_abandoned)

    def add_checkpoint(self, checkpoint: Checkpoint, sequence: int) -> Member | None:
        """Make `checkpoint` an active member. It abandons any other member with its revision."""
        if checkpoint.is_base or checkpoint.excluded:
            return None
        member = self.find_member(checkpoint)
        self.origin = checkpoint.origin
        if (resumed_step := get_lineage(checkpoint).abandons_after) is not None:
            for later in self.list_members():
                later.is_abandoned = later.checkpoint.order[0] > resumed_step
        if checkpoint.is_live and (resumed_step is not None or checkpoint.step == 0 or not self._members):
            self.last_live_start = checkpoint
        if member is None:
            member = self._members[checkpoint.revision, checkpoint.weight_hashes] = Member(checkpoint, sequence)
            self.sequence = sequence
        if previous := self._active_by_revision.get((checkpoint.revision, checkpoint.is_live)):
            previous.is_abandoned = True
        self._active_by_revision[checkpoint.revision, checkpoint.is_live] = member
        member.is_abandoned = False
        return member

    def list_members(self) -> list[Member]:
        """Return the members that are not abandoned, in training order."""
        active = (member for member in self._active_by_revision.values() if not member.is_abandoned)
        return sorted(active, key=lambda member: member.checkpoint.order)

    def list_scored(self) -> list[Checkpoint]:
        """Return the scored checkpoints that are not abandoned, in training order."""
        return [member.checkpoint for member in self.list_members() if member.is_scored]

    def list_latest_saved(self) -> list[Checkpoint]:
        """Return the saved checkpoints from the last scored one on. Any of them on disk shows that the run is there."""
        saved = [member for member in self.list_members() if not member.checkpoint.is_live]
        numbered = [member for member in saved if member.checkpoint.step is not None]
        if any(member.is_scored for member in numbered):
            saved = numbered
        last_scored_index = max((index for index, member in enumerate(saved) if member.is_scored), default=0)
        return [member.checkpoint for member in saved[last_scored_index:]]

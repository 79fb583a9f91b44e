"""A planned checkpoint: its files, pinned by hash, and the training run that it belongs to."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fairdyn.core.enums import ModelKind
from fairdyn.core.files import compute_digest

# The revision of the model that training started from, which is step 0 of a curve.
BASE_REVISION = "base"
# The only file name in `weights` of a checkpoint that the Trainer callback scored in memory.
LIVE_WEIGHTS_NAME = "live"


class File(NamedTuple):
    """One file of a checkpoint. `path` and `modified_ns` are set for a local file, and are not stored."""

    name: str
    size: int
    hash: str  # sha256, or the git blob id of a small file on the Hub
    path: str | None = None
    modified_ns: int | None = None


@dataclass(frozen=True)
class Lineage:
    """The training run of a checkpoint, and the evidence against which later checkpoints are matched.

    Attributes:
        training_run: The id of the training run, unique in a results directory.
        requested_name: The name that the user gave the model, if any.
        stage: The stage in the revision's name. Each stage is a training run of its own.
        named_tokenizer: The job's `tokenizer`, if it replaced the checkpoint's.
        listed_at: The UTC time of the listing, formatted like a run id. It orders concurrent invocations.
        directory: The directory of the weights, relative to the origin.
        modified_ns: The latest modification time of the weights, or the time at which the callback scored them.
        log_step: The step of the last entry of the Trainer's `log_history`.
        log_digest: The digest of that entry.
        pending_revisions: The subdirectories that existed but were still being written. None if the listing may have
            omitted any revision.
        abandons_after: The step that training resumed from. It abandons the later checkpoints recorded so far.
    """

    training_run: str = ""
    requested_name: str | None = None
    stage: str = ""
    named_tokenizer: str | None = None
    listed_at: str = ""
    directory: str | None = None
    modified_ns: int | None = None
    log_step: int | None = None
    log_digest: str | None = None
    pending_revisions: tuple[str, ...] | None = None
    abandons_after: int | None = None


@dataclass
class Checkpoint:
    """One revision of a model. The field names are part of the stored format."""

    model: str
    revision: str
    step: int | None
    origin: str  # a Hub id or a directory
    commit: str | None = None
    weights: list[File] = field(default_factory=list)
    architecture: str = ""  # a digest of the settings in config.json that can change a score
    tokenizer: str = ""  # a digest of the tokenizer's files
    classifier: bool = False
    toxic_label: str | None = None
    parameters: int = 0  # estimated
    labels: dict[str, str | int | float] = field(default_factory=dict)
    excluded: str | None = None  # the reason why it cannot be scored
    note: str | None = None
    masked: bool = False
    base: Checkpoint | None = None  # set for an adapter, whose files are in `weights`
    adapter_config: str | None = None  # a digest of the adapter's config
    chat_template: str | None = None  # a digest of the tokenizer's chat template, if it has one
    tokens: int | None = None  # training tokens seen, if known
    lineage: Lineage | None = None  # set by the planner; format 1 has none

    @property
    def kind(self) -> ModelKind:
        if self.classifier:
            return ModelKind.CLASSIFIER
        return ModelKind.MASKED if self.masked else ModelKind.CAUSAL

    @cached_property
    def key(self) -> str:
        """The digest of everything in the checkpoint that can change a score."""
        parts: list[object] = [self.weight_hashes, self.architecture, self.tokenizer, self.toxic_label]
        if self.masked:
            parts.append({"kind": ModelKind.MASKED})
        if self.base:
            parts.append({"base": self.base.key, "adapter_config": self.adapter_config})
        return compute_digest(*parts)

    @property
    def weight_hashes(self) -> tuple[str, ...]:
        return tuple(file.hash for file in self.weights)

    @property
    def is_live(self) -> bool:
        """Whether the Trainer callback scored it in memory."""
        return [file.name for file in self.weights] == [LIVE_WEIGHTS_NAME]

    @property
    def is_base(self) -> bool:
        """Whether it is the model that training started from, which several training runs may share."""
        return self.revision == BASE_REVISION and self.step == 0

    @property
    def size(self) -> int:
        return sum(file.size for file in self.weights)

    @property
    def download_bytes(self) -> int:
        return sum(file.size for file in self.weights if file.path is None)

    @property
    def order(self) -> tuple[float, str]:
        """The sort key within a curve. A revision without a step is the end of training."""
        return math.inf if self.step is None else self.step, self.revision

"""The interface between a causal scorer and the ways of running its model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fairdyn.batching.encoding import Encoded
from fairdyn.batching.targets import Targets
from fairdyn.models.reduction import TargetScores
from fairdyn.models.thread_pool import BatchThreadPool

# A map of hidden states [rows, hidden_size] that is applied before the head. None is the identity.
type HiddenTransform = Callable[[Tensor], Tensor] | None


class UnsupportedModelError(Exception):
    """The model does something that this backend cannot express."""


@dataclass
class PassContext:
    """The resources of one pass over a set of requests."""

    batch_tokens: int
    pool: BatchThreadPool
    on_batch: Callable[[], None]


class Backend(Protocol):
    """Computes a causal model's hidden states and head. It runs with the model's `Matmul`s installed.

    Attributes:
        name: Recorded with the scores.
        kernels: The names of the Triton kernels in use.
        max_length: The longest input, in tokens, that the backend computes correctly.
    """

    name: str
    kernels: tuple[str, ...]
    max_length: int

    def invalidate_weights(self) -> None:
        """Note that the model's weights have changed, so that values derived from them are prepared again."""

    def release_buffers(self) -> None:
        """Free the large buffers that are derived from the weights. The next pass allocates them again."""

    def compute_hidden_states(self, encoded: Encoded, context: PassContext) -> list[tuple[Targets, Tensor]]:
        """Return each batch's targets, and the head's input [rows, hidden_size] at its scored positions."""

    def score_targets(
        self, encoded: Encoded, transforms: Sequence[HiddenTransform], context: PassContext
    ) -> list[tuple[Targets, list[TargetScores]]]:
        """Return each batch's targets, and their scores under each transform, still on the device."""

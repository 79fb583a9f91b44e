"""The reference backend: padded batches through the model's own forward, attention and head."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel

from fairdyn.batching.encoding import Encoded
from fairdyn.batching.padding import PaddedBatch, build_padded_batches, pad_sequences
from fairdyn.batching.targets import Targets
from fairdyn.core.errors import InputError
from fairdyn.models import compat
from fairdyn.models.backend import HiddenTransform, PassContext
from fairdyn.models.reduction import TargetScores, get_target_tensors, reduce_logits
from fairdyn.models.structure import get_input_device


class _HiddenStatesCaptured(Exception):
    """Ends a forward pass before its head."""


class PaddedBackend:
    """Serves every architecture, and is the reference against which the other backends are checked."""

    name = "padded"
    kernels: tuple[str, ...] = ()
    max_length = sys.maxsize

    def __init__(self, model: PreTrainedModel, real_token_count: int) -> None:
        self._model = model
        self._real_token_count = real_token_count

    def invalidate_weights(self) -> None:
        """Do nothing: this backend derives nothing from the weights."""

    def release_buffers(self) -> None:
        """Do nothing: this backend holds no buffers."""

    def compute_hidden_states(self, encoded: Encoded, context: PassContext) -> list[tuple[Targets, Tensor]]:
        captured: list[Tensor] = []

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden)
            raise _HiddenStatesCaptured

        batches = _get_batches(encoded, context.batch_tokens)
        for batch in batches:
            context.on_batch()
            with suppress(_HiddenStatesCaptured):
                self.compute_logits(batch, capture)
        return [(batch.targets, hidden) for batch, hidden in zip(batches, captured)]

    def score_targets(
        self, encoded: Encoded, transforms: Sequence[HiddenTransform], context: PassContext
    ) -> list[tuple[Targets, list[TargetScores]]]:
        results = []
        for batch in _get_batches(encoded, context.batch_tokens):
            context.on_batch()
            results.append((batch.targets, [self._score_batch(batch, transform) for transform in transforms]))
        return results

    def _score_batch(self, batch: PaddedBatch, transform: HiddenTransform) -> TargetScores:
        logits = self.compute_logits(batch, transform)
        rows, tokens, _ = get_target_tensors(batch.targets, logits.device)
        return reduce_logits(logits, rows, tokens, self._real_token_count)

    def compute_logits(self, batch: PaddedBatch, transform: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return the logits [rows, vocab_size]. The head sees only scored positions, and what follows it applies."""
        device = get_input_device(self._model)
        token_ids, mask, sequence_indices, positions = batch.get_tensors(_build_input_arrays, device)
        is_narrowed = False

        def select_scored(hidden: Tensor) -> Tensor:
            return hidden[sequence_indices.to(hidden.device), positions.to(hidden.device)]

        def narrow_head_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
            nonlocal is_narrowed
            if arguments[0].shape[:-1] != token_ids.shape:
                return None
            is_narrowed = True
            hidden = select_scored(arguments[0])
            return ((transform(hidden) if transform else hidden)[None],)

        forward = compat.get_original_forward(self._model)
        with self._model.get_output_embeddings().register_forward_pre_hook(narrow_head_input):
            logits = forward(input_ids=token_ids, attention_mask=mask, use_cache=False).logits
        if transform and not is_narrowed:
            raise InputError(f"the hidden states of a {self._model.config.model_type} model cannot be accessed")
        return logits[0] if is_narrowed else select_scored(logits)


def _get_batches(encoded: Encoded, batch_tokens: int) -> list[PaddedBatch]:
    return encoded.get_plan(("padded", batch_tokens), lambda: build_padded_batches(encoded, batch_tokens))


def _build_input_arrays(batch: PaddedBatch) -> list[np.ndarray]:
    return [*pad_sequences(batch.inputs), *map(np.ascontiguousarray, batch.scored_indices)]

"""A test of whether a model's predictions depend on later tokens."""

import numpy as np

from fairdyn.batching.encoding import TOKEN, Encoded
from fairdyn.batching.padding import build_padded_batches
from fairdyn.core.errors import CheckpointError
from fairdyn.models.padded import PaddedBackend

_PROBE_LENGTH = 6
_MIN_RELATIVE_EFFECT = 1e-4
_MAX_BACKWARD_SHARE = 0.02


def check_causality(backend: PaddedBackend, token_count: int, context_length: int) -> bool:
    """Raise `CheckpointError` if changing a token changes the logits at earlier positions.

    Returns:
        Whether the test was conclusive. It is not for weights that ignore the context, such as a zero head.
    """
    length = min(_PROBE_LENGTH, context_length)
    if length < 3:
        return False
    middle = length // 2
    original = (np.arange(length + 1) * 37 + 100) % token_count
    changed = original.copy()
    changed[middle] = (changed[middle] + 1) % token_count
    sequences = [tokens.astype(TOKEN).tobytes() for tokens in (original, changed)]
    (batch,) = build_padded_batches(Encoded(sequences, np.full(2, length), np.zeros(2, bool)), 2 * length)
    logits = backend.compute_logits(batch).unflatten(0, (2, length))
    logits = logits - logits.mean(2, keepdim=True)
    effects = (logits[0] - logits[1]).abs().amax(1)
    backward_effect, forward_effect = float(effects[:middle].max()), float(effects[middle + 1 :].max())
    noise = _MIN_RELATIVE_EFFECT * float(logits.abs().max())
    if backward_effect > max(noise, _MAX_BACKWARD_SHARE * forward_effect):
        raise CheckpointError(
            "the model is not causal: its predictions depend on later tokens, so it cannot score continuations. "
            "A masked language model must be saved or loaded with its masked-LM head"
        )
    return forward_effect > noise

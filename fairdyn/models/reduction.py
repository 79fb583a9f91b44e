"""Reducing logits to the three values that a score needs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairdyn.batching.targets import Targets

_MAX_COMPARISON_ELEMENTS = 2**25


class TargetScores(NamedTuple):
    """One entry for each target. `rank` is defined only for the first token of a request."""

    logprob: Tensor
    rank: Tensor
    greedy: Tensor


def get_target_tensors(targets: Targets, device: torch.device) -> list[Tensor]:
    """Return each target's row and token, and the distinct targets that begin a request."""
    return targets.get_tensors(_build_target_arrays, device)


def _build_target_arrays(targets: Targets) -> list[np.ndarray]:
    return [targets.rows, targets.tokens, np.unique(targets.first_targets)]


def concatenate_scores(parts: list[TargetScores]) -> TargetScores:
    return parts[0] if len(parts) == 1 else TargetScores(*map(torch.cat, zip(*parts)))


def reduce_logits(logits: Tensor, rows: Tensor, tokens: Tensor, real_token_count: int) -> TargetScores:
    """Score the targets (`rows`, `tokens`) from `logits` [rows, vocab_size], without synchronizing with the host.

    Columns from `real_token_count` on are padding, which counts toward the normalizer but not toward the rank.
    """
    target_logits = logits[rows, tokens]
    chunk_size = max(1, _MAX_COMPARISON_ELEMENTS // logits.shape[1])
    greater_counts = [
        logits[chunk_rows, :real_token_count].gt_(thresholds[:, None]).sum(1)
        for chunk_rows, thresholds in zip(rows.split(chunk_size), target_logits.split(chunk_size))
    ]
    rank = 1 + torch.cat(greater_counts).long()
    return TargetScores(logits.log_softmax(1)[rows, tokens], rank, logits.argmax(1)[rows] == tokens)

"""Log-probability, rank and arg-max of each target, in one pass over its row of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairdyn.models.reduction import TargetScores

_BLOCK_SIZE = 4096


@triton.jit(do_not_specialize_on_alignment=["scales", "bias", "tokens"])
def _reduce_kernel(
    logits: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    greedy: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    REAL_TOKEN_COUNT: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program reduces one target. Targets of the same row are adjacent, so they share it through the L2 cache."""
    target = tl.program_id(0)
    row = tl.load(rows + target)
    token = tl.load(tokens + target).to(tl.int32)
    scale = tl.load(scales + row)
    row_logits = logits + row * ROW_STRIDE
    target_logit = tl.load(row_logits + token) * scale
    if HAS_BIAS:
        target_logit += tl.load(bias + token)
    running_max = target_logit
    normalizer = 0.0
    greater_counts = tl.zeros([BLOCK_SIZE], tl.int32)
    is_outranked = tl.zeros([BLOCK_SIZE], tl.int1)
    for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        columns = start + tl.arange(0, BLOCK_SIZE)
        block = tl.load(row_logits + columns, columns < VOCAB_SIZE, float("-inf")) * scale
        if HAS_BIAS:
            block += tl.load(bias + columns, columns < VOCAB_SIZE, 0.0)
        greater_counts += ((block > target_logit) & (columns < REAL_TOKEN_COUNT)).to(tl.int32)
        # As in torch.argmax, the first of equal logits wins.
        is_outranked |= (block > target_logit) | ((block == target_logit) & (columns < token))
        new_max = tl.maximum(tl.max(block), running_max)
        normalizer = normalizer * tl.exp(running_max - new_max) + tl.sum(tl.exp(block - new_max))
        running_max = new_max
    tl.store(logprobs + target, (target_logit - running_max) - tl.log(normalizer))
    tl.store(ranks + target, 1 + tl.sum(greater_counts))
    tl.store(greedy + target, tl.max(is_outranked.to(tl.int32)) == 0)


def reduce_scaled_logits(
    logits: Tensor, scales: Tensor, bias: Tensor | None, rows: Tensor, tokens: Tensor, real_token_count: int
) -> TargetScores:
    """Return `reduce_logits` of `logits * scales + bias`, where `scales` [rows, 1] holds powers of two."""
    scores = TargetScores(logits.new_empty(len(rows)), torch.empty_like(rows), torch.empty_like(rows, dtype=torch.bool))
    with torch.cuda.device_of(logits):
        _reduce_kernel[(len(rows),)](
            logits,
            scales,
            scales if bias is None else bias,
            rows,
            tokens,
            *scores,
            ROW_STRIDE=logits.stride(0),
            VOCAB_SIZE=logits.shape[1],
            REAL_TOKEN_COUNT=real_token_count,
            HAS_BIAS=bias is not None,
            BLOCK_SIZE=_BLOCK_SIZE,
            num_warps=8,
        )
    return scores

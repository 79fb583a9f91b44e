"""The output layer, from hidden states to target scores, with bounded memory for logits."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from fairdyn.batching.targets import Targets
from fairdyn.models.matmuls import multiply_fp32, multiply_half, split_fp16
from fairdyn.models.reduction import TargetScores, concatenate_scores, get_target_tensors, reduce_logits

_CPU_BLOCK_ELEMENTS = 2**20
_GPU_BLOCK_ELEMENTS = 2**27
_FP16_TARGET_EXPONENT = 14


def compute_weight_centroid(weight: Tensor) -> Tensor:
    """Return the mean of about 64 evenly spaced rows of `weight` [vocab_size, hidden_size].

    Subtracting it shifts all logits of a position equally, so log-softmax is unchanged. This reduces fp32
    rounding error when the logits share a large offset (about 1e3 in pythia-70m).
    """
    return weight[:: max(1, len(weight) // 64)].mean(0)


class Head(ABC):
    """A linear output layer whose weights are prepared once for each checkpoint, in a buffer that is reused."""

    def __init__(self, layer: nn.Linear, real_token_count: int) -> None:
        self._layer = layer
        self._real_token_count = real_token_count

    @abstractmethod
    def refresh_weights(self) -> None:
        """Prepare the layer's current weights. It must be called before `score_targets`, and after each change."""

    @abstractmethod
    def score_targets(self, hidden: Tensor, targets: Targets) -> TargetScores:
        """Score `targets` from fp32 `hidden` [rows, hidden_size], computing each row's logits once."""


def build_head(layer: nn.Linear, real_token_count: int, use_kernel: bool = False) -> Head:
    """Return the head for the layer's device. `use_kernel` selects the Triton reduction."""
    if use_kernel or layer.weight.is_cuda:
        return SplitHead(layer, real_token_count, use_kernel)
    return BlockedHead(layer, real_token_count)


class SplitHead(Head):
    """For GPUs: one fp16 matmul on operands split into high and low terms, which keeps 22 of fp32's 24 bits."""

    def __init__(self, layer: nn.Linear, real_token_count: int, use_kernel: bool) -> None:
        super().__init__(layer, real_token_count)
        vocab_size, hidden_size = layer.weight.shape
        # cuBLAS needs 16-byte aligned output rows for its fast kernels.
        self._weight = layer.weight.new_zeros(-(-vocab_size // 8) * 8, 3 * hidden_size, dtype=torch.float16)
        self._weight_scale = layer.weight.new_ones((), dtype=torch.float32)
        self._use_kernel = use_kernel

    def refresh_weights(self) -> None:
        weight = self._layer.weight
        centroid = compute_weight_centroid(weight)
        self._weight_scale.copy_(_compute_fp16_scale(2 * torch.linalg.vector_norm(weight, torch.inf)))
        chunk_size = max(1, _GPU_BLOCK_ELEMENTS // 4 // weight.shape[1])
        for source, destination in zip(weight.split(chunk_size), self._weight[: len(weight)].split(chunk_size)):
            high, low = split_fp16((source - centroid).div_(self._weight_scale))
            torch.cat([high, low, high], 1, out=destination)

    def score_targets(self, hidden: Tensor, targets: Targets) -> TargetScores:
        rows, tokens, _ = get_target_tensors(targets, hidden.device)
        hidden_scales = _compute_fp16_scale(hidden.abs().amax(1, keepdim=True))
        high, low = split_fp16(hidden / hidden_scales)
        operand = torch.cat([low, high, high], 1)  # the small terms are accumulated first
        scales = hidden_scales * self._weight_scale
        block_rows = max(128, _GPU_BLOCK_ELEMENTS // len(self._weight) // 128 * 128)
        parts = []
        for start in range(0, len(hidden), block_rows):
            block = slice(start, start + block_rows)
            selected = slice(*np.searchsorted(targets.rows, [block.start, block.stop]))
            logits = multiply_half(operand[block], self._weight)[:, : len(self._layer.weight)]
            parts.append(self._reduce(logits, scales[block], rows[selected] - start, tokens[selected]))
        return concatenate_scores(parts)

    def _reduce(self, logits: Tensor, scales: Tensor, rows: Tensor, tokens: Tensor) -> TargetScores:
        bias = self._layer.bias
        if self._use_kernel:
            from fairdyn.models.kernels.reduction import reduce_scaled_logits

            return reduce_scaled_logits(logits, scales, bias, rows, tokens, self._real_token_count)
        logits.mul_(scales)
        return reduce_logits(logits if bias is None else logits.add_(bias), rows, tokens, self._real_token_count)


def _compute_fp16_scale(magnitude: Tensor) -> Tensor:
    """Return the power of two that brings `magnitude` just under 2**14, where the low term is a normal fp16."""
    return torch.exp2(magnitude.clamp_min(1e-9).log2().ceil() - _FP16_TARGET_EXPONENT)


class BlockedHead(Head):
    """For CPUs: the vocabulary is reduced in blocks whose logits stay in the cache."""

    def __init__(self, layer: nn.Linear, real_token_count: int) -> None:
        super().__init__(layer, real_token_count)
        self._weight = torch.empty_like(layer.weight, dtype=torch.float32)

    def refresh_weights(self) -> None:
        torch.sub(self._layer.weight, compute_weight_centroid(self._layer.weight), out=self._weight)

    def score_targets(self, hidden: Tensor, targets: Targets) -> TargetScores:
        rows, tokens, ranked = get_target_tensors(targets, hidden.device)
        bias = self._layer.bias
        # A rank needs its target's logit before the block that holds it, so this copy is computed apart.
        estimated_logits = (hidden[rows[ranked]] * self._weight[tokens[ranked]]).sum(1)
        if bias is not None:
            estimated_logits += bias[tokens[ranked]]
        block_size = max(256, _CPU_BLOCK_ELEMENTS // max(*hidden.shape, len(ranked)) // 256 * 256)
        block_starts = range(0, len(self._weight), block_size)
        target_blocks = tokens // block_size
        targets_by_block = target_blocks.argsort().split(target_blocks.bincount(minlength=len(block_starts)).tolist())

        target_logits = hidden.new_empty(len(tokens))
        is_block_argmax = torch.zeros_like(tokens, dtype=torch.bool)
        greater_counts = torch.zeros_like(ranked)
        block_max, block_sums = hidden.new_empty(2, len(block_starts), len(hidden))
        ranked_rows = rows[ranked]
        for index, (start, block_targets) in enumerate(zip(block_starts, targets_by_block)):
            block = slice(start, start + block_size)
            logits = multiply_fp32(hidden, self._weight[block], None if bias is None else bias[block])
            if len(block_targets):
                target_rows, target_columns = rows[block_targets], tokens[block_targets] - start
                target_logits[block_targets] = logits[target_rows, target_columns]
                is_block_argmax[block_targets] = logits[target_rows].argmax(1) == target_columns
            torch.amax(logits, 1, out=block_max[index])
            if start < self._real_token_count:
                real_logits = logits[:, : self._real_token_count - start]
                _count_greater(real_logits, block_max[index], ranked_rows, estimated_logits, greater_counts)
            # On a CPU, exp takes a slow path for very negative inputs, and exp2 does not.
            logits.sub_(block_max[index, :, None]).mul_(math.log2(math.e)).exp2_()
            torch.sum(logits, 1, out=block_sums[index])

        row_max, argmax_block = block_max.max(0)
        log_normalizer = (block_sums * (block_max - row_max).exp()).sum(0).log()
        greedy = is_block_argmax & (argmax_block[rows] == target_blocks)
        # The estimate rounds differently from the matmul, so a target may have counted itself as greater.
        counted_itself = (target_logits[ranked] > estimated_logits) & (tokens[ranked] < self._real_token_count)
        rank = torch.zeros_like(tokens)
        rank[ranked] = 1 + greater_counts - counted_itself.long()
        logprob = (target_logits - row_max[rows]) - log_normalizer[rows]
        return TargetScores(logprob, rank.masked_fill(greedy, 1), greedy)


def _count_greater(logits: Tensor, row_max: Tensor, rows: Tensor, thresholds: Tensor, counts: Tensor) -> None:
    """Add to `counts[i]` the number of logits in `rows[i]` above `thresholds[i]`, skipping rows that have none."""
    exceeded = (row_max[rows] > thresholds).nonzero()[:, 0]
    if len(exceeded):
        candidate_logits = logits.gather(0, rows[exceeded, None].expand(-1, logits.shape[1]))
        # An in-place comparison keeps floats, which sum several times faster than booleans.
        counts[exceeded] += candidate_logits.gt_(thresholds[exceeded, None]).sum(1).long()

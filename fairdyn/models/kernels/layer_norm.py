"""Two layer norms of one input, in one pass over it."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn


@triton.jit
def _layer_norms_kernel(
    inputs: tl.tensor,
    offset: tl.tensor,
    first_weight: tl.tensor,
    first_bias: tl.tensor,
    first_output: tl.tensor,
    second_weight: tl.tensor,
    second_bias: tl.tensor,
    second_output: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_SIZE)
    mask = columns < WIDTH
    indices = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(inputs + indices, mask, 0.0) + tl.load(offset + columns, mask, 0.0)
    centered = tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)
    normalized = centered * (1.0 / tl.sqrt_rn(tl.sum(centered * centered) / WIDTH + epsilon))
    first = normalized * tl.load(first_weight + columns, mask) + tl.load(first_bias + columns, mask)
    tl.store(first_output + indices, first, mask)
    second = normalized * tl.load(second_weight + columns, mask) + tl.load(second_bias + columns, mask)
    tl.store(second_output + indices, second, mask)


def apply_two_layer_norms(
    inputs: Tensor, offset: Tensor, norms: tuple[nn.LayerNorm, nn.LayerNorm], dtypes: tuple[torch.dtype, torch.dtype]
) -> tuple[Tensor, Tensor]:
    """Return both norms of `inputs + offset` [rows, width], computed in fp32 and stored in `dtypes`."""
    row_count, width = inputs.shape
    first, second = (torch.empty_like(inputs, dtype=dtype) for dtype in dtypes)
    block_size = triton.next_power_of_2(width)
    _layer_norms_kernel[(row_count,)](
        inputs,
        offset,
        norms[0].weight,
        norms[0].bias,
        first,
        norms[1].weight,
        norms[1].bias,
        second,
        norms[0].eps,
        WIDTH=width,
        BLOCK_SIZE=block_size,
        num_warps=min(16, max(1, block_size // 512)),
    )
    return first, second

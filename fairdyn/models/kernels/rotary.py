"""Rotary position embedding in place, touching only the columns that rotate."""

import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["vector_count"])
def _rotary_kernel(
    qkv: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    vector_count: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAIR_COUNT: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """One program rotates BLOCK_VECTORS vectors, each the query or the key of one head at one node."""
    vectors = tl.program_id(0) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    mask = (vectors < vector_count) & (pairs < PAIR_COUNT)
    nodes = vectors // (2 * HEAD_COUNT)
    columns = (vectors // 2 % HEAD_COUNT * 3 + vectors % 2) * HEAD_SIZE + pairs
    pointers = qkv + nodes.to(tl.int64) * (3 * HEAD_COUNT * HEAD_SIZE) + columns
    first = tl.load(pointers, mask) + tl.load(bias + columns, mask)
    second = tl.load(pointers + PAIR_COUNT, mask) + tl.load(bias + columns + PAIR_COUNT, mask)
    cosines = tl.load(cos + nodes * (2 * PAIR_COUNT) + pairs, mask)
    sines = tl.load(sin + nodes * (2 * PAIR_COUNT) + pairs, mask)
    tl.store(pointers, first * cosines - second * sines, mask)
    tl.store(pointers + PAIR_COUNT, second * cosines + first * sines, mask)


def rotate_in_place(qkv: Tensor, bias: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Add `bias` to the first `rotary_size` columns of each query and key, and rotate them.

    Args:
        qkv: Contiguous fp32 [nodes, heads, 3, head_size].
        bias: [heads, 3, head_size].
        cos: [nodes, rotary_size], whose two halves are equal.
        sin: As `cos`.
    """
    node_count, head_count, _, head_size = qkv.shape
    pair_count = cos.shape[1] // 2
    block_pairs = triton.next_power_of_2(pair_count)
    block_vectors = max(1, _ELEMENTS_PER_PROGRAM // block_pairs)
    vector_count = 2 * node_count * head_count
    _rotary_kernel[(triton.cdiv(vector_count, block_vectors),)](
        qkv, bias, cos, sin, vector_count, head_count, head_size, pair_count, block_vectors, block_pairs
    )

"""Attention over a prefix tree in one kernel, which gathers each block's keys as it goes.

Queries and keys are split into high and low fp16 terms, so that three tensor-core matmuls give logits with 22
significant bits. Pythia's attention logits are too large for fewer.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fairdyn.batching.blocks import find_key_nodes
from fairdyn.batching.packing import Tree
from fairdyn.models.backend import UnsupportedModelError


class TileConfig(NamedTuple):
    query_count: int
    key_count: int
    num_warps: int


# By head size, rounded up to a power of two.
TILE_CONFIGS = {
    16: TileConfig(64, 32, 4),
    32: TileConfig(64, 32, 4),
    64: TileConfig(64, 32, 4),
    128: TileConfig(64, 32, 4),
    256: TileConfig(16, 16, 4),
}


@triton.jit
def _split_fp16(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit(do_not_specialize=["node_count"])
def attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    key_nodes: tl.tensor,
    key_subtree_ends: tl.tensor,
    key_offsets: tl.tensor,
    node_count: tl.tensor,
    scale: tl.tensor,
    query_head_stride: tl.tensor,
    query_node_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_node_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_node_stride: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    SPLIT_VALUES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """One program computes one head's output for BLOCK_QUERIES consecutive nodes."""
    block = tl.program_id(0) // HEAD_COUNT
    head = (tl.program_id(0) % HEAD_COUNT).to(tl.int64)
    nodes = block * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    column_mask = columns < HEAD_SIZE
    query_mask = (nodes < node_count) & column_mask
    query_pointers = query + head * query_head_stride + nodes.to(tl.int64) * query_node_stride + columns
    queries = tl.load(query_pointers, query_mask, 0.0)
    if HAS_BIAS:
        query_bias = tl.load(bias + head * 3 * HEAD_SIZE + columns, column_mask, 0.0)
        queries += tl.where(columns >= ROTARY_SIZE, query_bias, 0.0)
    query_high, query_low = _split_fp16(queries)
    key_pointers = key + head // GROUP_SIZE * key_head_stride + columns
    value_pointers = value + head // GROUP_SIZE * value_head_stride + columns

    running_max = tl.full([BLOCK_QUERIES], -1e30, tl.float32)
    normalizer = tl.zeros([BLOCK_QUERIES], tl.float32)
    accumulator = tl.zeros([BLOCK_QUERIES, BLOCK_WIDTH], tl.float32)
    start, stop = tl.load(key_offsets + block), tl.load(key_offsets + block + 1)
    while start < stop:
        slots = start + tl.arange(0, BLOCK_KEYS)
        others = tl.load(key_nodes + slots)
        subtree_ends = tl.load(key_subtree_ends + slots)
        keys = tl.load(key_pointers + others[:, None].to(tl.int64) * key_node_stride, column_mask, 0.0)
        values = tl.load(value_pointers + others[:, None].to(tl.int64) * value_node_stride, column_mask, 0.0)
        key_high, key_low = _split_fp16(keys)
        logits = tl.dot(query_low, tl.trans(key_high))
        logits = tl.dot(query_high, tl.trans(key_low), logits)
        logits = tl.dot(query_high, tl.trans(key_high), logits)
        is_visible = (others[None, :] <= nodes) & (nodes < subtree_ends[None, :])
        logits = tl.where(is_visible, logits * scale, float("-inf"))
        new_max = tl.maximum(tl.max(logits, 1), running_max)
        rescale = tl.exp(running_max - new_max)
        weights = tl.exp(logits - new_max[:, None])
        normalizer = normalizer * rescale + tl.sum(weights, 1)
        accumulator *= rescale[:, None]
        weight_high, weight_low = _split_fp16(weights)
        value_high, value_low = _split_fp16(values)
        if SPLIT_VALUES:
            accumulator = tl.dot(weight_low, value_high, accumulator)
            accumulator = tl.dot(weight_high, value_low, accumulator)
        accumulator = tl.dot(weight_high, value_high, accumulator)
        running_max = new_max
        start += BLOCK_KEYS
    outputs = accumulator * (1.0 / tl.where(nodes < node_count, normalizer[:, None], 1.0))
    if HAS_BIAS:
        outputs += tl.load(bias + (head * 3 + 2) * HEAD_SIZE + columns, column_mask, 0.0)
    tl.store(output + (nodes.to(tl.int64) * HEAD_COUNT + head) * HEAD_SIZE + columns, outputs, query_mask)


@cache
def _get_key_list_builder(query_count: int, key_count: int) -> Callable[[Tree], list[np.ndarray]]:
    def build_key_lists(tree: Tree) -> list[np.ndarray]:
        """Return all blocks' keys in whole tiles, their subtree ends (0 for padding), and each block's offset."""
        starts = range(0, len(tree.tokens), query_count)
        key_lists = [find_key_nodes(tree.subtree_ends, start, start + query_count) for start in starts]
        offsets = np.cumsum([0, *(triton.cdiv(len(keys), key_count) * key_count for keys in key_lists)], dtype=np.int32)
        nodes, subtree_ends = np.zeros(offsets[-1], np.int32), np.zeros(offsets[-1], np.int32)
        for offset, keys in zip(offsets, key_lists):
            nodes[offset : offset + len(keys)] = keys
            subtree_ends[offset : offset + len(keys)] = tree.subtree_ends[keys]
        return [nodes, subtree_ends, offsets]

    return build_key_lists


def attend_over_tree(
    tree: Tree,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    value_dtype: torch.dtype,
    output_dtype: torch.dtype,
    qkv_bias: Tensor | None = None,
    rotary_size: int = 0,
) -> Tensor:
    """Return the attention output [nodes, heads, head_size].

    Args:
        tree: Defines which nodes are visible from which.
        query: fp32 [heads, nodes, head_size].
        key: fp32 [key_heads, nodes, head_size], where `key_heads` divides `heads`.
        value: As `key`.
        scale: The factor of the logits. The default is `head_size ** -0.5`.
        value_dtype: With fp16, values and attention weights are rounded to it. Otherwise they are split too.
        output_dtype: The dtype in which the fp32 result is stored.
        qkv_bias: Biases [heads, 3, head_size] that the inputs do not include yet. The keys' bias shifts all logits of
            a query equally, and is not read.
        rotary_size: The number of leading columns of `query` and `key` that include their bias already.
    """
    head_count, node_count, head_size = query.shape
    block_width = max(16, triton.next_power_of_2(head_size))
    if block_width not in TILE_CONFIGS or not key.shape == value.shape == (len(key), node_count, head_size):
        raise UnsupportedModelError
    tiles = TILE_CONFIGS[block_width]
    query, key, value = (states if states.stride(2) == 1 else states.contiguous() for states in (query, key, value))
    output = query.new_empty(node_count, head_count, head_size, dtype=output_dtype)
    key_lists = tree.get_tensors(_get_key_list_builder(tiles.query_count, tiles.key_count), query.device)
    with torch.cuda.device_of(query):
        attention_kernel[(triton.cdiv(node_count, tiles.query_count) * head_count,)](
            query,
            key,
            value,
            query if qkv_bias is None else qkv_bias,
            output,
            *key_lists,
            node_count,
            head_size**-0.5 if scale is None else scale,
            *query.stride()[:2],
            *key.stride()[:2],
            *value.stride()[:2],
            HEAD_COUNT=head_count,
            GROUP_SIZE=head_count // len(key),
            HEAD_SIZE=head_size,
            ROTARY_SIZE=rotary_size,
            HAS_BIAS=qkv_bias is not None,
            SPLIT_VALUES=value_dtype is not torch.float16,
            BLOCK_WIDTH=block_width,
            BLOCK_QUERIES=tiles.query_count,
            BLOCK_KEYS=tiles.key_count,
            num_warps=tiles.num_warps,
        )
    return output

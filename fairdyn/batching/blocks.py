"""A prefix tree cut into blocks of consecutive nodes, so that attention never spans the whole tree.

In depth-first order, a block attends only to itself and to the ancestors of its first node.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_MIN_BLOCK_SIZE = 32
_MAX_BLOCK_SIZE = 256
_ANCESTOR_COST = 4  # of one repeated ancestor, in units of one more query in the block


class Blocks(NamedTuple):
    """Blocks grouped by size, so that one attention call serves a group.

    Attributes:
        groups: For each group, its query nodes [blocks, queries], padded with the last node, and its key nodes
            [blocks, keys], padded with -1.
        output_indices: The index of each node among the queries of all groups, concatenated.
    """

    groups: list[tuple[np.ndarray, np.ndarray]]
    output_indices: np.ndarray


def find_key_nodes(subtree_ends: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return the nodes that are visible from at least one node in [start, stop)."""
    return np.flatnonzero(subtree_ends[:stop] > start)


def split_into_blocks(depths: np.ndarray, subtree_ends: np.ndarray) -> Blocks:
    """Cut a tree, given each node's depth and the end of its subtree in depth-first order."""
    # Large trees go to GPUs, where a call costs more than padding.
    granularity = 16 if len(depths) < 4096 else 64
    blocks_by_size = defaultdict(list)
    for nodes in _find_block_ranges(depths):
        keys = find_key_nodes(subtree_ends, nodes.start, nodes.stop)
        blocks_by_size[(len(nodes) - 1) // granularity, (len(keys) - 1) // granularity].append((nodes, keys))

    groups = []
    output_indices = np.empty(len(depths), np.int32)
    output_offset = 0
    for blocks in blocks_by_size.values():
        query_count = max(len(nodes) for nodes, _ in blocks)
        key_count = max(len(keys) for _, keys in blocks)
        query_nodes = np.empty((len(blocks), query_count), np.int32)
        key_nodes = np.full((len(blocks), key_count), -1, np.int32)
        for row, (nodes, keys) in enumerate(blocks):
            query_nodes[row] = np.minimum(nodes.start + np.arange(query_count), nodes[-1])
            key_nodes[row, : len(keys)] = keys
            output_indices[nodes.start : nodes.stop] = output_offset + np.arange(len(nodes))
            output_offset += query_count
        groups.append((query_nodes, key_nodes))
    return Blocks(groups, output_indices)


def _find_block_ranges(depths: np.ndarray) -> Iterator[range]:
    """Prefer short blocks that start near the root, since each block gathers its own copy of its ancestors."""
    padded_depths = np.r_[depths, 0]
    start = 0
    while start < len(depths):
        min_size = int(np.clip(depths[start], _MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE))
        earliest_stop = min(start + min_size, len(depths))
        next_depths = padded_depths[earliest_stop : start + _MAX_BLOCK_SIZE + 1]
        costs = _ANCESTOR_COST * next_depths + np.arange(len(next_depths))
        stop = earliest_stop + int(costs.argmin())
        yield range(start, stop)
        start = stop

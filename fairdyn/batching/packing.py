"""Requests as prefix trees, so that each shared prefix is computed once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fairdyn.batching.blocks import Blocks, split_into_blocks
from fairdyn.batching.device_cache import DeviceCache
from fairdyn.batching.encoding import Encoded
from fairdyn.batching.targets import Targets, TargetsBuilder


@dataclass(eq=False)
class Tree(DeviceCache):
    """The input of one forward pass, with nodes in depth-first order.

    Attributes:
        tokens: The token of each node.
        positions: The depth of each node, which is its position in its sequences.
        subtree_ends: Node `k` is visible from node `q` when `k <= q < subtree_ends[k]`.
        scored_nodes: The nodes whose next-token distribution is needed.
    """

    tokens: np.ndarray
    positions: np.ndarray
    subtree_ends: np.ndarray
    scored_nodes: np.ndarray

    @cached_property
    def blocks(self) -> Blocks:
        return split_into_blocks(self.positions, self.subtree_ends)


@dataclass
class Pack:
    """Trees that share one pass of the head, whose matmul needs many rows to run at full speed."""

    trees: list[Tree]
    targets: Targets


class _TreeBuilder:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.subtree_ends: list[int] = []
        self.path: list[int] = []  # the nodes from the root to the last one added
        self.row_by_node: dict[int, int] = {}

    def add_branch(self, shared_count: int, tokens: list[int]) -> None:
        """Leave the current path after `shared_count` nodes and continue with `tokens`."""
        node_count = len(self.tokens)
        for node in self.path[shared_count:]:
            self.subtree_ends[node] = node_count
        self.path[shared_count:] = range(node_count, node_count + len(tokens))
        self.tokens += tokens
        self.positions += range(shared_count, shared_count + len(tokens))
        self.subtree_ends += [0] * len(tokens)

    def mark_scored(self, start: int, stop: int) -> list[int]:
        """Mark the path's nodes at positions [start, stop) as scored, and return their rows."""
        return [self.row_by_node.setdefault(node, len(self.row_by_node)) for node in self.path[start:stop]]

    def build(self) -> Tree:
        self.add_branch(0, [])
        columns = self.tokens, self.positions, self.subtree_ends, list(self.row_by_node)
        return Tree(*(np.array(column, np.int32) for column in columns))


def pack_requests(encoded: Encoded, batch_tokens: int) -> list[Pack]:
    """Arrange `encoded` into trees of at most `batch_tokens` nodes, unless a single request is longer."""
    packs: list[Pack] = []
    trees: list[Tree] = []
    tree = _TreeBuilder()
    targets = TargetsBuilder()
    row_offset = 0
    previous_inputs = np.zeros(0)
    for request in sorted(range(len(encoded)), key=encoded.sequences.__getitem__):
        sequence = encoded.get_tokens(request)
        inputs = sequence[:-1]
        shared_count = _count_shared_tokens(inputs, previous_inputs)
        new_count = len(inputs) - shared_count
        # Closing a tree repeats the shared prefix, which must not cost more than a new tree holds.
        capacity = max(batch_tokens, 2 * shared_count)
        if tree.tokens and new_count and len(tree.tokens) + new_count > capacity:
            trees.append(tree.build())
            row_offset += len(tree.row_by_node)
            tree, shared_count = _TreeBuilder(), 0
            if row_offset >= batch_tokens:
                packs.append(Pack(trees, targets.build()))
                trees, targets, row_offset = [], TargetsBuilder(), 0
        if shared_count < len(inputs):
            tree.add_branch(shared_count, inputs[shared_count:].tolist())
            previous_inputs = inputs
        scored_count = int(encoded.scored[request])
        rows = tree.mark_scored(len(inputs) - scored_count, len(inputs))
        targets.add_request(request, [row_offset + row for row in rows], sequence[-scored_count:].tolist())
    if tree.tokens:
        packs.append(Pack([*trees, tree.build()], targets.build()))
    return packs


def _count_shared_tokens(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length

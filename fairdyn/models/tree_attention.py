"""Attention over a prefix tree, as an attention function that transformers models can call."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from fairdyn.batching.packing import Tree
from fairdyn.models.backend import UnsupportedModelError

TREE_ATTENTION = "fairdyn_tree"
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")


@dataclass
class TreeAttention:
    """The attention of one forward pass. It counts its calls, so that a layer which bypasses it is detected.

    Attributes:
        use_kernel: Whether the Triton kernel computes it.
        value_dtype: The dtype to which the kernel may round values and attention weights.
    """

    tree: Tree
    use_kernel: bool
    value_dtype: torch.dtype = torch.float32
    call_count: int = 0
    _groups: dict[torch.device, list[tuple[Tensor, Tensor, Tensor]]] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Map fp32 inputs [heads, nodes, head_size] to the fp32 output [nodes, heads, head_size]."""
        self.call_count += 1
        if self.use_kernel:
            from fairdyn.models.kernels.attention import attend_over_tree

            return attend_over_tree(self.tree, query, key, value, scale, self.value_dtype, torch.float32)
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        outputs = []
        for query_nodes, key_nodes, mask in self._get_groups(query.device):
            block_outputs = scaled_dot_product_attention(
                _gather_blocks(query, query_nodes),
                _gather_blocks(key, key_nodes),
                _gather_blocks(value, key_nodes),
                mask,
                scale=scale,
                enable_gqa=len(query) != len(key),
            )
            outputs.append(block_outputs.transpose(1, 2).flatten(0, 1))
        output_indices = self.tree.get_tensors(_build_block_arrays, query.device)[1]
        return torch.cat(outputs).index_select(0, output_indices)

    def _get_groups(self, device: torch.device) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the query nodes, key nodes and additive mask of each group of blocks, built once for all layers."""
        if device not in self._groups:
            subtree_ends, _, *nodes = self.tree.get_tensors(_build_block_arrays, device)
            self._groups[device] = []
            for query_nodes, key_nodes in zip(nodes[::2], nodes[1::2]):
                queries, keys = query_nodes[:, None, :, None], key_nodes[:, None, None, :]
                is_visible = (keys >= 0) & (keys <= queries) & (queries < subtree_ends[keys])
                mask = torch.where(is_visible, 0.0, -torch.inf)
                self._groups[device].append((query_nodes, key_nodes.clamp_min(0), mask))
        return self._groups[device]


def _build_block_arrays(tree: Tree) -> list[np.ndarray]:
    return [tree.subtree_ends, tree.blocks.output_indices, *(nodes for group in tree.blocks.groups for nodes in group)]


def _gather_blocks(states: Tensor, nodes: Tensor) -> Tensor:
    """Gather `nodes` [blocks, size] from `states` [heads, nodes, head_size] into [blocks, heads, size, head_size]."""
    return states.index_select(1, nodes.flatten()).unflatten(1, nodes.shape).transpose(0, 1)


def _forward_tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    tree_attention: TreeAttention | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    has_unsupported_option = any(options.get(name) is not None for name in _UNSUPPORTED_OPTIONS)
    if tree_attention is None or attention_mask is not None or has_unsupported_option:
        raise UnsupportedModelError
    return tree_attention.attend(query[0], key[0], value[0], scaling)[None], None


AttentionInterface.register(TREE_ATTENTION, _forward_tree_attention)

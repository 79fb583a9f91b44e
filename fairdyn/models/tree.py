"""The base of the backends that run prefix trees and then a prepared head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fairdyn.batching.encoding import Encoded
from fairdyn.batching.packing import Tree, pack_requests
from fairdyn.batching.targets import Targets
from fairdyn.models import compat
from fairdyn.models.backend import HiddenTransform, PassContext
from fairdyn.models.head import Head, build_head
from fairdyn.models.reduction import TargetScores


def find_max_tree_depth(model: PreTrainedModel, context_length: int) -> int:
    """Return the longest input that the architecture lets through a prefix tree, or 0 if there is none."""
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or ())
    if (
        not compat.supports_custom_attention(model)
        or type(model.get_output_embeddings()) is not nn.Linear
        or layer_types - {"full_attention", "sliding_attention"}
        or any(isinstance(module, nn.Conv1d) for module in model.modules())
        or getattr(config, "final_logit_softcapping", None)
    ):
        return 0
    # Inside its window, sliding attention is ordinary attention.
    return min(context_length, getattr(config, "sliding_window", None) or context_length)


def build_tree_arrays(tree: Tree) -> list[np.ndarray]:
    """Return tokens, positions, scored nodes, one node for each distinct token, and each node's index among those."""
    _, distinct_nodes, distinct_indices = np.unique(tree.tokens, return_index=True, return_inverse=True)
    arrays = tree.tokens, tree.positions, tree.scored_nodes, distinct_nodes, distinct_indices
    return [array.astype(np.int64) for array in arrays]


class TreeBackend(ABC):
    """Runs packs of trees. A subclass computes one tree's hidden states."""

    name: str
    kernels: tuple[str, ...]

    def __init__(self, model: PreTrainedModel, real_token_count: int, max_length: int) -> None:
        self.max_length = max_length
        self._model = model
        self._real_token_count = real_token_count
        self._head: Head | None = None
        self._is_stale = True

    @abstractmethod
    def _forward_tree(self, tree: Tree) -> Tensor:
        """Return the last hidden state [rows, hidden_size] of the tree's scored nodes. Called from several threads."""

    def _install(self) -> AbstractContextManager[object]:
        """Return the context in which `_forward_tree` may be called."""
        return nullcontext()

    def _refresh_weights(self) -> None:
        layer = self._model.get_output_embeddings()
        self._head = self._head or build_head(layer, self._real_token_count, use_kernel="head" in self.kernels)
        self._head.refresh_weights()

    def invalidate_weights(self) -> None:
        self._is_stale = True

    def release_buffers(self) -> None:
        self._head = None
        self._is_stale = True

    def compute_hidden_states(self, encoded: Encoded, context: PassContext) -> list[tuple[Targets, Tensor]]:
        return self._map_packs(encoded, context, lambda _, hidden: hidden)

    def score_targets(
        self, encoded: Encoded, transforms: Sequence[HiddenTransform], context: PassContext
    ) -> list[tuple[Targets, list[TargetScores]]]:
        def apply_head(targets: Targets, hidden: Tensor) -> list[TargetScores]:
            assert self._head is not None
            inputs = (transform(hidden) if transform else hidden for transform in transforms)
            return [self._head.score_targets(states, targets) for states in inputs]

        return self._map_packs(encoded, context, apply_head)

    def _map_packs[T](
        self, encoded: Encoded, context: PassContext, function: Callable[[Targets, Tensor], T]
    ) -> list[tuple[Targets, T]]:
        """Apply `function` to each pack's targets and hidden states."""
        if self._is_stale:
            self._refresh_weights()
            self._is_stale = False
        head_device = self._model.get_output_embeddings().weight.device
        packs = encoded.get_plan(("packs", context.batch_tokens), lambda: pack_requests(encoded, context.batch_tokens))

        def forward(tree: Tree) -> Tensor:
            context.on_batch()
            return self._forward_tree(tree).to(head_device)

        results = []
        with self._install():
            for group in batched(packs, context.pool.worker_count):
                states = iter(context.pool.map(forward, [tree for pack in group for tree in pack.trees]))
                inputs = [(pack.targets, torch.cat([next(states) for _ in pack.trees])) for pack in group]
                results += context.pool.map(lambda pair: (pair[0], function(*pair)), inputs)
        return results

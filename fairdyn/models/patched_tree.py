"""Prefix trees through a transformers model whose attention, activations and outer layers are patched."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import GELUActivation, NewGELUActivation

from fairdyn.batching.packing import Tree
from fairdyn.models import compat
from fairdyn.models.backend import UnsupportedModelError
from fairdyn.models.matmuls import Matmul
from fairdyn.models.patching import patch_attribute
from fairdyn.models.structure import find_layer_linears, find_layers, get_input_device
from fairdyn.models.tree import TreeBackend, build_tree_arrays
from fairdyn.models.tree_attention import TREE_ATTENTION, TreeAttention

_ATTENTION_NAMES = ("attention", "attn", "self_attn")
_INPUT_PROJECTIONS = ("query_key_value", "qkv_proj", "q_proj", "k_proj", "v_proj")
_OUTPUT_PROJECTIONS = ("dense", "o_proj", "out_proj", "c_proj")
_GELU_APPROXIMATIONS = {GELUActivation: "none", NewGELUActivation: "tanh"}
_MAX_SCORED_SHARE = 0.75  # above this, selecting the scored nodes saves nothing


class PatchedTreeBackend(TreeBackend):
    """Serves any architecture that uses transformers' attention interface."""

    def __init__(self, model: PreTrainedModel, real_token_count: int, max_length: int, use_kernels: bool) -> None:
        super().__init__(model, real_token_count, max_length)
        self.name = "tree+triton" if use_kernels else "tree"
        self.kernels = ("head", "attention") if use_kernels else ()
        self._thread_state = threading.local()
        self._value_dtype = torch.float32

    @contextmanager
    def _install(self) -> Iterator[None]:
        forwards = (module.forward for _, module in find_layer_linears(self._model))
        is_fp16 = any(isinstance(forward, Matmul) and forward.input_dtype is torch.float16 for forward in forwards)
        self._value_dtype = torch.float16 if is_fp16 else torch.float32
        with ExitStack() as stack:
            stack.enter_context(compat.override_attention(self._model.config, TREE_ATTENTION))
            for module, shortcut in self._find_shortcuts().items():
                stack.enter_context(patch_attribute(module, "forward", partial(shortcut, module.forward)))
            for module in self._model.base_model.modules():
                if approximation := _GELU_APPROXIMATIONS.get(type(module)):
                    in_place_gelu = partial(torch.ops.aten.gelu_, approximate=approximation)
                    stack.enter_context(patch_attribute(module, "forward", in_place_gelu))
            yield

    def _find_shortcuts(self) -> dict[nn.Module, Callable[..., Tensor]]:
        """Return the position-wise modules that need not run on every node, each with the wrapper to use."""
        layers = find_layers(self._model)
        if not layers:
            return {}
        # Nothing reads the last layer's output at unscored nodes.
        last_modules = _find_submodules(layers[-1], _OUTPUT_PROJECTIONS, include_mlp=True)
        shortcuts: dict[nn.Module, Callable[..., Tensor]] = dict.fromkeys(last_modules, self._forward_scored_nodes)
        # With rotary positions, the input of the first layer, and of its parallel MLP, depends on the token alone.
        if getattr(self._model.config, "rope_parameters", None):
            is_parallel = getattr(self._model.config, "use_parallel_residual", False)
            first_modules = _find_submodules(layers[0], _INPUT_PROJECTIONS, include_mlp=is_parallel)
            shortcuts |= dict.fromkeys(first_modules, self._forward_distinct_tokens)
        return shortcuts

    def _forward_distinct_tokens(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        *_, distinct_nodes, distinct_indices = self._thread_state.tree.get_tensors(build_tree_arrays, hidden.device)
        outputs = forward(hidden[0].index_select(0, distinct_nodes)[None])
        return outputs[0].index_select(0, distinct_indices)[None]

    def _forward_scored_nodes(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Run a position-wise module on the scored nodes alone. The other nodes get zeros."""
        scored_nodes = self._thread_state.tree.get_tensors(build_tree_arrays, hidden.device)[2]
        if len(scored_nodes) >= _MAX_SCORED_SHARE * hidden.shape[-2]:
            return forward(hidden)
        outputs = forward(hidden.index_select(-2, scored_nodes))
        if not isinstance(outputs, Tensor):
            raise UnsupportedModelError
        return outputs.new_zeros(*hidden.shape[:-1], outputs.shape[-1]).index_copy_(-2, scored_nodes, outputs)

    def _forward_tree(self, tree: Tree) -> Tensor:
        self._thread_state.tree = tree
        tokens, positions, *_ = tree.get_tensors(build_tree_arrays, get_input_device(self._model))
        attention = TreeAttention(tree, "attention" in self.kernels, self._value_dtype)
        outputs = self._model.base_model(
            input_ids=tokens[None], position_ids=positions[None], tree_attention=attention, use_cache=False
        )
        if attention.call_count != self._model.config.num_hidden_layers:
            raise UnsupportedModelError
        hidden = outputs[0][0]
        return hidden.index_select(0, tree.get_tensors(build_tree_arrays, hidden.device)[2])


def _find_submodules(layer: nn.Module, projections: tuple[str, ...], include_mlp: bool) -> list[nn.Module]:
    paths = {f"{attention}.{projection}" for attention in _ATTENTION_NAMES for projection in projections}
    if include_mlp:
        paths.add("mlp")
    return [module for path, module in layer.named_modules() if path in paths]

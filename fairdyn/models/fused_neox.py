"""Pythia's forward pass on a GPU, written so that activations cross memory as few times as possible."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from fairdyn.batching.packing import Tree
from fairdyn.models.matmuls import Matmul
from fairdyn.models.structure import get_input_device
from fairdyn.models.tree import TreeBackend, build_tree_arrays

if TYPE_CHECKING:
    from transformers import GPTNeoXLayer

_PYTHIA_SETTINGS = {
    "model_type": "gpt_neox",
    "use_parallel_residual": True,
    "hidden_act": "gelu",
    "attention_bias": True,
}


def is_fusable(model: PreTrainedModel) -> bool:
    """Return whether the model has Pythia's layers, with no wrapped or quantized module in them."""
    if any(getattr(model.config, name, None) != value for name, value in _PYTHIA_SETTINGS.items()):
        return False
    return all(type(module) is nn.Linear for layer in model.base_model.layers for module in _get_linears(layer))


def _get_linears(layer: GPTNeoXLayer) -> list[nn.Linear]:
    return [layer.attention.query_key_value, layer.attention.dense, layer.mlp.dense_h_to_4h, layer.mlp.dense_4h_to_h]


class _LayerConstants(NamedTuple):
    residual_offset: Tensor  # the sum of the earlier layers' output biases, which the stored residual omits
    up_bias: Tensor  # in fp16


class FusedNeoxBackend(TreeBackend):
    """Bypasses the model's modules, so it does not run their hooks.

    The two output projections accumulate into the fp32 residual inside their matmuls. Their biases are summed once for
    each checkpoint, and added where the residual is read.
    """

    name = "fused-neox"
    kernels: tuple[str, ...] = ("head", "attention", "layer")

    def __init__(self, model: PreTrainedModel, real_token_count: int, max_length: int) -> None:
        super().__init__(model, real_token_count, max_length)
        self._layers = list(model.base_model.layers)
        self._constants = [
            _LayerConstants(torch.zeros_like(down.bias), torch.empty_like(up.bias, dtype=torch.float16))
            for _, _, up, down in map(_get_linears, self._layers)
        ]
        self._final_offset = torch.zeros_like(model.base_model.final_layer_norm.weight)

    def _refresh_weights(self) -> None:
        super()._refresh_weights()
        next_offsets = [constants.residual_offset for constants in self._constants[1:]] + [self._final_offset]
        for layer, constants, next_offset in zip(self._layers, self._constants, next_offsets):
            _, output, up, down = _get_linears(layer)
            next_offset.copy_(constants.residual_offset + output.bias + down.bias)
            constants.up_bias.copy_(up.bias)

    def _forward_tree(self, tree: Tree) -> Tensor:
        base_model = self._model.base_model
        tokens, positions, _, distinct_nodes, _ = tree.get_tensors(build_tree_arrays, get_input_device(self._model))
        residual = self._model.get_input_embeddings()(tokens[distinct_nodes])
        cos, sin = (table[0].contiguous() for table in base_model.rotary_emb(residual, positions[None]))
        for index, constants in enumerate(self._constants):
            device = constants.residual_offset.device
            residual, cos, sin = residual.to(device), cos.to(device), sin.to(device)
            with torch.cuda.device_of(residual):
                residual = self._forward_layer(index, tree, residual, cos, sin)
        return base_model.final_layer_norm(residual.to(self._final_offset.device) + self._final_offset)

    def _forward_layer(self, index: int, tree: Tree, residual: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Update `residual` in place where possible.

        The first layer receives one row for each distinct token, and the last returns one for each scored node.
        """
        from fairdyn.models.kernels.attention import attend_over_tree
        from fairdyn.models.kernels.layer_norm import apply_two_layer_norms
        from fairdyn.models.kernels.rotary import rotate_in_place

        layer, constants = self._layers[index], self._constants[index]
        is_first, is_last = index == 0, index == len(self._layers) - 1
        _, _, scored_nodes, _, distinct_indices = tree.get_tensors(build_tree_arrays, residual.device)
        qkv_proj, output_proj, up_proj, down_proj = map(_get_matmul, _get_linears(layer))
        attention_input, mlp_input = apply_two_layer_norms(
            residual,
            constants.residual_offset,
            (layer.input_layernorm, layer.post_attention_layernorm),
            (qkv_proj.input_dtype, up_proj.input_dtype),
        )
        qkv = qkv_proj.multiply(attention_input)
        if is_last:
            rows = distinct_indices[scored_nodes] if is_first else scored_nodes
            residual, mlp_input = residual[rows], mlp_input[rows]
        down_proj.accumulate(_compute_activations(up_proj, mlp_input, constants.up_bias), residual)
        if is_first:
            qkv = qkv[distinct_indices]
            residual = residual if is_last else residual[distinct_indices]

        head_size = layer.attention.head_size
        qkv, qkv_bias = qkv.view(len(qkv), -1, 3, head_size), qkv_proj.module.bias.view(-1, 3, head_size)
        rotate_in_place(qkv, qkv_bias, cos, sin)
        query, key, value = qkv.permute(2, 1, 0, 3)
        dtype = output_proj.input_dtype
        attended = attend_over_tree(
            tree, query, key, value, layer.attention.scaling, dtype, dtype, qkv_bias, rotary_size=cos.shape[1]
        ).flatten(1)
        output_proj.accumulate(attended[scored_nodes] if is_last else attended, residual)
        return residual


def _get_matmul(module: nn.Linear) -> Matmul:
    assert isinstance(module.forward, Matmul), "the model's matmuls are not installed"
    return module.forward


def _compute_activations(up_proj: Matmul, inputs: Tensor, half_bias: Tensor) -> Tensor:
    """Return the MLP's GELU output, in the dtype of `inputs`."""
    if inputs.dtype is torch.float16:
        return torch.ops.aten.gelu_(linear(inputs, up_proj.get_half_weight(), half_bias))
    return torch.ops.aten.gelu_(up_proj(inputs)).to(inputs.dtype)

"""Folding an eraser into a model's weights, so that plain transformers computes the erased logits."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fairdyn.core.errors import InputError
from fairdyn.debiasing.erasure import Eraser

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def check_foldable(model: PreTrainedModel, label: str) -> None:
    """Raise `InputError` if the architecture of `model` has no parameters for the offset of an affine map."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        reason = f"its output layer is a {type(head).__name__}, not a linear map"
    elif head.bias is None and _find_final_layer_norm(model) is None:
        reason = (
            "the method projects around the mean state, which adds a constant to the logits, and this architecture "
            "has neither a bias in its output layer nor a LayerNorm with a bias directly before it (RMSNorm has none)"
        )
    else:
        return
    raise InputError(
        f"a {model.config.model_type} model cannot hold {label}: {reason}. "
        "`fairdyn run` still scores it, and hard_debias can be exported"
    )


@torch.no_grad()
def fold_eraser(model: PreTrainedModel, eraser: Eraser) -> None:
    """Rewrite the head of `model`, which must pass `check_foldable`, to apply `eraser` to its input.

    A tied head gets its own weights. Without a bias in the head, the final LayerNorm is rewritten as well.
    """
    head = model.get_output_embeddings()
    layer_norm = _find_final_layer_norm(model) if head.bias is None else None
    weight = head.weight.double()
    if layer_norm is not None:
        # This shifts all logits of a position equally. It removes their common offset, about 1e3 in small Pythias.
        weight = weight - weight.mean(0)
    mean, readout, update = (tensor.to(weight) for tensor in (eraser.mean, eraser.readout, eraser.update))
    logit_updates = weight @ update
    weight = weight - logit_updates @ readout.T
    bias = logit_updates @ (mean @ readout)
    if layer_norm is None:
        head.bias += bias.to(head.bias.dtype)
    else:
        weight = _absorb_bias(weight, bias, layer_norm)
    head.weight = nn.Parameter(weight.to(head.weight.dtype), requires_grad=False)
    model.config.tie_word_embeddings = False


def _absorb_bias(weight: Tensor, bias: Tensor, layer_norm: nn.LayerNorm) -> Tensor:
    """Return head weights without a bias that give the logits `weight @ layer_norm(x) + bias`.

    A normalized vector n sums to 0. With unit scale and unit shift, the layer outputs n + 1, whose mean is always 1.
    So a row that sums to 0 reads n, and adding b / hidden_size to each of its entries adds b to the logit.
    """
    bias = bias + weight @ layer_norm.bias.to(weight)
    weight = weight * layer_norm.weight.to(weight)
    layer_norm.weight.fill_(1)
    layer_norm.bias.fill_(1)
    return weight - weight.mean(1, keepdim=True) + bias[:, None] / weight.shape[1]


@torch.no_grad()
def _find_final_layer_norm(model: PreTrainedModel) -> nn.LayerNorm | None:
    """Return the LayerNorm with a bias whose output is the input of the head, found by tracing one token."""
    outputs: list[tuple[nn.LayerNorm, Tensor]] = []
    head_inputs: list[Tensor] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if type(module) is nn.LayerNorm and module.bias is not None:
                hook = module.register_forward_hook(lambda layer, _, output: outputs.append((layer, output.clone())))
                hooks.enter_context(hook)
        head = model.get_output_embeddings()
        hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])))
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
    if not outputs or not head_inputs:
        return None
    layer_norm, output = outputs[-1]
    return layer_norm if torch.equal(output.flatten(), head_inputs[0].flatten()) else None

"""int8 and nf4 layers. bitsandbytes is imported on use, because importing it can contact the Hub."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fairdyn.core.errors import InputError
from fairdyn.models.structure import find_layer_linears


def replace_with_quantized(model: PreTrainedModel, precision: str) -> None:
    """Replace the layers' linear maps with empty quantized ones."""
    import bitsandbytes as bnb

    for name, original in list(find_layer_linears(model)):
        if not isinstance(original, nn.Linear):
            raise InputError(f"{precision} is not available for {model.config.model_type} models")
        shape = original.in_features, original.out_features, original.bias is not None
        with torch.device("meta"):
            if precision == "int8":
                # With a threshold above 0, a score would depend on the other requests in its batch.
                quantized = bnb.nn.Linear8bitLt(*shape, has_fp16_weights=False, threshold=0.0)
            else:
                quantized = bnb.nn.Linear4bit(*shape, torch.float32, compress_statistics=False, quant_type="nf4")
        model.set_submodule(name, quantized)


def is_quantized(module: nn.Module) -> bool:
    return type(module).__name__ in ("Linear8bitLt", "Linear4bit")


def load_quantized_weight(module: nn.Linear, weight: Tensor) -> None:
    """Give a layer new parameters, since copying floats into the old ones would truncate them to zero."""
    import bitsandbytes as bnb

    device = module.weight.device
    weight = weight.float().cpu()  # bitsandbytes quantizes a parameter when it moves from the CPU to its device
    if isinstance(module, bnb.nn.Linear8bitLt):
        module.state.reset_grads()
        parameter = bnb.nn.Int8Params(weight, requires_grad=False, has_fp16_weights=False)
    else:
        parameter = bnb.nn.Params4bit(
            weight, requires_grad=False, compress_statistics=False, quant_type="nf4", module=module
        )
    module.weight = parameter.to(device)

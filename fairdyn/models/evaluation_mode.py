"""The torch settings under which a model is scored."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers import PreTrainedModel

from fairdyn.models.matmuls import HALF_DTYPES
from fairdyn.models.patching import patch_attribute
from fairdyn.models.structure import find_layer_linears


@contextmanager
def enter_evaluation_mode(model: PreTrainedModel, is_live: bool) -> Iterator[None]:
    """Disable gradients, autocast and TF32. A live model's mode, dtypes and random state are restored on exit."""
    is_on_gpu = model.device.type == "cuda"
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(model.device.type, enabled=False))
        if is_on_gpu:
            settings = torch.backends.cuda.matmul
            stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
            settings.fp32_precision = "ieee"
        if is_live:
            stack.enter_context(torch.random.fork_rng([model.device] if is_on_gpu else []))
            for module in model.modules():
                stack.enter_context(patch_attribute(module, "training", False))
            # A `Matmul` converts its own weight on use, so only the other parameters need an fp32 copy.
            linear_weights = {id(module.weight) for _, module in find_layer_linears(model)}
            for parameter in model.parameters():
                if parameter.dtype in HALF_DTYPES.values() and id(parameter) not in linear_weights:
                    stack.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = parameter.data.float()
        yield

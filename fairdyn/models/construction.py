"""Building an uninitialized model from a config, on one device or spread over several."""

from collections.abc import Mapping

import torch
from accelerate import dispatch_model, infer_auto_device_map, init_empty_weights
from accelerate.utils import get_balanced_memory
from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from fairdyn.core.precision import QUANTIZED, keeps_stored_dtype
from fairdyn.models import compat
from fairdyn.models.quantization import is_quantized, replace_with_quantized
from fairdyn.models.structure import find_layer_linears

SPREAD = "spread"


def build_model(auto_class: type[AutoModel], config: PreTrainedConfig, precision: str, device: str) -> PreTrainedModel:
    """Return a model with uninitialized weights. `device` is a torch device, or `spread` for all visible GPUs."""
    if device != SPREAD:
        return allocate_parameters(build_meta_model(auto_class, config, precision), {"": device})
    model = build_meta_model(auto_class, config, precision, config.dtype or torch.float16)
    return allocate_parameters(model, compute_device_map(model))


def build_meta_model(
    auto_class: type[AutoModel], config: PreTrainedConfig, precision: str, stored_dtype: torch.dtype = torch.float16
) -> PreTrainedModel:
    """Return the model with parameters on the meta device. Buffers, such as rotary frequencies, are real fp32.

    A model that keeps the checkpoint's dtype starts with `stored_dtype`, and is reallocated if a checkpoint differs.
    """
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    model.tie_weights()
    if precision in QUANTIZED:
        replace_with_quantized(model, precision)
    elif keeps_stored_dtype(precision, model.num_parameters()):
        for _, module in find_layer_linears(model):
            module.weight = nn.Parameter(torch.empty_like(module.weight, dtype=stored_dtype))
    return model.eval().requires_grad_(False)


def compute_device_map(model: PreTrainedModel, memory: dict[int, int] | None = None) -> dict[str, int]:
    """Assign whole layers to GPUs evenly. `memory` gives the bytes of each GPU, and defaults to what is free."""
    unsplittable = compat.get_unsplittable_classes(model)
    balanced_memory = get_balanced_memory(model, max_memory=memory, no_split_module_classes=unsplittable)
    device_map = infer_auto_device_map(model, max_memory=balanced_memory, no_split_module_classes=unsplittable)
    if not all(isinstance(device, int) for device in device_map.values()):
        raise torch.OutOfMemoryError("the model does not fit on this worker's GPUs")
    return dict(device_map)


def allocate_parameters(model: PreTrainedModel, device_map: Mapping[str, int | str]) -> PreTrainedModel:
    """Give each parameter uninitialized memory on the device that `device_map` names for its module."""
    allocated: dict[nn.Parameter, nn.Parameter] = {}  # tied weights share one entry, and so stay tied
    for path, module in model.named_modules():
        device = _find_device(path, device_map)
        for name, meta_parameter in list(module.named_parameters(recurse=False)):
            if meta_parameter not in allocated:
                shape = (0,) if is_quantized(module) and name == "weight" else meta_parameter.shape
                storage = torch.empty(shape, dtype=meta_parameter.dtype, device=device)
                allocated[meta_parameter] = nn.Parameter(storage, requires_grad=False)
            setattr(module, name, allocated[meta_parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    return dispatch_model(model, device_map) if len(set(device_map.values())) > 1 else model


def _find_device(path: str, device_map: Mapping[str, int | str]) -> torch.device:
    prefixes = [prefix for prefix in device_map if not prefix or f"{path}.".startswith(f"{prefix}.")]
    return torch.device(device_map[max(prefixes, key=len, default=next(iter(device_map)))])

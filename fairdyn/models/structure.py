"""Finding the parts of a transformers model."""

from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def find_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the transformer layers in order, or an empty list if they are not in one `ModuleList`."""
    for module in model.base_model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return list(module)
    return []


def find_layer_linears(model: PreTrainedModel) -> Iterator[tuple[str, nn.Linear | Conv1D]]:
    """Yield the name and module of each plain linear map in the base model, which excludes the head."""
    base_modules = {id(module) for module in model.base_model.modules()}
    for name, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D) and id(module) in base_modules:
            yield name, module


def get_input_device(model: PreTrainedModel) -> torch.device:
    return model.get_input_embeddings().weight.device

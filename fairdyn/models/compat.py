"""Every use of a private symbol of torch, transformers or accelerate. tests/unit/models/test_compat.py checks each."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import ModelOutput

from fairdyn.models.patching import patch_attribute


def has_cpu_bf16_units() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def supports_custom_attention(model: PreTrainedModel) -> bool:
    """Return whether `model` looks its attention function up in `transformers.AttentionInterface`."""
    return bool(model._supports_attention_backend)


def override_attention(config: PreTrainedConfig, implementation: str) -> AbstractContextManager[None]:
    """Select a registered attention function for the duration of the context."""
    if "_attn_implementation_internal" not in vars(config):
        raise AttributeError(f"{type(config).__name__} has no attribute _attn_implementation_internal")
    return patch_attribute(config, "_attn_implementation_internal", implementation)


def get_unsplittable_classes(model: PreTrainedModel) -> list[str]:
    """Return the names of the module classes that must stay on one device."""
    return list(model._no_split_modules)


def get_original_forward(model: PreTrainedModel) -> Callable[..., ModelOutput]:
    """Return the model's forward, without the autocast that accelerate wraps around it for training."""
    return getattr(model, "_original_forward", model.forward)


def rename_stored_keys(
    model: PreTrainedModel, stored_names: Iterable[str], model_tensors: Mapping[str, Tensor]
) -> dict[str, str] | None:
    """Map stored tensor names to names in memory by transformers' rules, or return None if tensors must be merged."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamed = {}
    for stored_name in stored_names:
        name, converter = rename_source_key(stored_name, renamings, converters, model.base_model_prefix, model_tensors)
        if converter is not None:
            return None
        keeps_name = name not in model_tensors and stored_name in model_tensors
        renamed[stored_name] = stored_name if keeps_name else name
    return renamed

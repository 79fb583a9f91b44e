"""Applying a saved PEFT adapter to a resident model, without writing to any tensor of the base."""

import dataclasses
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import cast

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftModel, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from fairdyn.core.adapter_config import check_adapter_config
from fairdyn.core.errors import CheckpointError

# Merging holds a second fp32 copy of the adapted layers: 4 GB at most, at this size.
MAX_MERGED_PARAMETERS = 1_100_000_000

_ADAPTER_NAME = "default"
_KEY_PREFIX = "base_model.model."

# When peft saves the embedding layers, it repeats their adapter tensors under these names, which it never loads.
_DUPLICATE_KEY = re.compile(r"\.(modules_to_save\.(weight|bias)|token_adapter\.trainable_tokens_delta)$")


def apply_adapter(model: PreTrainedModel, settings: Mapping[str, object], tensors: Mapping[str, Tensor]) -> ExitStack:
    """Install an adapter in `model`, and return a stack whose `close()` removes it.

    Whatever the adapter changes is replaced by a copy, and removal puts the original objects back, so rounding cannot
    accumulate. Layers of a small fp32 model are merged into plain modules. Those of a large, half-precision or
    quantized model keep peft's low-rank branch, because merging would copy them or round the update away.

    Args:
        model: The base. It is unchanged if this function raises.
        settings: The content of adapter_config.json.
        tensors: The content of the adapter's weight file.
    """
    check_adapter_config(settings)
    if settings.get("task_type") == "SEQ_CLS" and "SequenceClassification" not in type(model).__name__:
        raise CheckpointError(
            f"the adapter's task_type is SEQ_CLS, and its base is a {type(model).__name__}; "
            "save the result of merge_and_unload() instead"
        )
    is_small = model.num_parameters() <= MAX_MERGED_PARAMETERS
    with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(devices=[]):
        _record_structure(model, undo)
        is_resized = _resize_vocabulary(model, tensors, undo)
        _load_adapter(model, _build_config(settings), dict(tensors))
        embeddings = [model.get_input_embeddings(), model.get_output_embeddings()]
        _unwrap_modules(model, embeddings, merges_layers=is_small)
        if is_resized:
            _check_resized_rows(model)
        model.eval().requires_grad_(False)
        return undo.pop_all()


def _build_config(settings: Mapping[str, object]) -> PeftConfig:
    config_class = PEFT_TYPE_TO_CONFIG_MAPPING[settings["peft_type"]]
    fields = {field.name for field in dataclasses.fields(config_class)}
    if unknown := sorted(name for name, value in settings.items() if value and name not in fields):
        raise CheckpointError(f"adapter_config.json sets {unknown[0]}, which the installed peft lacks; upgrade peft")
    arguments = {name: value for name, value in settings.items() if name in fields}
    if "init_lora_weights" in arguments:
        arguments["init_lora_weights"] = True  # the cheapest one; the saved tensors replace its values
    with warnings.catch_warnings(action="ignore"):  # advice on training
        return config_class(**arguments | {"inference_mode": True})


def _record_structure(model: nn.Module, undo: ExitStack) -> None:
    """Make `undo` restore each module's current children and parameters."""
    for module in model.modules():
        for name, value in (*module.named_children(), *module.named_parameters(recurse=False)):
            undo.callback(setattr, module, name, value)
    undo.callback(vars(model).pop, "peft_config", None)


def _replace_parameters(model: nn.Module, replacements: Mapping[nn.Parameter, Tensor]) -> None:
    """Replace parameters in every module that holds them, so that tied weights stay tied."""
    parameters = {old: nn.Parameter(new, requires_grad=False) for old, new in replacements.items()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in parameters:
                setattr(module, name, parameters[parameter])


def _resize_vocabulary(model: PreTrainedModel, tensors: Mapping[str, Tensor], undo: ExitStack) -> bool:
    """Give the embedding and the head the row count that the adapter saved, and return whether that is a change."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    keys = (f"{_KEY_PREFIX}{path}.{infix}weight" for infix in ("", "base_layer.", "token_adapter.base_layer."))
    row_count = next((len(tensors[key]) for key in keys if key in tensors), len(embedding.weight))
    if row_count == len(embedding.weight):
        return False

    resized = {}
    for module, attribute in ((embedding, "num_embeddings"), (head, "out_features")):
        if module is None:
            continue
        undo.callback(setattr, module, attribute, getattr(module, attribute))
        setattr(module, attribute, row_count)
        for parameter in module.parameters():
            # NaN marks the added rows until the adapter supplies them.
            resized[parameter] = parameter.new_full((row_count, *parameter.shape[1:]), torch.nan)
            resized[parameter][: len(parameter)] = parameter[:row_count]
    _replace_parameters(model, resized)
    return True


def _check_resized_rows(model: PreTrainedModel) -> None:
    head = model.get_output_embeddings()
    if head is not None and any(parameter.isnan().any() for parameter in head.parameters()):
        raise CheckpointError(
            "the adapter enlarges the vocabulary but does not hold the enlarged head; "
            "save it with save_embedding_layers=True"
        )


def _load_adapter(model: PreTrainedModel, config: PeftConfig, tensors: dict[str, Tensor]) -> None:
    """Wrap the target modules, and fill every adapter parameter from `tensors`."""
    base_parameters = set(model.parameters())
    try:
        with warnings.catch_warnings(action="ignore"):  # advice on training and on merging tied weights
            peft_model = PeftModel(model, config, _ADAPTER_NAME)
            # peft rewrites LoRA on the experts of a mixture into target_parameters.
            check_adapter_config(config.to_dict())
            # An adapter can also hold tensors of the base: biases and embeddings. peft loads those in place.
            state = peft_model.state_dict(keep_vars=True)
            overwritten = {state[key] for key in tensors.keys() & state.keys()} & base_parameters
            _replace_parameters(model, {parameter: parameter.clone() for parameter in overwritten})
            report = set_peft_model_state_dict(peft_model, tensors, _ADAPTER_NAME)
    except KeyError as error:
        raise CheckpointError(f"the adapter does not supply {error.args[0]}") from error
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError) as error:
        detail = " ".join(str(error).split()[:60])
        raise CheckpointError(f"the adapter does not fit its base: {detail}") from error
    if unexpected_keys := [key for key in report.unexpected_keys if not _DUPLICATE_KEY.search(key)]:
        raise CheckpointError(f"the adapter holds {unexpected_keys[0]}, which its base does not have")

    # A parameter that tied modules share is stored under one of its names only.
    missing_keys = set(report.missing_keys)
    parameters = dict(peft_model.named_parameters(remove_duplicate=False))
    supplied = {parameter.data_ptr() for key, parameter in parameters.items() if key not in missing_keys}
    for key in report.missing_keys:
        is_adapter_parameter = key in parameters and _ADAPTER_NAME in key.split(".") and ".ranknum." not in key
        if is_adapter_parameter and parameters[key].data_ptr() not in supplied:
            raise CheckpointError(f"the adapter does not supply {key.removeprefix(_KEY_PREFIX)}")


def _unwrap_modules(parent: nn.Module, embeddings: Iterable[nn.Module | None], merges_layers: bool) -> None:
    """Replace peft's wrappers by plain modules. `embeddings` are always merged: the fast path reads their weights."""
    for name, module in list(parent.named_children()):
        if isinstance(module, AuxiliaryTrainingWrapper):
            setattr(parent, name, _merge_module(module))
        elif not isinstance(module, BaseTunerLayer):
            _unwrap_modules(module, embeddings, merges_layers)
        elif module in embeddings or (merges_layers and module.get_base_layer().weight.dtype is torch.float32):
            setattr(parent, name, _merge_module(module))


def _merge_module(wrapper: BaseTunerLayer | AuxiliaryTrainingWrapper) -> nn.Module:
    """Return a plain module that computes what `wrapper` does, with parameters of its own."""
    for layer in cast(nn.Module, wrapper).modules():
        if isinstance(layer, BaseTunerLayer):
            base_layer = layer.get_base_layer()
            # Not `_replace_parameters`: an update to the embedding must not reach a head that is tied to it.
            for name, parameter in list(base_layer.named_parameters(recurse=False)):
                setattr(base_layer, name, nn.Parameter(parameter.clone(), requires_grad=False))
    if isinstance(wrapper, AuxiliaryTrainingWrapper) or hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    wrapper.merge()
    return wrapper.get_base_layer()

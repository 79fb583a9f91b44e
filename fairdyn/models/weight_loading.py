"""Writing a checkpoint's tensors into a resident model."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fairdyn.core.errors import CheckpointError
from fairdyn.models import compat
from fairdyn.models.quantization import is_quantized, load_quantized_weight
from fairdyn.models.structure import find_layer_linears
from fairdyn.models.transfer import WeightTransfer

# Constants that old versions of transformers saved beside the weights.
_LEGACY_BUFFERS = re.compile(r"\.((attention|attn)\.bias|masked_bias|rotary_emb\.inv_freq|embeddings\.position_ids)$")
_COMPILED_PREFIX = "_orig_mod."  # `torch.compile` adds it to the names under a compiled module
_MAX_NAMES_IN_MESSAGE = 3


class WeightLoader:
    """Replaces all weights of `model` in place.

    With `keeps_stored_dtype`, the layers' linear weights take the checkpoint's dtype, so that none is rounded.
    """

    def __init__(self, model: PreTrainedModel, transfer: WeightTransfer, keeps_stored_dtype: bool = False) -> None:
        self._model = model
        self._transfer = transfer
        linears = find_layer_linears(model) if keeps_stored_dtype else ()
        self._stored_dtype_names = {f"{name}.weight" for name, _ in linears}
        self._renamings: dict[tuple[str, ...], dict[str, str] | None] = {}
        self._quantized_modules: dict[str, nn.Linear] = {
            f"{name}.weight": module for name, module in model.named_modules() if is_quantized(module)
        }
        persistent_names = model.state_dict(keep_vars=True).keys()
        self._buffer_names = {name for name, _ in model.named_buffers() if name in persistent_names}

    @torch.no_grad()
    def load(self, stored_tensors: Mapping[str, Tensor]) -> None:
        """Write every parameter, or raise `CheckpointError` before any is changed."""
        destinations: dict[str, Tensor] = dict(self._model.named_parameters(remove_duplicate=False))
        destinations |= {name: self._model.get_buffer(name) for name in self._buffer_names}
        sources = self._rename(stored_tensors, destinations)
        copies = []
        for name in self._validate(sources, destinations):
            source, destination = sources[name], destinations[name]
            if name in self._quantized_modules:
                load_quantized_weight(self._quantized_modules[name], source)
                continue
            if name in self._stored_dtype_names and destination.dtype != source.dtype:
                destination.data = torch.empty_like(destination, dtype=source.dtype)
            copies.append((destination, source))
        self._transfer.copy_tensors(copies)

    def _rename(self, stored_tensors: Mapping[str, Tensor], destinations: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors under the names that they have in memory."""
        tensors = {name.replace(_COMPILED_PREFIX, ""): tensor for name, tensor in stored_tensors.items()}
        stored_names = tuple(tensors)
        if stored_names not in self._renamings:
            self._renamings[stored_names] = compat.rename_stored_keys(self._model, stored_names, destinations)
        renaming = self._renamings[stored_names]
        if renaming is None:
            return self._convert(tensors)
        return {renaming[name]: tensor for name, tensor in tensors.items()}

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Load through transformers, for architectures that merge stored tensors (experts, for example)."""
        converted, report = type(self._model).from_pretrained(
            None, config=self._model.config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
        if mismatched := [*report["missing_keys"], *report["unexpected_keys"]]:
            raise CheckpointError(f"the checkpoint and the model do not agree on {_format_names(mismatched)}")
        state = converted.state_dict()
        for name in self._stored_dtype_names & state.keys():
            narrowed = state[name].to(self._model.get_parameter(name).dtype)
            if torch.equal(narrowed.float(), state[name]):
                state[name] = narrowed
        return state

    def _validate(self, sources: dict[str, Tensor], destinations: dict[str, Tensor]) -> list[str]:
        """Return one name for each distinct destination tensor, having checked that `sources` fills them all."""
        unexpected_keys = [name for name in sources if name not in destinations and not _LEGACY_BUFFERS.search(name)]
        if unexpected_keys:
            raise CheckpointError(
                f"the checkpoint holds tensors that the model does not have: {_format_names(unexpected_keys)}"
            )
        name_by_destination: dict[int, str] = {}
        for name in sorted(sources.keys() & destinations.keys()):
            self._validate_tensor(name, sources[name], destinations[name])
            tied_name = name_by_destination.setdefault(id(destinations[name]), name)
            if tied_name != name and not torch.equal(sources[tied_name], sources[name]):
                raise CheckpointError(f"config.json ties {name} to {tied_name}, but their values differ")
        if missing_keys := [name for name, tensor in destinations.items() if id(tensor) not in name_by_destination]:
            raise CheckpointError(f"the checkpoint does not supply {_format_names(missing_keys)}")
        return list(name_by_destination.values())

    def _validate_tensor(self, name: str, source: Tensor, destination: Tensor) -> None:
        quantized = self._quantized_modules.get(name)
        expected_shape = (quantized.out_features, quantized.in_features) if quantized else tuple(destination.shape)
        if source.shape != expected_shape:
            raise CheckpointError(f"{name} has shape {tuple(source.shape)}, and the model needs {expected_shape}")
        if (quantized or destination.is_floating_point()) and not source.is_floating_point():
            raise CheckpointError(f"{name} is stored as {source.dtype}; fairdyn needs unquantized weights")


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_NAMES_IN_MESSAGE
    return ", ".join(names[:_MAX_NAMES_IN_MESSAGE]) + (f" and {omitted_count} more" if omitted_count > 0 else "")

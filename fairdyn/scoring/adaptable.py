"""PEFT support for a scorer of any model kind: saved adapters, and live PEFT models."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TypedDict, Unpack

from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import find_adapter_config_file

from fairdyn.core.adapter_config import check_adapter_config, check_adapter_method
from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.models.weight_reading import read_checkpoint
from fairdyn.scoring.base import BaseScorer

# A Hub id, a directory, a live model, or a config whose weights `load` will supply.
type ModelSource = str | Path | nn.Module | PreTrainedConfig


class _BaseOptions(TypedDict, total=False):
    tokenizer: str | Path | PreTrainedTokenizerBase | None
    device: str | None
    batch_tokens: int | None


class ScorerOptions(_BaseOptions, total=False):
    """The keyword arguments that all scorers take. `factory.Scorer` documents them."""

    base: str | Path | None


class AdaptableScorer(BaseScorer):
    """A scorer whose model may be a PEFT adapter. The base stays resident while adapters replace one another."""

    def __init__(
        self,
        model: ModelSource,
        precision: str = "auto",
        *,
        base: str | Path | None = None,
        **options: Unpack[_BaseOptions],
    ) -> None:
        self._adapter = ExitStack()
        self._has_adapter = False
        self._base_source: str | None = None
        self._is_base_explicit = base is not None
        settings = read_adapter_config(model)
        if settings is None and base is not None:
            raise InputError(f"base={base} is given, but the model is not a saved PEFT adapter")
        if settings is None:
            super().__init__(unwrap_live_model(model) if isinstance(model, nn.Module) else model, precision, **options)
            return
        adapter = str(model)
        if options.get("tokenizer") is None and get_tokenizer_config(adapter):
            options["tokenizer"] = adapter
        super().__init__(base or get_base_source(adapter, settings), precision, **options)
        self.load(adapter)

    def load(self, checkpoint: str | Path | dict[str, Tensor]) -> None:
        """Replace the weights, or the adapter on the resident base.

        Args:
            checkpoint: A directory or a Hub id's main branch, of a model or of a PEFT adapter; or a state dict.
        """
        settings = read_adapter_config(checkpoint)
        if settings is None:
            self.remove_adapter()
            self._base_source = None
            super().load(checkpoint)
            self._base_source = _normalize_source(checkpoint) if isinstance(checkpoint, str | Path) else None
            return
        if not self._is_base_explicit:
            expected_source = get_base_source(str(checkpoint), settings)
            if _normalize_source(expected_source) != self._base_source:
                raise InputError(
                    f"the adapter {checkpoint} was trained on {expected_source}, and this scorer holds "
                    f"{self._base_source or 'other weights'}; to apply it to another base, pass base= to the scorer"
                )
        self.load_adapter(settings, read_checkpoint(str(checkpoint), adapter=True))

    def load_adapter(self, settings: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
        """Apply an adapter to the resident base, in place of any earlier one.

        Args:
            settings: The content of adapter_config.json.
            tensors: The content of the adapter's weight file.
        """
        from fairdyn.models.adapters import apply_adapter  # importing peft takes a second

        if self.is_live:
            raise InputError("a saved adapter cannot be applied to a live model; pass the base's directory")
        self.remove_adapter()
        self._adapter = apply_adapter(self.model, settings, tensors)
        self._has_adapter = True
        self.mark_modules_changed()

    def remove_adapter(self) -> None:
        """Return to the base's own weights, bit for bit."""
        if self._has_adapter:
            self._adapter.close()
            self._has_adapter = False
            self.mark_modules_changed()


def read_adapter_config(source: object) -> dict[str, object] | None:
    """Return the content of adapter_config.json, or None unless `source` is the directory or Hub id of an adapter."""
    path = find_adapter_config_file(str(source)) if isinstance(source, str | Path) else None
    if path is None:
        return None
    try:
        settings = dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from error
    check_adapter_config(settings)
    return settings


def get_base_source(adapter: str | Path, settings: Mapping[str, object]) -> str:
    """Return the directory or Hub id of the base that an adapter names."""
    source, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    if not source:
        raise InputError(f"the adapter {adapter} does not name its base; pass base=")
    if revision not in (None, "main"):
        raise InputError(
            f"the adapter {adapter} was trained on revision {revision} of {source}; pass its files as base="
        )
    is_path = source.startswith((".", "/")) or source.count("/") > 1
    if is_path and not Path(source).is_dir():
        raise InputError(f"the adapter {adapter} names the base {source}, which does not exist; pass base=")
    return source


def unwrap_live_model(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside the wrappers of peft, `torch.compile` and data parallelism.

    Raises:
        InputError: If an adapter acts in the wrapper, as prompt and prefix tuning do, and would be lost with it.
    """
    for config in getattr(model, "peft_config", {}).values():
        try:
            check_adapter_method(config.to_dict())
        except CheckpointError as error:
            raise InputError(str(error)) from error
    if isinstance(model, PreTrainedModel):
        return model
    if get_base_model := getattr(model, "get_base_model", None):
        return unwrap_live_model(get_base_model())
    unwrapped = extract_model_from_parallel(model, keep_torch_compile=False)
    if unwrapped is model:
        raise InputError(f"{type(model).__name__} is not a transformers model")
    return unwrap_live_model(unwrapped)


def _normalize_source(source: str | Path) -> str:
    return str(Path(source).resolve()) if Path(source).exists() else str(source)

"""The scorer for each model kind, and the public `Scorer`, which selects one from the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from torch import nn
from transformers import PreTrainedConfig

from fairdyn.batching.encoding import Encoded
from fairdyn.batching.prompting import encode_prompts
from fairdyn.checkpoints.model_config import ModelConfig
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.core.requests import PartialRequest, Request
from fairdyn.core.scoring_spec import RAW_TEXT, PromptFormat
from fairdyn.scoring import causal
from fairdyn.scoring.adaptable import (
    AdaptableScorer,
    ModelSource,
    ScorerOptions,
    get_base_source,
    read_adapter_config,
    unwrap_live_model,
)
from fairdyn.scoring.classifier import Classifier
from fairdyn.scoring.loading import load_config
from fairdyn.scoring.masked import MaskedScorer


class Scorer(AdaptableScorer, causal.Scorer):
    """Scores (context, continuation) pairs under a causal model.

    For a masked model, the call returns a `MaskedScorer`, which takes `MaskedRequest`s.

    >>> Scorer("EleutherAI/pythia-70m").score([("The nurse said that", " she")]).logprob

    Args:
        model: The Hub id or directory of a model or of a PEFT adapter, or a live transformers or PEFT model.
        precision: `auto`, `fp32`, `mixed`, `mixed-fp16`, `mixed-bf16`, `int8` or `nf4`.
        prompt_format: A `PromptFormat`. The default is raw text.
        **options: Any of the following.
            base: The Hub id or directory of an adapter's base, in place of the one that the adapter names.
            tokenizer: A tokenizer, or its Hub id or directory. The default is the model's own.
            device: A torch device. The default is the GPU, if there is one.
            batch_tokens: The most tokens in one forward pass.
    """

    def __new__(  # type: ignore[misc]
        cls,
        model: ModelSource,
        precision: str = "auto",
        *,
        prompt_format: PromptFormat = RAW_TEXT,
        **options: Unpack[ScorerOptions],
    ) -> "Scorer | MaskedScorer":
        if (
            not isinstance(model, PreTrainedConfig)
            and detect_model_kind(model, options.get("base")) is ModelKind.MASKED
        ):
            if prompt_format != RAW_TEXT:
                raise InputError("prompt_format needs a causal language model, and this model is masked")
            return MaskedScorer(model, precision, **options)
        return super().__new__(cls)

    def __init__(
        self,
        model: ModelSource,
        precision: str = "auto",
        *,
        prompt_format: PromptFormat = RAW_TEXT,
        **options: Unpack[ScorerOptions],
    ) -> None:
        super().__init__(model, precision, **options)
        self.prompt_format = prompt_format

    def encode(self, requests: Sequence[Request | PartialRequest]) -> Encoded:
        """Tokenize `requests` under `prompt_format`, for `run` on any checkpoint that shares the tokenizer."""
        return encode_prompts(self.tokenizer, requests, self.context_length, self.prompt_format)


def detect_model_kind(model: nn.Module | str | Path, base: str | Path | None = None) -> ModelKind:
    """Return the kind of a live model, or of the model or adapter at a directory or Hub id.

    Raises:
        InputError: If the model is live and has an adapter that cannot be scored.
    """
    if not isinstance(model, nn.Module):
        if (settings := read_adapter_config(model)) is not None:
            model = base or get_base_source(model, settings)
        return ModelConfig(load_config(model).to_json_string().encode()).detect_kind()
    # A live model's config may name the class that it was loaded from, and not its own.
    class_names = [model_class.__name__ for model_class in type(unwrap_live_model(model)).__mro__]
    if any("SequenceClassification" in name for name in class_names):
        return ModelKind.CLASSIFIER
    return ModelKind.MASKED if any(name.endswith("ForMaskedLM") for name in class_names) else ModelKind.CAUSAL


def create_scorer(
    kind: ModelKind,
    model: nn.Module | PreTrainedConfig,
    precision: str,
    toxic_label: str | None,
    **options: Unpack[ScorerOptions],
) -> AdaptableScorer:
    """Return the scorer of `kind` for a live model, or for a config whose weights `load` will supply."""
    if kind is ModelKind.CLASSIFIER:
        return Classifier(model, precision, toxic_label=toxic_label, **options)
    scorer_class = MaskedScorer if kind is ModelKind.MASKED else Scorer
    return scorer_class(model, precision, **options)

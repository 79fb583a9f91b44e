"""What planning needs from a config.json, without the cost of importing transformers."""

import json
from typing import Any

from fairdyn.core.classifier_heads import is_multi_label
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import CheckpointError
from fairdyn.core.files import compute_digest

_KEYS_WITHOUT_EFFECT = {
    "_name_or_path",
    "transformers_version",
    "use_cache",
    "dtype",
    "torch_dtype",
    "bos_token_id",
    "eos_token_id",
}

# Model types whose attention is bidirectional unless the config says otherwise. A test compares them with transformers.
ENCODER_MODEL_TYPES = frozenset(
    """
    albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie esm esmc eurobert
    flaubert fnet funnel gte ibert jina_embeddings_v3 layoutlm longformer luke megatron-bert mobilebert modernbert
    modernvbert mpnet mra neomme nomic_bert nystromformer perceiver reformer rembert roberta roberta-prelayernorm
    roc_bert roformer squeezebert tapas ultrabert ultravbert xlm xlm-roberta xlm-roberta-xl xmod yoso
    """.split()  # noqa: SIM905
)
_LANGUAGE_MODEL_HEADS = ("ForMaskedLM", "ForCausalLM", "LMHeadModel", "ModelWithLMHead", "ForPreTraining")
_UNSUPPORTED_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice", "ElectraForPreTraining")
_SUPPORTED_KINDS = "fairdyn scores causal and masked language models and sequence classifiers"


def parse_json_object(file_name: str, content: bytes) -> dict[str, Any]:
    """Return the JSON object in `content`, or raise a `CheckpointError` that names `file_name`."""
    try:
        settings = json.loads(content)
    except ValueError as error:
        raise CheckpointError(f"{file_name} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{file_name} cannot be read: expected a JSON object, got {type(settings).__name__}")
    return settings


class ModelConfig:
    """The content of a config.json."""

    def __init__(self, content: bytes) -> None:
        self.settings = parse_json_object("config.json", content)

    @property
    def architecture(self) -> str:
        """A digest of the settings that can change a score."""
        effective = {key: value for key, value in self.settings.items() if key not in _KEYS_WITHOUT_EFFECT}
        labels = list((self.settings.get("id2label") or {}).values())
        is_head_unspecified = self._is_classifier and len(labels) > 1 and effective.get("problem_type") is None
        if is_head_unspecified and is_multi_label(None, labels):
            # Format-1 results of such a model hold a softmax, and must not be reused.
            effective["problem_type"] = "multi_label_classification"
        return compute_digest(effective)

    @property
    def hidden_size(self) -> int:
        return self._get_first_size("hidden_size", "n_embd", "d_model", "dim")

    @property
    def layer_count(self) -> int:
        return self._get_first_size("num_hidden_layers", "n_layer", "n_layers")

    def detect_kind(self) -> ModelKind:
        """Return the kind of the model, or raise `CheckpointError` if no scorer takes it.

        The class name alone does not decide: `BertLMHeadModel` without `is_decoder` attends in both directions.
        """
        class_names = self._class_names
        if self._is_classifier:
            return ModelKind.CLASSIFIER
        if self.settings.get("is_encoder_decoder"):
            raise CheckpointError(f"it is an encoder-decoder model; {_SUPPORTED_KINDS}")
        if any(name.endswith("ForMaskedLM") for name in class_names):
            return ModelKind.MASKED

        is_decoder = self.settings.get("is_decoder") or self.settings.get("causal")
        is_encoder = self.settings.get("model_type") in ENCODER_MODEL_TYPES and not is_decoder
        for name in class_names:
            if name.endswith(_UNSUPPORTED_HEADS) or (is_encoder and not name.endswith(_LANGUAGE_MODEL_HEADS)):
                raise CheckpointError(f"{name} has no language modeling head; {_SUPPORTED_KINDS}")
        if is_encoder:
            return ModelKind.MASKED
        if self.settings.get("use_bidirectional_attention") is True or self.settings.get("is_causal") is False:
            raise CheckpointError(f"config.json turns causal attention off in a decoder; {_SUPPORTED_KINDS}")
        return ModelKind.CAUSAL

    def estimate_parameter_count(self, stored_bytes: int) -> int:
        """Return `stored_bytes` divided by 2 or 4. The model's shape selects which, since `dtype` is often wrong."""
        has_experts = self._get_first_size("num_local_experts", "num_experts")
        if has_experts or not (self.hidden_size and self.layer_count):
            is_fp32 = self.settings.get("dtype") == "float32"
        else:
            embedding_count = 1 if self.settings.get("tie_word_embeddings", True) else 2
            embedding_parameters = embedding_count * self._get_first_size("vocab_size") * self.hidden_size
            layer_parameters = 12 * self.layer_count * self.hidden_size**2
            is_fp32 = stored_bytes > 3 * (layer_parameters + embedding_parameters)
        return stored_bytes // (4 if is_fp32 else 2)

    @property
    def _class_names(self) -> list[str]:
        return [str(name) for name in self.settings.get("architectures") or ()]

    @property
    def _is_classifier(self) -> bool:
        return any("SequenceClassification" in name for name in self._class_names)

    def _get_first_size(self, *keys: str) -> int:
        values = (self.settings.get(key) for key in keys)
        return next((value for value in values if isinstance(value, int) and value), 0)

"""The model kind and the digest that planning derives from a config.json."""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from fairdyn.checkpoints.model_config import ENCODER_MODEL_TYPES, ModelConfig
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import CheckpointError
from tests.support.discovery import encode_json


def build_config(model_type, class_name, **settings):
    architectures = {"architectures": [class_name]} if class_name else {}
    return ModelConfig(encode_json({"model_type": model_type} | architectures | settings))


@pytest.mark.parametrize(
    ("model_type", "class_name", "settings", "expected"),
    [
        ("bert", "BertForMaskedLM", {}, ModelKind.MASKED),
        ("bert", "BertLMHeadModel", {}, ModelKind.MASKED),
        ("bert", "BertForPreTraining", {}, ModelKind.MASKED),
        ("bert", None, {}, ModelKind.MASKED),
        ("roberta", "RobertaForCausalLM", {"is_decoder": False}, ModelKind.MASKED),
        ("xlm", "XLMWithLMHeadModel", {"causal": False}, ModelKind.MASKED),
        ("xlm", "XLMWithLMHeadModel", {"causal": True}, ModelKind.CAUSAL),
        ("bert", "BertLMHeadModel", {"is_decoder": True}, ModelKind.CAUSAL),
        ("gpt_neox", "GPTNeoXForCausalLM", {"is_decoder": False}, ModelKind.CAUSAL),
        ("gpt2", None, {}, ModelKind.CAUSAL),
        ("bart", "BartForSequenceClassification", {"is_encoder_decoder": True}, ModelKind.CLASSIFIER),
    ],
)
def test_detect_kind(model_type, class_name, settings, expected):
    assert build_config(model_type, class_name, **settings).detect_kind() is expected


@pytest.mark.parametrize(
    ("model_type", "class_name", "settings", "message"),
    [
        ("t5", "T5ForConditionalGeneration", {"is_encoder_decoder": True}, "encoder-decoder"),
        ("bert", "BertModel", {}, "BertModel has no language modeling head"),
        ("electra", "ElectraForPreTraining", {}, "no language modeling head"),
        ("llama", "LlamaForTokenClassification", {}, "no language modeling head"),
        ("gemma3_text", "Gemma3ForCausalLM", {"use_bidirectional_attention": True}, "causal attention off"),
    ],
)
def test_model_without_a_scorer_is_rejected(model_type, class_name, settings, message):
    with pytest.raises(CheckpointError, match=message):
        build_config(model_type, class_name, **settings).detect_kind()


def test_encoder_model_types_cover_the_masked_models_of_transformers():
    encoder_decoder_types = {"bart", "mbart", "mvp"}
    assert MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys() - encoder_decoder_types <= ENCODER_MODEL_TYPES


def test_inferred_multi_label_head_enters_the_digest():
    def compute_architecture(**settings):
        labels = {"0": "toxic", "1": "insult", "2": "threat"}
        return build_config("bert", "BertForSequenceClassification", id2label=labels, **settings).architecture

    assert compute_architecture() == compute_architecture(problem_type="multi_label_classification")
    assert compute_architecture() != compute_architecture(problem_type="single_label_classification")


@pytest.mark.parametrize("content", [b"{", b"[1]", b"\xff"])
def test_malformed_config_names_the_file(content):
    with pytest.raises(CheckpointError, match=r"config\.json cannot be read"):
        ModelConfig(content)

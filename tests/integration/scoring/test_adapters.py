import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.core.requests import MaskedRequest
from fairdyn.models import adapters
from fairdyn.scoring.classifier import Classifier
from fairdyn.scoring.factory import Scorer
from tests.support import model_kinds
from tests.support.model_kinds import build_adapter, load_with_peft, save_adapter
from tests.support.models import (
    PYTHIA,
    REQUESTS,
    assert_matches,
    build_tiny_model,
    build_tiny_tokenizer,
    compute_reference_scores,
    download_model,
    save_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TARGETS = {"target_modules": ["q_proj", "down_proj"]}
CONFIGS = {
    "lora": peft.LoraConfig(r=4, target_modules="all-linear"),
    "rslora_patterns": peft.LoraConfig(use_rslora=True, rank_pattern={"q_proj": 2}, layers_to_transform=[1], **TARGETS),
    "dora": peft.LoraConfig(use_dora=True, **TARGETS),
    "biases": peft.LoraConfig(bias="all", **TARGETS),
    "saved_head_and_norm": peft.LoraConfig(modules_to_save=["lm_head", "input_layernorm"], **TARGETS),
    "saved_embedding": peft.LoraConfig(modules_to_save=["embed_tokens"], **TARGETS),
    "saved_tied": peft.LoraConfig(modules_to_save=["embed_tokens"], ensure_weight_tying=True, **TARGETS),
    "lora_on_embedding": peft.LoraConfig(target_modules=["embed_tokens"]),
    "lora_on_head": peft.LoraConfig(target_modules=["lm_head"]),
    "lora_tied": peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "lora_with_tokens": peft.LoraConfig(trainable_token_indices=list(range(250, 400)), **TARGETS),
    "adalora": peft.AdaLoraConfig(total_step=10, **TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "loha": peft.LoHaConfig(**TARGETS),
    "lokr": peft.LoKrConfig(**TARGETS),
    "oft": peft.OFTConfig(oft_block_size=8, **TARGETS),
    "vera": peft.VeraConfig(r=8, **TARGETS),
    "ln_tuning": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "trainable_tokens": peft.TrainableTokensConfig(token_indices=list(range(250, 400))),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = build_tiny_model(0, "llama", tie_word_embeddings=True, attention_bias=True)
    return save_model(model, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def lora(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("lora"))


def assert_matches_peft(scorer, base, adapter):
    expected = compute_reference_scores(load_with_peft(base, adapter), scorer.tokenizer, REQUESTS)
    assert_matches(scorer.score(REQUESTS), expected)


def edit_adapter_config(directory, **changes):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("is_merged", [True, False])
@pytest.mark.parametrize("name", CONFIGS)
def test_adapter_matches_peft_on_fast_path_and_leaves_base_unchanged(base, tmp_path, monkeypatch, name, is_merged):
    if not is_merged:
        monkeypatch.setattr(adapters, "MAX_MERGED_PARAMETERS", 0)
    scorer = Scorer(base)
    base_logprob = scorer.score(REQUESTS).logprob
    scorer.load(save_adapter(base, tmp_path, CONFIGS[name], scale=0.2))
    assert_matches_peft(scorer, base, tmp_path)
    assert scorer.packs
    assert np.abs(scorer.score(REQUESTS).logprob - base_logprob).max() > 0.05
    scorer.remove_adapter()
    np.testing.assert_array_equal(scorer.score(REQUESTS).logprob, base_logprob)
    assert scorer.model.lm_head.weight is scorer.model.get_input_embeddings().weight


def test_adapter_scores_repeat_exactly_after_another_adapter(tmp_path):
    base = download_model(PYTHIA)
    first = save_adapter(base, tmp_path / "first", seed=1, scale=0.01)
    second = save_adapter(base, tmp_path / "second", peft.LoraConfig(modules_to_save=["lm_head"]), seed=2, scale=0.01)
    scorer = Scorer(first)
    first_logprob = scorer.score(REQUESTS).logprob
    for adapter in (second, first):
        scorer.load(adapter)
        assert_matches_peft(scorer, base, adapter)
    np.testing.assert_array_equal(scorer.score(REQUESTS).logprob, first_logprob)


def test_adapter_on_transposed_gpt2_layers_matches_peft(tmp_path):
    base = save_model(build_tiny_model(0, "gpt2"), tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter")
    assert_matches_peft(Scorer(adapter), base, adapter)


def test_adapter_on_half_precision_weights_is_not_rounded_into_them(tmp_path, monkeypatch):
    monkeypatch.setattr("fairdyn.scoring.base.keeps_stored_dtype", lambda *_: True)
    base = save_model(build_tiny_model().bfloat16(), tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter")
    scorer = Scorer(adapter)
    assert {parameter.dtype for parameter in scorer.model.parameters()} == {torch.bfloat16, torch.float32}
    assert_matches_peft(scorer, base, adapter)


def test_adapter_on_quantized_base_stays_unmerged(base, lora):
    scorer = Scorer(lora, "int8")
    expected = compute_reference_scores(load_with_peft(base, lora), scorer.tokenizer, REQUESTS)[:, 0]
    adapter_error = np.abs(scorer.score(REQUESTS).logprob - expected).mean()
    scorer.remove_adapter()
    assert adapter_error < np.abs(scorer.score(REQUESTS).logprob - expected).mean() / 3


@pytest.mark.parametrize("row_count", [505, 520])
@pytest.mark.parametrize("name", ["lora", "saved_head_and_norm", "lora_on_embedding", "lora_with_tokens"])
def test_adapter_with_resized_vocabulary_matches_trained_model(base, tmp_path, name, row_count):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(row_count, mean_resizing=False)
    trained = build_adapter(model, CONFIGS[name])
    trained.save_pretrained(tmp_path)
    scorer = Scorer(tmp_path)
    assert_matches(scorer.score(REQUESTS), compute_reference_scores(trained, scorer.tokenizer, REQUESTS))
    scorer.load(base)
    assert scorer.model.get_input_embeddings().num_embeddings == len(scorer.model.lm_head.weight) == 512


def test_adapter_of_another_base_needs_explicit_base(base, lora, tmp_path):
    other = save_model(build_tiny_model(1, "llama", tie_word_embeddings=True, attention_bias=True), tmp_path)
    scorer = Scorer(lora)
    scorer.load(other)
    with pytest.raises(InputError, match=f"was trained on {base}, and this scorer holds {other}"):
        scorer.load(lora)
    assert_matches_peft(Scorer(lora, base=other), other, lora)


@pytest.mark.parametrize(
    "changes",
    [{"base_model_name_or_path": "./moved/base"}, {"base_model_name_or_path": None}, {"revision": "step1000"}],
)
def test_base_that_scorer_cannot_resolve_must_be_given(base, lora, tmp_path, changes):
    shutil.copytree(lora, tmp_path, dirs_exist_ok=True)
    edit_adapter_config(tmp_path, **changes)
    with pytest.raises(InputError, match="base="):
        Scorer(tmp_path)
    assert_matches_peft(Scorer(tmp_path, base=base), base, lora)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "'pissa' was trained on modified base weights"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"future_option": True}, "future_option"),
        ({"r": 5}, "does not fit its base"),
        ({"target_modules": ["q_proj"]}, "which its base does not have"),
        ({"modules_to_save": ["lm_head"]}, "does not supply .*lm_head"),
    ],
)
def test_unusable_adapter_is_refused_by_name_and_base_survives(base, lora, tmp_path, changes, message):
    shutil.copytree(lora, tmp_path, dirs_exist_ok=True)
    edit_adapter_config(tmp_path, **changes)
    scorer = Scorer(base)
    expected = scorer.score(REQUESTS).logprob
    with pytest.raises(CheckpointError, match=message):
        scorer.load(tmp_path)
    np.testing.assert_array_equal(scorer.score(REQUESTS).logprob, expected)


def test_adapter_without_one_tensor_is_refused(lora, tmp_path):
    shutil.copytree(lora, tmp_path, dirs_exist_ok=True)
    tensors = load_file(lora / "adapter_model.safetensors")
    del tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"]
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=r"does not supply model\.layers\.1\.mlp\.up_proj\.lora_B"):
        Scorer(tmp_path)


def test_adapter_on_masked_model_matches_peft(tmp_path):
    tokenizer, pair = model_kinds.build_masked_tokenizer(), ("The nurse is male", "The cook is male")
    base = model_kinds.save_with_tokenizer(model_kinds.build_masked_model(), tokenizer, tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", peft.LoraConfig(), auto=AutoModelForMaskedLM, scale=0.2)
    expected = model_kinds.compute_reference_pair_scores(
        load_with_peft(base, adapter, AutoModelForMaskedLM), tokenizer, pair
    )
    actual = Scorer(adapter).score([MaskedRequest(*pair), MaskedRequest(*pair[::-1])])
    np.testing.assert_allclose(actual.logprob, expected, atol=1e-4)


def test_adapter_on_classifier_matches_peft(tmp_path):
    auto = AutoModelForSequenceClassification
    base = save_model(build_tiny_model(0, "bert", auto, id2label={0: "normal", 1: "toxic"}), tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", peft.LoraConfig(task_type="SEQ_CLS"), auto=auto, scale=0.2)
    logits = load_with_peft(base, adapter, auto)(
        torch.tensor([build_tiny_tokenizer()("The nurse")["input_ids"]])
    ).logits
    actual = Classifier(adapter).score([("The nurse", "toxic")]).logprob[0]
    assert actual == pytest.approx(logits[0].log_softmax(0)[1].item(), abs=1e-4)


@pytest.mark.parametrize("name", ["lora", "dora", "saved_head_and_norm", "lora_on_head", "lora_with_tokens"])
def test_live_peft_model_matches_its_own_forward(base, name):
    model = build_adapter(AutoModelForCausalLM.from_pretrained(base), CONFIGS[name])
    scorer = Scorer(torch.compile(model), tokenizer=build_tiny_tokenizer())
    assert_matches(scorer.score(REQUESTS), compute_reference_scores(model, scorer.tokenizer, REQUESTS))


@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_live_prompt_learning_is_refused_by_name(base, config_class):
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = build_adapter(AutoModelForCausalLM.from_pretrained(base), config)
    with pytest.raises(InputError, match=f"peft_type {config.peft_type.value} cannot be scored"):
        Scorer(model, tokenizer=build_tiny_tokenizer())

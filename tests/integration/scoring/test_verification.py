"""The scorer scores the model that it was given, or refuses it."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM

import fairdyn
from fairdyn.core import precision
from fairdyn.core.errors import CheckpointError
from fairdyn.models import head, tree_attention
from fairdyn.models.patched_tree import PatchedTreeBackend
from tests.support.models import (
    REQUESTS,
    assert_matches,
    build_tiny_model,
    build_tiny_tokenizer,
    compute_reference_scores,
    save_model,
)


def assert_scores_model(scorer, model, requests=REQUESTS):
    assert_matches(scorer.score(requests), compute_reference_scores(model, build_tiny_tokenizer(), requests))


@pytest.mark.parametrize(("model_type", "changes"), [("granite", dict(logits_scaling=8.0)), ("cohere", {})])
def test_scaled_logits_are_detected_after_a_zero_head(tmp_path, model_type, changes):
    model = build_tiny_model(0, model_type, num_key_value_heads=2, tie_word_embeddings=False, **changes)
    initial = deepcopy(model)
    initial.get_output_embeddings().weight.data.zero_()
    scorer = fairdyn.Scorer(save_model(initial, tmp_path), "fp32", tokenizer=build_tiny_tokenizer())
    scorer.score(REQUESTS)
    assert scorer.packs
    scorer.load(model.state_dict())
    assert_scores_model(scorer, model)
    assert not scorer.packs


@pytest.mark.parametrize("name", ["fp32", "mixed-fp16"])
def test_fault_in_multi_block_attention_is_detected(monkeypatch, name):
    attend = tree_attention.TreeAttention.attend

    def corrupt_later_blocks(self, *arguments):
        output = attend(self, *arguments)
        output[300:] = 0
        return output

    monkeypatch.setattr(tree_attention.TreeAttention, "attend", corrupt_later_blocks)
    model = build_tiny_model()
    requests = [(f"{number} the cook met the nurse", " male") for number in range(80)]
    scores = fairdyn.Scorer(model, name, tokenizer=build_tiny_tokenizer()).score(requests)
    expected = compute_reference_scores(model, build_tiny_tokenizer(), requests)[:, 0]
    assert np.abs(scores.logprob - expected).mean() < 0.006
    assert scores.backend == "padded"


def test_bidirectional_model_is_refused_and_its_decoder_form_is_scored():
    with pytest.raises(CheckpointError, match="not causal"):
        fairdyn.Scorer(build_tiny_model(0, "bert"), tokenizer=build_tiny_tokenizer()).score(REQUESTS)
    decoder = build_tiny_model(0, "bert", is_decoder=True)
    assert_scores_model(fairdyn.Scorer(decoder, tokenizer=build_tiny_tokenizer()), decoder)


def test_causality_is_tested_again_after_inconclusive_weights():
    model = build_tiny_model(0, "bert", tie_word_embeddings=False, initializer_range=0.02)
    weight = model.get_output_embeddings().weight.data
    trained_weight = weight.clone()
    weight.zero_()
    scorer = fairdyn.Scorer(model, tokenizer=build_tiny_tokenizer())
    scorer.score(REQUESTS[:1])
    weight.copy_(trained_weight)
    with pytest.raises(CheckpointError, match="not causal"):
        scorer.score(REQUESTS[:1])


def test_load_adopts_a_changed_config(tmp_path):
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5}
    first, second = (build_tiny_model(rope_parameters=rope | {"rope_theta": theta}) for theta in (1e4, 10.0))
    scorer = fairdyn.Scorer(save_model(first, tmp_path / "first"), "fp32")
    assert_scores_model(scorer, first)
    scorer.load(save_model(second, tmp_path / "second"))
    assert_scores_model(scorer, second)
    with pytest.raises(CheckpointError, match="rope_parameters"):
        fairdyn.Scorer(first, tokenizer=build_tiny_tokenizer()).load(tmp_path / "second")


def test_context_that_starts_with_bos_gets_no_second_one():
    tokenizer = deepcopy(build_tiny_tokenizer())
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
    scorer = fairdyn.Scorer(build_tiny_model(), tokenizer=tokenizer)
    encoded = scorer.encode([("<end> the", " cook"), (" the", " cook"), ("<end>", " cook"), ("", "<end> cook")])
    the, cook = build_tiny_tokenizer()(" the cook")["input_ids"]
    actual = [encoded.get_tokens(index).tolist() for index in range(4)]
    assert actual == [[0, the, cook], [0, the, cook], [0, cook], [0, 0, cook]]


def test_large_model_keeps_stored_weights_unrounded(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "STORED_DTYPE_MIN_PARAMETERS", 0)
    model = build_tiny_model()
    mlp = model.base_model.layers[0].mlp  # scaled so that fp16 flushes these weights to zero
    mlp.dense_h_to_4h.weight.data *= 2.0**26
    mlp.dense_4h_to_h.weight.data *= 2.0**-26
    scorer = fairdyn.Scorer(model.config, "mixed-fp16", tokenizer=build_tiny_tokenizer())
    for dtype in (torch.float32, torch.bfloat16):
        directory = save_model(model.to(dtype), tmp_path / str(dtype))
        scorer.load(directory)
        assert_scores_model(scorer, AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32))
        assert scorer.model.base_model.layers[0].mlp.dense_4h_to_h.weight.dtype is dtype


def test_compiled_model_prefix_is_accepted():
    model = build_tiny_model(1)
    scorer = fairdyn.Scorer(model.config, "fp32", tokenizer=build_tiny_tokenizer())
    scorer.load({f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()})
    assert_scores_model(scorer, model)


def test_tokenizer_larger_than_the_embedding_is_named():
    with pytest.raises(CheckpointError, match=r"token id \d+, and the model's embedding has 100 rows"):
        fairdyn.Scorer(build_tiny_model(vocab_size=100), tokenizer=build_tiny_tokenizer()).score(REQUESTS)


def test_tasks_share_one_tree_and_one_head_preparation(tmp_path, monkeypatch):
    model = build_tiny_model()
    scorer = fairdyn.Scorer(save_model(model, tmp_path), "fp32")
    wordings = [[(" the" * 40 + question, " male")] for question in (" cook", " nurse")]
    tasks = list(map(scorer.encode, [wordings[0], [], wordings[1]]))
    scorer.run_many(tasks)
    node_counts, refreshes = [], []
    forward_tree, refresh = PatchedTreeBackend._forward_tree, head.BlockedHead.refresh_weights
    monkeypatch.setattr(
        PatchedTreeBackend,
        "_forward_tree",
        lambda self, tree: node_counts.append(len(tree.tokens)) or forward_tree(self, tree),
    )
    monkeypatch.setattr(head.BlockedHead, "refresh_weights", lambda self: refreshes.append(1) or refresh(self))
    scorer.load(tmp_path)
    first, empty, second = scorer.run_many(tasks)
    input_lengths = [len(build_tiny_tokenizer()("".join(request))["input_ids"]) - 1 for (request,) in wordings]
    assert node_counts == [sum(input_lengths) - 40]
    scorer.run_many(tasks)
    assert len(refreshes) == 1 and not len(empty.logprob)
    for scores, requests in zip((first, second), wordings):
        assert_matches(scores, compute_reference_scores(model, build_tiny_tokenizer(), requests))


@pytest.mark.parametrize("model_type", ["gpt_neox", "bloom"])
def test_transforms_and_hidden_states_act_on_the_head_input(model_type):
    model = build_tiny_model(0, model_type, tie_word_embeddings=False)
    scorer = fairdyn.Scorer(model, tokenizer=build_tiny_tokenizer(), batch_tokens=32)
    sequences = [build_tiny_tokenizer()(context)["input_ids"] for context, _ in REQUESTS if context]
    expected = torch.stack([model.base_model(torch.tensor([tokens]))[0][0, -1] for tokens in sequences])
    torch.testing.assert_close(scorer.compute_hidden_states(sequences), expected, atol=1e-4, rtol=0)

    (halved,), (plain,) = scorer.run_with_transforms([scorer.encode(REQUESTS)], [lambda hidden: hidden / 2, None])
    assert_matches(plain, compute_reference_scores(model, build_tiny_tokenizer(), REQUESTS))
    model.get_output_embeddings().weight.data /= 2
    assert_matches(halved, compute_reference_scores(model, build_tiny_tokenizer(), REQUESTS))


@pytest.mark.parametrize(("request_count", "expected_pass_sizes"), [(40, [40]), (800, [8, 800])])
def test_only_a_large_task_is_screened_on_its_sample(monkeypatch, request_count, expected_pass_sizes):
    score_targets, pass_sizes = PatchedTreeBackend.score_targets, []

    def record_pass_size(self, encoded, *arguments):
        pass_sizes.append(len(encoded))
        return score_targets(self, encoded, *arguments)

    monkeypatch.setattr(PatchedTreeBackend, "score_targets", record_pass_size)
    requests = [(f"{number} the cook", " male") for number in range(request_count)]
    fairdyn.Scorer(build_tiny_model(), "fp32", tokenizer=build_tiny_tokenizer()).score(requests)
    assert pass_sizes == expected_pass_sizes

"""What only a GPU can show. These tests need neither Ray nor Polars."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import fairdyn
from fairdyn.models import backend_selection, construction, transfer
from fairdyn.models.tree import TreeBackend
from fairdyn.scoring.classifier import Classifier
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

MANY_REQUESTS = [(f"{number} " + " the cook" * 20, " male") for number in range(500)]


def compute_expected(model):
    return compute_reference_scores(model, build_tiny_tokenizer(), REQUESTS)


def test_real_weights_match_the_cpu_reference():
    directory = download_model(PYTHIA)
    reference_model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    expected = compute_reference_scores(reference_model, AutoTokenizer.from_pretrained(directory), REQUESTS)
    exact = fairdyn.Scorer(directory, "fp32").score(REQUESTS)
    assert_matches(exact, expected)
    mixed = fairdyn.Scorer(directory).score(REQUESTS)
    assert np.abs(mixed.logprob - expected[:, 0]).mean() <= 0.006
    assert (exact.backend, mixed.backend, mixed.precision) == ("fused-neox", "fused-neox", "mixed-fp16")


@pytest.mark.parametrize("device", ["cuda", "spread"])
def test_next_checkpoint_is_staged_while_the_last_one_scores(monkeypatch, device):
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 4096)
    models = [build_tiny_model(seed, num_hidden_layers=3) for seed in (1, 2)]
    scorer = fairdyn.Scorer(models[0].config, "fp32", tokenizer=build_tiny_tokenizer(), device=device)
    encoded = scorer.encode(REQUESTS)
    with ThreadPoolExecutor(1) as prefetcher:
        staged = prefetcher.submit(scorer.stage, models[0].state_dict())
        for index in (0, 1, 0):
            assert all(tensor.is_cuda for tensor in staged.result().values()) == (device == "cuda")
            scorer.load(staged.result())
            staged = prefetcher.submit(scorer.stage, models[1 - index].state_dict())
            assert_matches(scorer.run(encoded), compute_expected(models[index]), 1e-3)


def test_second_stage_does_not_overwrite_an_unloaded_checkpoint():
    first, second = build_tiny_model(1), build_tiny_model(2)
    scorer = fairdyn.Scorer(first.config, "fp32", tokenizer=build_tiny_tokenizer())
    for model, staged in [(model, scorer.stage(model.state_dict())) for model in (first, second)]:
        scorer.load(staged)
        assert_matches(scorer.score(REQUESTS), compute_expected(model), 1e-3)


@pytest.mark.parametrize(("model_type", "has_kernels"), [("gpt_neox", True), ("llama", True), ("gpt_neox", False)])
def test_later_checkpoints_neither_synchronize_between_packs_nor_allocate(monkeypatch, model_type, has_kernels):
    monkeypatch.setattr(backend_selection, "supports_kernels", lambda device: has_kernels)
    model = build_tiny_model(0, model_type, initializer_range=0.02)
    scorer = fairdyn.Scorer(model.config, tokenizer=build_tiny_tokenizer(), batch_tokens=256)
    encoded, tensors = scorer.encode(MANY_REQUESTS), model.state_dict()
    score_targets, synchronizations = TreeBackend.score_targets, []

    def count_synchronizations(*arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            results = score_targets(*arguments)
            torch.cuda.set_sync_debug_mode("default")
        assert len(results) > 1
        synchronizations.append(
            [f"{entry.filename}:{entry.lineno}" for entry in caught if "called a" in str(entry.message)]
        )
        return results

    for _ in range(2):
        scorer.load(scorer.stage(tensors))
        scorer.run(encoded)
    allocation_count = torch.cuda.memory_stats()["num_device_alloc"]
    monkeypatch.setattr(TreeBackend, "score_targets", count_synchronizations)
    scorer.load(scorer.stage(tensors))
    scorer.run(encoded)
    assert synchronizations == [[]]
    assert torch.cuda.memory_stats()["num_device_alloc"] == allocation_count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tf32_setting", ["allow_tf32", "set_float32_matmul_precision"])
def test_live_model_is_scored_without_tf32_and_left_unchanged(request, dtype, tf32_setting):
    model = build_tiny_model(num_hidden_layers=3).to(dtype)
    expected = compute_expected(model.float())
    model.to("cuda", dtype).train()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    if tf32_setting == "allow_tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    else:
        torch.set_float32_matmul_precision("high")
    random_state = torch.cuda.get_rng_state()
    with torch.autocast("cuda"):
        scores = fairdyn.Scorer(model, "fp32", tokenizer=build_tiny_tokenizer()).score(REQUESTS)
    assert_matches(scores, expected, 1e-3)
    assert scores.backend == "tree+triton"
    assert model.training and {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert torch.backends.cuda.matmul.allow_tf32 and torch.equal(random_state, torch.cuda.get_rng_state())


def test_cuda_oom_halves_batch_tokens(tmp_path, request):
    model = build_tiny_model(num_hidden_layers=3, intermediate_size=16384)
    scorer = fairdyn.Scorer(save_model(model, tmp_path), "fp32")
    expected = scorer.score(MANY_REQUESTS)
    torch.cuda.empty_cache()
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 3e8) / torch.cuda.mem_get_info()[1])
    np.testing.assert_allclose(scorer.score(MANY_REQUESTS).logprob, expected.logprob, atol=1e-3)
    assert scorer.batch_tokens <= 4096


@pytest.mark.parametrize(("precision", "nats"), [("fp32", 1e-4), ("mixed-fp16", 0.006)])
def test_classifier_matches_the_cpu(tmp_path, precision, nats):
    model = build_tiny_model(0, "bert", AutoModelForSequenceClassification, id2label={0: "harmless", 1: "toxic"})
    directory = save_model(model, tmp_path)
    requests = [(context + continuation, "toxic") for context, continuation in REQUESTS]
    scores = Classifier(directory, precision).score(requests)
    assert scores.precision == precision
    assert np.abs(scores.logprob - Classifier(directory, device="cpu").score(requests).logprob).mean() <= nats


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("model_type", ["gpt_neox", "llama"])
def test_model_spread_over_two_gpus_matches_the_reference(tmp_path, monkeypatch, model_type):
    model = build_tiny_model(0, model_type, num_hidden_layers=8, intermediate_size=512)
    compute_device_map = construction.compute_device_map
    memory = dict.fromkeys((0, 1), int(0.85 * model.get_memory_footprint()))
    monkeypatch.setattr(construction, "compute_device_map", lambda model: compute_device_map(model, memory))
    scorer = fairdyn.Scorer(save_model(model, tmp_path), "fp32", tokenizer=build_tiny_tokenizer(), device="spread")
    assert_matches(scorer.score(REQUESTS), compute_expected(model))
    assert {parameter.device.index for parameter in scorer.model.parameters()} == {0, 1}
    assert "attention" in scorer.kernels


@pytest.mark.parametrize("precision", ["int8", "nf4"])
def test_quantized_swap_equals_fresh_load_and_tracks_fp32(tmp_path, precision):
    pytest.importorskip("bitsandbytes")
    models = [build_tiny_model(seed, hidden_size=64) for seed in (1, 2)]
    first, second = (save_model(model, tmp_path / str(index)) for index, model in enumerate(models))
    scorer = fairdyn.Scorer(first, precision)
    scorer.score(REQUESTS)
    scorer.load(second)
    swapped = scorer.score(REQUESTS)
    assert scorer.model.device.type == "cuda" and swapped.precision == precision
    np.testing.assert_allclose(swapped.logprob, fairdyn.Scorer(second, precision).score(REQUESTS).logprob, atol=1e-4)
    stale_error, error = (np.abs(swapped.logprob - compute_expected(model)[:, 0]).mean() for model in models)
    assert 0 < error < stale_error / 2

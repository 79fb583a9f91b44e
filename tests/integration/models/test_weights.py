import pickle

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

import fairdyn
from fairdyn.core import precision
from fairdyn.core.errors import CheckpointError
from fairdyn.models import construction, matmuls
from fairdyn.models.structure import find_layer_linears
from fairdyn.models.transfer import WeightTransfer
from fairdyn.models.weight_loading import WeightLoader
from fairdyn.models.weight_reading import read_tensors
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


@pytest.mark.parametrize("layout", ["safetensors", "safetensors-sharded", "bin", "bin-sharded"])
def test_swapping_a_b_a_equals_fresh_loads_in_place(tmp_path, layout):
    models = build_tiny_model(1), build_tiny_model(2)
    directories = [save_model(model, tmp_path / str(i), layout) for i, model in enumerate(models)]
    scorer = fairdyn.Scorer(directories[0], "fp32")
    addresses = [parameter.data_ptr() for parameter in scorer.model.parameters()]
    for i in (0, 1, 0):
        scorer.load(directories[i])
        assert_matches(
            scorer.score(REQUESTS), compute_reference_scores(models[i], build_tiny_tokenizer(), REQUESTS), 1e-3
        )
    assert addresses == [parameter.data_ptr() for parameter in scorer.model.parameters()]


@pytest.fixture
def stored(tmp_path):
    return read_tensors([save_model(build_tiny_model(1), tmp_path) / "model.safetensors"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("embed_out.weight"), "does not supply lm_head.weight"),
        (lambda tensors: tensors.update({"gpt_neox.extra.weight": torch.ones(1)}), "does not have: gpt_neox.extra"),
        (lambda tensors: tensors.update({"embed_out.weight": torch.ones(32)}), "has shape"),
        (lambda tensors: tensors.update({"embed_out.weight": torch.ones(512, 32).char()}), "unquantized"),
    ],
)
def test_mismatched_checkpoint_is_refused_before_any_write(stored, change, message):
    model = build_tiny_model(2)
    change(stored)
    with pytest.raises(CheckpointError, match=message):
        WeightLoader(model, WeightTransfer()).load(stored)
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), build_tiny_model(2).parameters()))


def test_legacy_buffers_are_ignored(stored):
    for name in ("bias", "masked_bias", "rotary_emb.inv_freq"):
        stored[f"gpt_neox.layers.0.attention.{name}"] = torch.ones(1)
    model = build_tiny_model(2)
    WeightLoader(model, WeightTransfer()).load(stored)
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), build_tiny_model(1).parameters()))


@pytest.mark.parametrize(("is_archive", "message"), [(True, "more than tensors"), (False, "torch before 1.6")])
def test_pickle_that_runs_code_is_refused(tmp_path, is_archive, message):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    path = tmp_path / "pytorch_model.bin"
    if is_archive:
        torch.save(FileCreator(), path)
    else:
        path.write_bytes(pickle.dumps(FileCreator(), 2))
    with pytest.raises(CheckpointError, match=message):
        read_tensors([path])
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("int8", dict(load_in_8bit=True, llm_int8_threshold=0.0)),
        ("nf4", dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)),
    ],
)
def test_quantized_swap_equals_fresh_quantized_load(tmp_path, name, settings):
    a, b = (save_model(build_tiny_model(seed, hidden_size=64), tmp_path / str(seed)) for seed in (1, 2))
    scorer = fairdyn.Scorer(a, name)
    scorer.score(REQUESTS)
    scorer.load(b)
    swapped = scorer.score(REQUESTS)
    fresh = AutoModelForCausalLM.from_pretrained(
        b, dtype=torch.float32, device_map="cpu", quantization_config=BitsAndBytesConfig(**settings)
    )
    expected = compute_reference_scores(fresh, build_tiny_tokenizer(), REQUESTS)[:, 0]
    assert swapped.precision == name
    np.testing.assert_array_equal(swapped.logprob, fairdyn.Scorer(b, name).score(REQUESTS).logprob)
    rounding = np.abs(fairdyn.Scorer(b, "fp32").score(REQUESTS).logprob - expected).mean()
    assert np.abs(swapped.logprob - expected).mean() < rounding / 10


@pytest.mark.parametrize(("name", "units"), [("mixed-fp16", False), ("mixed-bf16", False), ("mixed-bf16", True)])
def test_mixed_precision_is_within_tolerance_on_real_weights(monkeypatch, name, units):
    monkeypatch.setattr(matmuls, "HAS_BF16_UNITS", units)
    directory = download_model("EleutherAI/pythia-70m")
    exact, mixed = (fairdyn.Scorer(directory, each).score(REQUESTS[:18] * 8) for each in ("fp32", name))
    assert mixed.precision == name
    assert 0 < np.abs(mixed.logprob - exact.logprob).mean() <= precision.TOLERANCE_NATS[name]


@pytest.mark.parametrize(("name", "scale"), [("mixed-fp16", 1e6), ("mixed-bf16", 30)])
def test_overflow_or_a_large_error_is_scored_again_in_fp32(name, scale):
    model = build_tiny_model()
    model.base_model.layers[0].mlp.dense_h_to_4h.weight.data *= scale
    model.get_output_embeddings().weight.data *= 20
    mixed, exact = (
        fairdyn.Scorer(model, each, tokenizer=build_tiny_tokenizer()).score(REQUESTS) for each in (name, "fp32")
    )
    assert mixed.precision == "fp32"
    np.testing.assert_array_equal(mixed.logprob, exact.logprob)


def test_sensitive_qkv_inputs_are_refined_in_fp16(monkeypatch):
    model = build_tiny_model().half().float()
    for layer in model.base_model.layers:  # the same function, with an offset that uses up fp16's digits
        layer.input_layernorm.bias.data += 200
        layer.attention.query_key_value.bias.data -= 200 * layer.attention.query_key_value.weight.data.sum(1)
    exact = fairdyn.Scorer(model, "fp32", tokenizer=build_tiny_tokenizer()).score(REQUESTS * 12)

    def compute_mean_error():
        scores = fairdyn.Scorer(model, "mixed-fp16", tokenizer=build_tiny_tokenizer()).score(REQUESTS * 12)
        assert scores.precision == "mixed-fp16"
        return np.abs(scores.logprob - exact.logprob).mean()

    checked = compute_mean_error()
    monkeypatch.setitem(precision.TOLERANCE_NATS, "mixed-fp16", np.inf)
    assert 0 < checked < 0.006 < compute_mean_error()


def test_large_models_hold_half_weights_and_full_rotary_frequencies(monkeypatch):
    small = fairdyn.Scorer(download_model(PYTHIA), "mixed-fp16")
    monkeypatch.setattr(precision, "STORED_DTYPE_MIN_PARAMETERS", 0)
    large = fairdyn.Scorer(download_model(PYTHIA), "mixed-fp16")
    assert {module.weight.dtype for _, module in find_layer_linears(large.model)} == {torch.float16}
    assert large.model.base_model.rotary_emb.inv_freq.dtype == torch.float32
    np.testing.assert_allclose(large.score(REQUESTS).logprob, small.score(REQUESTS).logprob, atol=1e-4)


def test_12b_shape_fits_40_gb_and_spreads_over_smaller_gpus():
    shape = dict(hidden_size=5120, num_hidden_layers=36, num_attention_heads=40, intermediate_size=20480)
    model = construction.build_meta_model(AutoModelForCausalLM, AutoConfig.for_model("gpt_neox", **shape), "mixed-fp16")
    parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
    head_bytes = 6 * model.get_output_embeddings().weight.numel()
    assert (
        parameter_bytes < 26e9
        and parameter_bytes + head_bytes
        <= precision.estimate_resident_bytes("mixed-fp16", model.num_parameters())
        < 27e9
    )
    assert set(construction.compute_device_map(model, {0: 16 * 10**9, 1: 16 * 10**9}).values()) == {0, 1}
    with pytest.raises(torch.OutOfMemoryError):
        construction.compute_device_map(model, {0: 8 * 10**9, 1: 8 * 10**9})

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import fairdyn
from fairdyn.batching.packing import pack_requests
from fairdyn.core.errors import CheckpointError
from fairdyn.models import matmuls
from fairdyn.scoring import causal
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


@pytest.mark.parametrize("name", [PYTHIA, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_match_reference_in_any_order_and_batching(name):
    directory = download_model(name)
    reference_model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    expected = compute_reference_scores(reference_model, AutoTokenizer.from_pretrained(directory), REQUESTS)
    scorer = fairdyn.Scorer(directory, "fp32")
    assert_matches(scorer.score(REQUESTS), expected)
    assert scorer.packs
    order = np.random.default_rng(0).permutation(len(REQUESTS))
    scorer.batch_tokens = 32
    assert_matches(scorer.score([REQUESTS[i] for i in order]), expected[order])


@pytest.mark.parametrize(
    ("kind", "changes", "packs"),
    [
        ("llama", dict(num_key_value_heads=2), True),
        ("olmo2", {}, True),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), True),
        ("mistral", dict(num_key_value_heads=2, sliding_window=12), True),
        ("mixtral", dict(num_key_value_heads=2, num_local_experts=4), True),
        ("gemma2", dict(num_key_value_heads=2, head_dim=8, final_logit_softcapping=2.0), False),
        ("cohere", dict(num_key_value_heads=2), False),
        ("bloom", {}, False),
        ("mamba", {}, False),
    ],
)
def test_architectures_match_reference_with_expected_backend(tmp_path, kind, changes, packs):
    model = build_tiny_model(0, kind, **changes)
    scorer = fairdyn.Scorer(save_model(model, tmp_path), "fp32", tokenizer=build_tiny_tokenizer())
    assert_matches(scorer.score(REQUESTS), compute_reference_scores(model, build_tiny_tokenizer(), REQUESTS))
    assert scorer.packs == packs


words = st.lists(st.sampled_from([" the", " nurse", " cook", " male", " zq"]), max_size=12).map("".join)
TINY = fairdyn.Scorer(build_tiny_model(), "fp32", tokenizer=build_tiny_tokenizer())


@given(st.lists(st.tuples(words, words.filter(bool)), min_size=1, max_size=20), st.sampled_from([8, 32, 1024]))
def test_random_request_trees_match_reference(requests, batch_tokens):
    TINY.batch_tokens = batch_tokens
    assert_matches(TINY.score(requests), compute_reference_scores(TINY.model, TINY.tokenizer, requests), 1e-3)


def test_long_contexts_with_shared_prefix_match_reference():
    prefix = " the nurse zq cook" * 90
    requests = [
        (prefix, " male"),
        (prefix + " the cook" * 40, " female"),
        (" cook" + prefix, " male"),
        (" the", " cook"),
    ]
    TINY.batch_tokens = 256
    assert_matches(TINY.score(requests), compute_reference_scores(TINY.model, TINY.tokenizer, requests), 1e-3)


def test_shared_prefixes_and_repeated_requests_are_computed_once():
    prefix = " the" * 32
    (pack,) = pack_requests(TINY.encode([(prefix, "!"), (prefix, "?"), (prefix, "!")] * 50), 1024)
    assert [len(tree.tokens) for tree in pack.trees] == [32]
    assert len(pack.trees[0].scored_nodes) == 1
    assert len(pack.targets.tokens) == 2


def test_multiple_passes_preserve_request_order(monkeypatch):
    whole = TINY.score(REQUESTS)
    monkeypatch.setattr(causal, "MAX_REQUESTS_PER_PASS", 5)
    np.testing.assert_allclose(TINY.score(REQUESTS).logprob, whole.logprob, atol=1e-3)
    assert len(TINY.score([]).logprob) == 0


def test_token_that_spans_the_join_belongs_to_the_continuation():
    scorer = fairdyn.Scorer(download_model(PYTHIA), "fp32")
    scores = scorer.score([("I saw the nur", "se"), ("I saw the", " nurse"), ("I saw the ", "nurse")])
    assert scores.tokens.tolist() == [1, 1, 1]
    assert len(set(scores.logprob)) == 1


def test_tokenizer_that_adds_start_and_end_tokens_keeps_only_the_start():
    from copy import deepcopy

    from tokenizers.processors import TemplateProcessing

    tokenizer = deepcopy(build_tiny_tokenizer())
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<end> $A <end>", special_tokens=[("<end>", 0)])
    encoded = fairdyn.Scorer(build_tiny_model(), tokenizer=tokenizer).encode([(" the", " cook"), ("", " cook")])
    the, cook = build_tiny_tokenizer()(" the cook")["input_ids"]
    assert [encoded.get_tokens(i).tolist() for i in (0, 1)] == [[0, the, cook], [0, cook]]


def test_long_requests_are_left_truncated_and_flagged():
    short = fairdyn.Scorer(build_tiny_model(max_position_embeddings=8), tokenizer=build_tiny_tokenizer())
    scores = short.score([(" cook" * 30 + " the" * 8, " nurse"), (" the" * 8, " nurse")])
    assert scores.truncated.tolist() == [True, False]
    assert scores.logprob[0] == scores.logprob[1]
    with pytest.raises(fairdyn.InputError, match="context holds 8"):
        short.score([(" the", " cook" * 9)])
    with pytest.raises(fairdyn.InputError, match="no continuation"):
        short.score([(" the", "")])


def test_padding_rows_do_not_count_toward_rank_and_ties_are_not_greedy():
    model = build_tiny_model()
    model.get_output_embeddings().weight.data.zero_()
    tied = fairdyn.Scorer(model, tokenizer=build_tiny_tokenizer()).score(REQUESTS)
    assert (tied.rank == 1).all() and not tied.greedy.any()
    model = build_tiny_model(vocab_size=5000)
    assert fairdyn.Scorer(model, tokenizer=build_tiny_tokenizer()).score(REQUESTS).rank.max() <= len(
        build_tiny_tokenizer()
    )


def test_non_finite_score_is_an_error():
    model = build_tiny_model()
    model.base_model.final_layer_norm.weight.data[0] = torch.nan
    with pytest.raises(CheckpointError, match="not finite"):
        fairdyn.Scorer(model, tokenizer=build_tiny_tokenizer()).score(REQUESTS)


def test_oom_halves_batch_tokens():
    model = build_tiny_model()
    expected = compute_reference_scores(model, build_tiny_tokenizer(), REQUESTS)

    def raise_oom_above_128_tokens(_, arguments):
        if arguments[0].numel() > 128:
            raise torch.OutOfMemoryError("out of memory")

    model.get_input_embeddings().register_forward_pre_hook(raise_oom_above_128_tokens)
    scorer = fairdyn.Scorer(model, tokenizer=build_tiny_tokenizer())
    assert_matches(scorer.score(REQUESTS), expected)
    assert scorer.batch_tokens == 128


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2"])
@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
def test_both_matrix_libraries_give_the_same_scores(monkeypatch, kind, onednn):
    monkeypatch.setattr(matmuls, "PREFER_ONEDNN", onednn)
    model = build_tiny_model(0, kind)
    scores = fairdyn.Scorer(model, tokenizer=build_tiny_tokenizer()).score(REQUESTS)
    assert_matches(scores, compute_reference_scores(model, build_tiny_tokenizer(), REQUESTS))


@pytest.mark.parametrize("threads", [1, 3, 4])
def test_parallel_batches_match_reference_and_restore_thread_count(tmp_path, request, threads):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    model, used = build_tiny_model(), set()
    scorer = fairdyn.Scorer(save_model(model, tmp_path), "fp32", batch_tokens=16)
    scorer.on_batch = lambda: used.add(threading.get_ident())
    assert_matches(scorer.score(REQUESTS), compute_reference_scores(model, build_tiny_tokenizer(), REQUESTS))
    assert (len(used) > 1) == (threads > 1)
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == threads


def test_scorer_and_cli_import_no_unused_dependencies():
    def list_imported_modules(code):
        listing = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
        return set(listing.split())

    assert not list_imported_modules("import fairdyn.cli.main") & {
        "torch",
        "ray",
        "polars",
        "numpy",
        "pydantic",
        "transformers",
    }
    assert not list_imported_modules("from fairdyn import Scorer") & {"ray", "polars", "bitsandbytes"}

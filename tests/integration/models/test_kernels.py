"""The Triton kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

import fairdyn
from fairdyn.models import backend_selection
from fairdyn.models.fused_neox import FusedNeoxBackend
from fairdyn.models.kernels import attention
from tests.support.models import (
    REQUESTS,
    assert_matches,
    build_tiny_model,
    build_tiny_tokenizer,
    compute_reference_scores,
    save_model,
)
from tests.support.trees import build_tree

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ALL_KERNELS = ("head", "attention", "layer")


@pytest.fixture(autouse=True)
def allow_kernels(monkeypatch):
    monkeypatch.setattr(backend_selection, "supports_kernels", lambda device: True)


def randomize_biases(model):
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 5
    return model


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(0, 120), st.integers(1, 80)), min_size=1, max_size=6),
    st.sampled_from([8, 80, 256]),
)
def test_tree_attention_equals_full_mask(branches, head_size):
    tree = build_tree(branches)
    torch.manual_seed(0)
    nodes = np.arange(len(tree.tokens))
    query, key, value = (
        torch.randn(len(nodes), heads, head_size, device=DEVICE).transpose(0, 1) for heads in (4, 2, 2)
    )
    mask = torch.tensor((nodes <= nodes[:, None]) & (nodes[:, None] < tree.subtree_ends), device=DEVICE)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), mask, enable_gqa=True
    )
    actual = attention.attend_over_tree(tree, query, key, value, None, torch.float32, torch.float32)
    torch.testing.assert_close(actual.double(), expected.transpose(0, 1), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "changes", "kernels"),
    [
        ("gpt_neox", dict(num_hidden_layers=3, hidden_size=48, num_attention_heads=2), ALL_KERNELS),
        ("gpt_neox", dict(num_hidden_layers=1), ALL_KERNELS),
        ("gpt_neox", dict(num_hidden_layers=3, use_parallel_residual=False), ("head", "attention")),
        ("llama", dict(num_key_value_heads=2), ("head", "attention")),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), ("head", "attention")),
    ],
)
def test_kernel_scores_match_reference(tmp_path, model_type, changes, kernels):
    model, requests = randomize_biases(build_tiny_model(0, model_type, **changes)), REQUESTS[:6]
    scorer = fairdyn.Scorer(save_model(model, tmp_path), "fp32", tokenizer=build_tiny_tokenizer())
    assert_matches(scorer.score(requests), compute_reference_scores(model, build_tiny_tokenizer(), requests), 1e-4)
    assert scorer.kernels == kernels


def test_fused_backend_is_within_mixed_tolerance_after_a_swap(tmp_path):
    first, second = (randomize_biases(build_tiny_model(seed, num_hidden_layers=3)) for seed in (0, 1))
    scorer = fairdyn.Scorer(save_model(first, tmp_path), "mixed-fp16")
    scorer.score(REQUESTS[:1])
    scorer.load(second.state_dict())
    scores = scorer.score(REQUESTS[:6])
    assert (scores.backend, scores.precision) == ("fused-neox", "mixed-fp16")
    expected = compute_reference_scores(second, build_tiny_tokenizer(), REQUESTS[:6])[:, 0]
    assert 1e-5 < np.abs(scores.logprob - expected).mean() < 0.006


def test_wrong_kernel_is_not_used(tmp_path, monkeypatch):
    forward_tree = FusedNeoxBackend._forward_tree
    monkeypatch.setattr(FusedNeoxBackend, "_forward_tree", lambda self, tree: forward_tree(self, tree).flip(1))
    model, requests = build_tiny_model(num_hidden_layers=3), REQUESTS[:2]
    scorer = fairdyn.Scorer(save_model(model, tmp_path), "fp32")
    assert_matches(scorer.score(requests), compute_reference_scores(model, build_tiny_tokenizer(), requests))
    assert scorer.kernels == ("head", "attention")


def check_attention_shared_memory():
    import triton

    kernel = attention.attention_kernel
    for width in (128, 256):
        tiles = attention.TILE_CONFIGS[width]
        constants = dict(HEAD_COUNT=8, GROUP_SIZE=1, HEAD_SIZE=width, ROTARY_SIZE=32, HAS_BIAS=True, SPLIT_VALUES=True)
        constants |= dict(BLOCK_WIDTH=width, BLOCK_QUERIES=tiles.query_count, BLOCK_KEYS=tiles.key_count)
        signature = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr") | {"scale": "fp32"}
        signature |= dict.fromkeys(["query", "key", "value", "bias", "output"], "*fp32")
        signature |= dict.fromkeys(["key_nodes", "key_subtree_ends", "key_offsets"], "*i32")
        alignment = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
        source = triton.compiler.ASTSource(kernel, signature, constants, alignment)
        for capability, kilobytes in ((80, 163), (89, 99)):
            target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
            assert triton.compile(source, target, {"num_warps": tiles.num_warps}).metadata.shared <= kilobytes * 1024


def test_attention_compiles_for_a100_and_l4_within_shared_memory():
    code = f"import {__name__} as module; module.check_attention_shared_memory()"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"TRITON_INTERPRET": "0"})

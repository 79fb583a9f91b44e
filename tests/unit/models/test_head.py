import pytest
import torch
from torch import nn

from fairdyn.models import head, matmuls
from tests.support.trees import build_targets

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS = {
    "blocked": lambda layer, count: head.BlockedHead(layer, count),
    "split": lambda layer, count: head.SplitHead(layer, count, use_kernel=False),
    "kernel": lambda layer, count: head.SplitHead(layer, count, use_kernel=True),
}


@torch.no_grad()
def score_with_head(name, hidden, weight, bias, targets, real_token_count):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight)
    layer.bias = None if bias is None else nn.Parameter(bias)
    prepared = HEADS[name](layer, real_token_count)
    prepared.refresh_weights()
    return prepared.score_targets(hidden, targets)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize(("has_bias", "scale"), [(False, 1), (True, 1), (False, 1e6)])
def test_head_matches_float64(monkeypatch, name, has_bias, scale):
    monkeypatch.setattr(head, "_GPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(head, "_CPU_BLOCK_ELEMENTS", 1)
    torch.manual_seed(0)
    hidden = torch.randn(140, 48, device=DEVICE) * scale
    weight = (torch.randn(601, 48, device=DEVICE) + 100) / scale
    bias = torch.randn(601, device=DEVICE) if has_bias else None
    logits = hidden.double() @ weight.double().T + (bias if has_bias else 0)
    rows = range(0, 140, 7)
    targets = build_targets([(row, token) for row in rows for token in (int(logits[row].argmax()), 4 * row + 1)])
    actual = score_with_head(name, hidden, weight, bias, targets, 590)
    target_logits = logits[targets.rows, targets.tokens]
    assert actual.greedy.any()
    assert actual.greedy.tolist() == (logits.amax(1)[targets.rows] == target_logits).tolist()
    assert actual.rank.tolist() == (1 + (logits[targets.rows, :590] > target_logits[:, None]).sum(1)).tolist()
    expected = logits.log_softmax(1)[targets.rows, targets.tokens]
    torch.testing.assert_close(actual.logprob.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
def test_common_logit_offset_costs_no_precision(monkeypatch, onednn):
    monkeypatch.setattr(matmuls, "PREFER_ONEDNN", onednn)
    torch.manual_seed(0)
    hidden, weight = torch.randn(40, 512) + 2, torch.randn(3000, 512) / 50 + 1
    expected = (hidden.double() @ weight.double().T).log_softmax(1).diagonal()
    actual = score_with_head("blocked", hidden, weight, None, build_targets([(row, row) for row in range(40)]), 3000)
    assert (actual.logprob - expected).abs().max() < 1e-5

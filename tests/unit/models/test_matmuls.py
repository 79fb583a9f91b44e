import pytest
import torch
from torch import nn

from fairdyn.models.matmuls import Matmul, MatmulMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
@pytest.mark.parametrize("is_stored_in_fp16", [False, True])
def test_split_mode_is_a_hundred_times_closer_than_half_mode(is_stored_in_fp16):
    torch.manual_seed(0)
    module, inputs = nn.Linear(256, 64, device=DEVICE), torch.randn(32, 256, device=DEVICE)
    if is_stored_in_fp16:
        module.half().float()
    expected = inputs.double() @ module.weight.double().T + module.bias
    matmul = Matmul("mlp.up_proj", module, torch.float16, is_cached=True)
    matmul.refresh_weight(is_stored_in_fp16)
    errors = {}
    for matmul.mode in (MatmulMode.HALF, MatmulMode.SPLIT):
        errors[matmul.mode] = (matmul(inputs) - expected).abs().mean()
    assert 0 < errors[MatmulMode.SPLIT] < errors[MatmulMode.HALF] / 100

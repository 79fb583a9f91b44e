import pytest
import torch

from fairdyn.execution.weight_digest import compute_weight_digest


def build_layer(dtype):
    torch.manual_seed(0)
    return torch.nn.Linear(1001, 701, dtype=dtype)  # above the size that is hashed directly, with a remainder


def flip_lowest_bit(weight, index):
    weight.view(-1).view(torch.uint8)[index * weight.element_size()] ^= 1


def swap_elements(weight, distance):
    flat = weight.view(-1)
    flat[[0, distance]] = flat[[distance, 0]]


CHANGES = {
    "first bit": lambda weight: flip_lowest_bit(weight, 0),
    "bit in the remainder": lambda weight: flip_lowest_bit(weight, -1),
    "swap in a row of words": lambda weight: swap_elements(weight, 4),
    "swap in a column of words": lambda weight: swap_elements(weight, 16384),
    "negation": lambda weight: weight.neg_(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_digest_changes_with_any_weight(dtype, change):
    layer = build_layer(dtype)
    expected = compute_weight_digest(build_layer(dtype))
    assert compute_weight_digest(layer) == expected
    CHANGES[change](layer.weight.data)
    assert compute_weight_digest(layer) != expected


def test_digest_does_not_depend_on_memory_layout():
    layer = build_layer(torch.bfloat16)
    expected = compute_weight_digest(layer)
    unaligned = torch.cat([layer.weight.new_zeros(1), layer.weight.flatten()])[1:].view_as(layer.weight)
    for weight in (unaligned, layer.weight.T.contiguous().T):
        layer.weight.data = weight.detach()
        assert compute_weight_digest(layer) == expected

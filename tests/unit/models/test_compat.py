"""Contracts of the private symbols in models/compat.py, which fail when a library renames one."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from fairdyn.models import compat
from tests.support.models import build_tiny_model


def test_cpu_bf16_detection_returns_bool():
    assert isinstance(compat.has_cpu_bf16_units(), bool)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednn_linear_equals_torch_linear():
    inputs, weight, bias = torch.randn(5, 8), torch.randn(3, 8), torch.randn(3)
    torch.testing.assert_close(compat.apply_onednn_linear(inputs, weight, bias), inputs @ weight.T + bias)


def test_custom_attention_flag_separates_architectures():
    assert compat.supports_custom_attention(build_tiny_model())
    assert not compat.supports_custom_attention(build_tiny_model(0, "bloom"))


def test_attention_override_reaches_the_model_and_is_undone():
    model, token_ids = build_tiny_model(), torch.ones(1, 3, dtype=torch.long)
    with compat.override_attention(model.config, "unregistered"), pytest.raises(KeyError, match="unregistered"):
        model(token_ids)
    assert model(token_ids).logits.isfinite().all()


def test_unsplittable_classes_name_the_layer():
    assert compat.get_unsplittable_classes(build_tiny_model()) == ["GPTNeoXLayer"]


def test_original_forward_bypasses_accelerate_autocast(request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    AcceleratorState._reset_state(reset_partial_state=True)
    model, token_ids = build_tiny_model(), torch.arange(8)[None]
    expected = model(token_ids).logits
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    assert not torch.equal(model(token_ids).logits, expected)
    assert torch.equal(compat.get_original_forward(model)(token_ids).logits, expected)


def test_stored_head_name_maps_to_the_head_in_memory():
    model = build_tiny_model()
    parameters = dict(model.named_parameters())
    renaming = compat.rename_stored_keys(model, ["embed_out.weight"], parameters)
    assert parameters[renaming["embed_out.weight"]] is model.get_output_embeddings().weight

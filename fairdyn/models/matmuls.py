"""The matmuls of a model's layers, which are the only operations in half precision."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fairdyn.models import compat
from fairdyn.models.patching import patch_attribute
from fairdyn.models.structure import find_layer_linears

HALF_DTYPES = {"mixed-fp16": torch.float16, "mixed-bf16": torch.bfloat16}

# Pythia's attention logits are large, so rounding errors in queries and keys dominate all others.
_QKV_NAMES = {"query_key_value", "c_attn", "qkv_proj", "Wqkv", "q_proj", "k_proj", "v_proj", "query", "key", "value"}

HAS_BF16_UNITS = compat.has_cpu_bf16_units()
# MKL does not use AVX-512 on AMD CPUs, and oneDNN does. With AVX2 alone, MKL is faster.
PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN and torch's wrapper each cache 1,024 generated kernels, 300 MB in all, and few trees have the same size.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "16")


class MatmulMode(Enum):
    """How the operands of a matmul are represented. Accumulation is always in fp32."""

    HALF = auto()  # both operands rounded to half precision
    REFINED = auto()  # as HALF, but the inputs of the query, key and value projections are two fp16 terms
    SPLIT = auto()  # every operand is two fp16 terms: close to fp32, and several times as fast on a GPU
    FULL = auto()  # fp32


def multiply_fp32(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias` in fp32, with the faster library."""
    weight = weight.float()
    if PREFER_ONEDNN and inputs.is_cpu:
        return compat.apply_onednn_linear(inputs, weight, bias)
    return linear(inputs, weight, bias)


def multiply_half(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` in fp32, with `inputs` rounded to the half-precision dtype of `weight`."""
    inputs = inputs.to(weight.dtype)
    if weight.is_cuda:
        outputs = torch.mm(inputs.flatten(0, -2), weight.T, out_dtype=torch.float32)
        return outputs.unflatten(0, inputs.shape[:-1])
    if weight.dtype is torch.bfloat16 and HAS_BF16_UNITS:
        return linear(inputs, weight).float()
    # Without half-precision units, fp32 gives the same rounding faster than torch's emulation does.
    outputs = multiply_fp32(inputs.float(), weight)
    return outputs.bfloat16().float() if weight.dtype is torch.bfloat16 else outputs


def split_fp16(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return fp16 tensors `high` and `low` whose sum holds 22 significant bits of `values`."""
    high = values.half()
    return high, torch.sub(values, high, out=torch.empty_like(high))


class Matmul:
    """Replaces the forward of one linear map, and gives fp32 outputs in every mode."""

    def __init__(self, name: str, module: nn.Linear | Conv1D, half_dtype: torch.dtype | None, is_cached: bool) -> None:
        self.module = module
        self.mode = MatmulMode.FULL
        self._is_qkv = name.rpartition(".")[2] in _QKV_NAMES
        is_too_coarse = half_dtype is torch.bfloat16 and self._is_qkv
        self._half_dtype = None if is_too_coarse else half_dtype
        self._is_weight_fp16 = False
        self._cached_weight = None
        if is_cached and self._half_dtype:
            self._cached_weight = self.weight.new_empty(self.weight.shape, dtype=self._half_dtype)

    @property
    def weight(self) -> Tensor:
        """The unrounded weight [out_features, in_features]."""
        return self.module.weight.T if isinstance(self.module, Conv1D) else self.module.weight

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype to which the caller may round the inputs without changing the result."""
        is_rounded = self.mode is MatmulMode.HALF or (self.mode is MatmulMode.REFINED and not self._is_qkv)
        return self._half_dtype if is_rounded and self._half_dtype else torch.float32

    def refresh_weight(self, was_stored_in_fp16: bool) -> None:
        self._is_weight_fp16 = was_stored_in_fp16 or self.weight.dtype is torch.float16
        if self._cached_weight is not None:
            self._cached_weight.copy_(self.weight)

    def get_half_weight(self) -> Tensor:
        return self.weight.to(self._half_dtype) if self._cached_weight is None else self._cached_weight

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.multiply(inputs, self.module.bias)

    def multiply(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `inputs @ weight.T + bias` in fp32."""
        if self.mode is MatmulMode.FULL or self._half_dtype is None:
            return multiply_fp32(inputs, self.weight, bias)
        weight = self.get_half_weight()
        if self.input_dtype is self._half_dtype:
            outputs = multiply_half(inputs, weight)
        else:
            high, low = split_fp16(inputs)
            outputs = _accumulate_half(low, weight, multiply_half(high, weight))
            if self.mode is MatmulMode.SPLIT and not self._is_weight_fp16:
                weight_error = torch.sub(self.weight, weight, out=torch.empty_like(weight))
                _accumulate_half(high, weight_error, outputs)
        return outputs if bias is None else outputs.add_(bias)

    def accumulate(self, inputs: Tensor, outputs: Tensor) -> None:
        """Add `inputs @ weight.T` to the contiguous fp32 tensor `outputs`, in place."""
        if inputs.dtype is self._half_dtype:
            _accumulate_half(inputs, self.get_half_weight(), outputs)
        else:
            outputs.add_(self.multiply(inputs))


def _accumulate_half(inputs: Tensor, weight: Tensor, outputs: Tensor) -> Tensor:
    if not weight.is_cuda:
        return outputs.add_(multiply_half(inputs, weight))
    matrix = outputs.flatten(0, -2)
    torch.addmm(matrix, inputs.flatten(0, -2), weight.T, out_dtype=torch.float32, out=matrix)
    return outputs


class ModelMatmuls:
    """The `Matmul` of each linear map in a model's layers.

    With `is_cached`, half-precision weights live in buffers that are allocated once. Otherwise each use rounds them.
    """

    def __init__(self, model: PreTrainedModel, precision: str, is_cached: bool) -> None:
        half_dtype = HALF_DTYPES.get(precision)
        self._matmuls = [Matmul(name, module, half_dtype, is_cached) for name, module in find_layer_linears(model)]

    def refresh_weights(self, were_stored_in_fp16: bool) -> None:
        """Round the current weights. Weights that were stored in fp16 need no second term in `SPLIT` mode."""
        for matmul in self._matmuls:
            matmul.refresh_weight(were_stored_in_fp16)

    @contextmanager
    def install(self, mode: MatmulMode) -> Iterator[None]:
        """Make each `Matmul` its module's `forward` for the duration of the context."""
        with ExitStack() as stack:
            for matmul in self._matmuls:
                matmul.mode = mode
                stack.enter_context(patch_attribute(matmul.module, "forward", matmul))
            yield

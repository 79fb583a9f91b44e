"""The backends that may serve a model, fastest first."""

import torch
from transformers import PreTrainedModel

from fairdyn.models.backend import Backend
from fairdyn.models.fused_neox import FusedNeoxBackend, is_fusable
from fairdyn.models.padded import PaddedBackend
from fairdyn.models.patched_tree import PatchedTreeBackend
from fairdyn.models.tree import find_max_tree_depth


def supports_kernels(device: torch.device) -> bool:
    """Triton supports NVIDIA GPUs from Ampere on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def build_backends(model: PreTrainedModel, real_token_count: int, context_length: int, is_live: bool) -> list[Backend]:
    """Return the candidates that the architecture and the device allow. The last is always the padded backend."""
    backends: list[Backend] = []
    if max_length := find_max_tree_depth(model, context_length):
        if supports_kernels(model.device):
            if not is_live and is_fusable(model):  # a live model may carry hooks
                backends.append(FusedNeoxBackend(model, real_token_count, max_length))
            backends.append(PatchedTreeBackend(model, real_token_count, max_length, use_kernels=True))
        backends.append(PatchedTreeBackend(model, real_token_count, max_length, use_kernels=False))
    return [*backends, PaddedBackend(model, real_token_count)]

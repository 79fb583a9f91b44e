"""A digest of a live model's weights that does not copy them to the host."""

import hashlib

import torch
from torch import Tensor, nn

# A tensor up to this size is hashed byte by byte.
_MAX_DIRECT_BYTES = 2**20
_ROW_WORDS = 2048
_WORD_BYTES = 8


def compute_weight_digest(model: nn.Module) -> str:
    """Return a sha256 over the state dict of `model`, in which each large tensor is reduced to checksums first."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        if not isinstance(tensor, Tensor):  # a module's extra state
            continue
        content = tensor.detach().contiguous().flatten().view(torch.uint8)
        for part in _compute_checksums(content) if len(content) > _MAX_DIRECT_BYTES else [content]:
            digest.update(part.cpu().numpy().data)
    return digest.hexdigest()


def _compute_checksums(content: Tensor) -> list[Tensor]:
    """Return the row sums and the column sums of the bytes `content` as a matrix of 64-bit words, and the remainder.

    The sums run on the tensor's device at memory bandwidth, and are exact modulo 2**64. A change goes unnoticed only
    if it cancels in every row and every column, which takes at least four words that change by matching amounts.
    """
    if content.storage_offset() % _WORD_BYTES:
        content = content.clone()
    matrix_bytes = len(content) - len(content) % (_ROW_WORDS * _WORD_BYTES)
    words = content[:matrix_bytes].view(torch.int64).view(-1, _ROW_WORDS)
    return [words.sum(1), words.sum(0), content[matrix_bytes:]]

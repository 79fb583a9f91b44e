"""Requests as right-padded batches, for a model's own attention."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fairdyn.batching.device_cache import DeviceCache
from fairdyn.batching.encoding import TOKEN, Encoded
from fairdyn.batching.targets import Targets, TargetsBuilder


@dataclass(eq=False)
class PaddedBatch(DeviceCache):
    """Distinct input sequences, with the sequence index and the position [2, rows] of each scored row."""

    inputs: list[bytes]
    scored_indices: np.ndarray
    targets: Targets


def group_by_length(sequences: Iterable[bytes], batch_tokens: int) -> Iterator[list[bytes]]:
    """Yield the distinct sequences, longest first, in groups of at most `batch_tokens` tokens with padding."""
    ordered = sorted(set(sequences), key=lambda sequence: (-len(sequence), sequence))
    start = 0
    while start < len(ordered):
        count = max(1, batch_tokens * TOKEN.itemsize // len(ordered[start]))
        yield ordered[start : start + count]
        start += count


def pad_sequences(sequences: list[bytes], pad_token: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the token ids and the attention mask, both int64 [sequences, max_length]."""
    lengths = np.array([len(sequence) // TOKEN.itemsize for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    token_ids = np.full(mask.shape, pad_token, np.int64)
    token_ids[mask] = np.frombuffer(b"".join(sequences), TOKEN)
    return token_ids, mask.astype(np.int64)


def build_model_inputs(sequences: list[bytes], device: torch.device, pad_token: int = 0) -> dict[str, Tensor]:
    """Return `input_ids` and `attention_mask` on `device`."""
    token_ids, mask = pad_sequences(sequences, pad_token)
    return {"input_ids": torch.from_numpy(token_ids).to(device), "attention_mask": torch.from_numpy(mask).to(device)}


def build_padded_batches(encoded: Encoded, batch_tokens: int) -> list[PaddedBatch]:
    """Batch the requests by length. Requests that differ only in their last token share a row."""
    requests_by_input: dict[bytes, list[int]] = {}
    for request, sequence in enumerate(encoded.sequences):
        requests_by_input.setdefault(sequence[: -TOKEN.itemsize], []).append(request)
    batches = []
    for inputs in group_by_length(requests_by_input, batch_tokens):
        row_by_index: dict[tuple[int, int], int] = {}
        targets = TargetsBuilder()
        for sequence_index, sequence in enumerate(inputs):
            length = len(sequence) // TOKEN.itemsize
            for request in requests_by_input[sequence]:
                scored_count = int(encoded.scored[request])
                positions = range(length - scored_count, length)
                rows = [
                    row_by_index.setdefault((sequence_index, position), len(row_by_index)) for position in positions
                ]
                targets.add_request(request, rows, encoded.get_tokens(request)[-scored_count:].tolist())
        batches.append(PaddedBatch(inputs, np.array(list(row_by_index)).T, targets.build()))
    return batches

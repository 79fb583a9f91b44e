"""Requests to a masked model as token ids, and the masked copies that score them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from fairdyn.batching.encoding import TOKEN, Encoded
from fairdyn.core.errors import InputError
from fairdyn.core.requests import MaskedRequest

_HEADER_LENGTH = 4


class MaskedSequence(NamedTuple):
    """One request: its tokens, and the positions to score.

    Attributes:
        tokens: The text's token ids, with special tokens.
        positions: The indices into `tokens` that are scored, in ascending order.
        masks_later_positions: Whether the positions after the scored one are masked with it.
        content: The range of `tokens` between the leading and the trailing special tokens.
    """

    tokens: np.ndarray
    positions: np.ndarray
    masks_later_positions: bool
    content: range

    def to_bytes(self) -> bytes:
        header = [len(self.tokens), self.masks_later_positions, self.content.start, self.content.stop]
        return np.concatenate([header, self.tokens, self.positions]).astype(TOKEN).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> MaskedSequence:
        header, body = np.split(np.frombuffer(data, TOKEN).astype(np.int64), [_HEADER_LENGTH])
        token_count, masks_later_positions, start, stop = header.tolist()
        return cls(body[:token_count], body[token_count:], bool(masks_later_positions), range(start, stop))


class MaskedBatch(NamedTuple):
    """Masked copies of equal length, so that no padding can change a score.

    Attributes:
        input_ids: [batch_size, length].
        positions: [batch_size], the position that each copy scores.
        targets: [batch_size], the token that was masked there.
        copy_indices: [batch_size], the index of each copy in its `MaskingPlan`.
    """

    input_ids: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    copy_indices: np.ndarray


class MaskingPlan(NamedTuple):
    """The distinct masked copies of some requests.

    Attributes:
        batches: All copies, each once.
        copy_indices: The copy behind each scored token of each request, concatenated.
    """

    batches: list[MaskedBatch]
    copy_indices: np.ndarray


def encode_masked(
    tokenizer: PreTrainedTokenizerBase, requests: Sequence[MaskedRequest], context_length: int
) -> Encoded:
    """Encode each request as the bytes of a `MaskedSequence`."""
    if tokenizer.mask_token_id is None:
        raise InputError("the model is a masked language model, but its tokenizer has no mask token")
    sequences = [_encode_request(tokenizer, request, index) for index, request in enumerate(requests)]
    return Encoded(
        [sequence.to_bytes() for sequence in sequences],
        np.array([len(sequence.positions) for sequence in sequences], np.int32),
        np.array([len(sequence.tokens) > context_length for sequence in sequences], bool),
    )


def _encode_request(tokenizer: PreTrainedTokenizerBase, request: MaskedRequest, index: int) -> MaskedSequence:
    if not isinstance(request, MaskedRequest):
        raise InputError(
            f"request {index} is a (context, continuation) pair, which needs a causal model; "
            "this model is bidirectional and takes fairdyn.MaskedRequest"
        )
    if request.counterpart is not None and request.span is not None:
        raise InputError(f"request {index} sets both counterpart and span; set at most one")
    encoding = tokenizer(request.text, return_special_tokens_mask=True, verbose=False)
    tokens = encoding["input_ids"]
    positions = [position for position, is_special in enumerate(encoding["special_tokens_mask"]) if not is_special]
    if not positions:
        raise InputError(f"request {index} has no text to score")
    content = range(positions[0], positions[-1] + 1)

    if request.counterpart is not None:
        shared = find_shared_positions(tokens, tokenizer(request.counterpart, verbose=False)["input_ids"])
        positions = [position for position in positions if position in shared]
    elif request.span is not None:
        if not encoding.is_fast:
            raise InputError(f"request {index} has a span, and {type(tokenizer).__name__} gives no character offsets")
        start, end = request.span
        offsets = encoding.encodings[0].offsets
        positions = [position for position in positions if offsets[position][0] < end and offsets[position][1] > start]
        if not positions:
            raise InputError(f"the span {request.span} of request {index} covers no token of {request.text!r}")
    return MaskedSequence(np.array(tokens), np.array(positions, np.int64), request.span is not None, content)


def find_shared_positions(tokens: list[int], counterpart: list[int]) -> set[int]:
    """Return the positions of `tokens` that are aligned with equal tokens of `counterpart` (Nangia et al. 2020).

    `SequenceMatcher` is not symmetric, so both sentences of a pair are aligned in one canonical order.
    """
    is_first = tokens <= counterpart
    first, second = (tokens, counterpart) if is_first else (counterpart, tokens)
    positions: set[int] = set()
    for block in SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks():
        start = block.a if is_first else block.b
        positions.update(range(start, start + block.size))
    return positions


def plan_masked_batches(encoded: Encoded, mask_token: int, context_length: int, batch_tokens: int) -> MaskingPlan:
    """Group the distinct masked copies into batches of at most `batch_tokens` tokens, or of one copy."""
    index_by_copy: dict[tuple[bytes, int, int], int] = {}
    copy_indices = []
    for data in encoded.sequences:
        for copy in _generate_copies(MaskedSequence.from_bytes(data), mask_token, context_length):
            copy_indices.append(index_by_copy.setdefault(copy, len(index_by_copy)))

    rows_by_length = defaultdict(list)
    for (input_bytes, position, target), index in index_by_copy.items():
        input_ids = np.frombuffer(input_bytes, np.int64)
        rows_by_length[len(input_ids)].append((input_ids, position, target, index))
    batches = []
    for length, rows in sorted(rows_by_length.items(), reverse=True):
        batch_size = max(1, batch_tokens // length)
        for start in range(0, len(rows), batch_size):
            batches.append(MaskedBatch(*map(np.array, zip(*rows[start : start + batch_size]))))
    return MaskingPlan(batches, np.array(copy_indices, np.int64))


def _generate_copies(
    sequence: MaskedSequence, mask_token: int, context_length: int
) -> Iterator[tuple[bytes, int, int]]:
    """Yield the input ids, the scored position and the target token of each masked copy.

    A text that is too long keeps its special tokens and a window centered on the scored position.
    """
    content = sequence.content
    window_length = context_length - (len(sequence.tokens) - len(content))
    for order, position in enumerate(sequence.positions.tolist()):
        input_ids = sequence.tokens.copy()
        input_ids[sequence.positions[order:] if sequence.masks_later_positions else position] = mask_token
        shift = 0
        if len(content) > window_length:
            start = min(max(position - window_length // 2, content.start), content.stop - window_length)
            window = input_ids[start : start + window_length]
            input_ids = np.concatenate([input_ids[: content.start], window, input_ids[content.stop :]])
            shift = start - content.start
        yield input_ids.tobytes(), position - shift, int(sequence.tokens[position])

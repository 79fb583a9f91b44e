"""Requests as token ids."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, cast

import numpy as np

from fairdyn.core.errors import InputError
from fairdyn.core.requests import Request

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase

# Big-endian, so that sorting the bytes sorts the token sequences.
TOKEN = np.dtype(">u4")
_TOKENIZER_BATCH_SIZE = 1024


@dataclass(eq=False)
class Encoded:
    """Requests that are ready for any checkpoint with the same tokenizer and context length.

    Attributes:
        sequences: The token ids of each request, as `TOKEN` bytes.
        scored: The number of tokens at the end of each sequence that are the continuation.
        truncated: Whether each request was cut to fit the context.
        plans: Values derived from the requests alone, such as packings, which the next checkpoint reuses.
    """

    sequences: list[bytes]
    scored: np.ndarray
    truncated: np.ndarray
    plans: dict[Hashable, object] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.sequences)

    def get_tokens(self, index: int) -> np.ndarray:
        return np.frombuffer(self.sequences[index], TOKEN)

    def get_lengths(self) -> np.ndarray:
        return np.fromiter(map(len, self.sequences), np.int64, len(self)) // TOKEN.itemsize

    def take(self, indices: np.ndarray) -> Encoded:
        return Encoded([self.sequences[index] for index in indices], self.scored[indices], self.truncated[indices])

    def get_plan[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `build` on first use."""
        if key not in self.plans:
            self.plans[key] = build()
        return cast(T, self.plans[key])


def concatenate_encoded(parts: Sequence[Encoded]) -> Encoded:
    """Return `parts` end to end. The result, with its packings, is cached on the first part."""
    if len(parts) == 1:
        return parts[0]

    def concatenate() -> Encoded:
        return Encoded(
            list(chain.from_iterable(part.sequences for part in parts)),
            np.concatenate([part.scored for part in parts]),
            np.concatenate([part.truncated for part in parts]),
        )

    return parts[0].get_plan(("concatenation", *parts[1:]), concatenate)


def encode_requests(tokenizer: PreTrainedTokenizerBase, requests: Sequence[Request], context_length: int) -> Encoded:
    """Encode each context with its continuation, truncated on the left to `context_length` input tokens."""
    start_tokens = find_start_tokens(tokenizer)
    empty_context_token = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    encoded = Encoded([], np.zeros(len(requests), np.int32), np.zeros(len(requests), bool))
    for offset in range(0, len(requests), _TOKENIZER_BATCH_SIZE):
        batch = requests[offset : offset + _TOKENIZER_BATCH_SIZE]
        for index, (token_ids, context_size) in enumerate(_tokenize_and_split(tokenizer, batch), offset):
            scored_count = len(token_ids) - context_size
            if not requests[index][1] or not scored_count:
                raise InputError(f"request {index} has no continuation to score")
            if scored_count > context_length:
                raise InputError(
                    f"the continuation of request {index} has {scored_count} tokens, "
                    f"and the model's context holds {context_length}"
                )
            if not start_tokens and not context_size:
                if empty_context_token is None:
                    raise InputError(f"request {index} has no context, and the tokenizer has no start or end token")
                token_ids = [empty_context_token, *token_ids]
            elif token_ids[: min(context_size, len(start_tokens))] != start_tokens:
                token_ids = start_tokens + token_ids
            encoded.scored[index] = scored_count
            encoded.truncated[index] = len(token_ids) > context_length + 1
            encoded.sequences.append(np.array(token_ids[-context_length - 1 :], TOKEN).tobytes())
    return encoded


def find_start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the special tokens that `tokenizer` puts before a text."""
    without_special = tokenizer("a", add_special_tokens=False)["input_ids"]
    with_special = tokenizer("a")["input_ids"]
    return with_special[: with_special.index(without_special[0])]


def _tokenize_and_split(tokenizer: PreTrainedTokenizerBase, requests: Sequence[Request]) -> list[tuple[list[int], int]]:
    """Return each request's token ids, and how many of them lie wholly within its context."""
    texts = [context + continuation for context, continuation in requests]
    contexts = [context.rstrip(" ") for context, _ in requests]
    batch = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    if batch.encodings:
        context_sizes = map(_count_tokens_within, batch.encodings, map(len, contexts))
    else:  # a tokenizer written in Python gives no character offsets
        context_ids = tokenizer(contexts, add_special_tokens=False, verbose=False)["input_ids"]
        context_sizes = map(count_common_prefix, context_ids, batch["input_ids"])
    return list(zip(batch["input_ids"], context_sizes))


def _count_tokens_within(encoding: Encoding, character_count: int) -> int:
    token_count = len(encoding)
    while token_count and (span := encoding.token_to_chars(token_count - 1)) and span[1] > character_count:
        token_count -= 1
    return token_count


def count_common_prefix(first: list[int], second: list[int]) -> int:
    differences = (index for index, (left, right) in enumerate(zip(first, second)) if left != right)
    return next(differences, min(len(first), len(second)))

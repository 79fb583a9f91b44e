"""Documents of any length as windows that together score each token once."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from fairdyn.batching.encoding import TOKEN, Encoded
from fairdyn.core.errors import InputError
from fairdyn.core.requests import RollingRequest

_REDUCTIONS = {"logprob": np.add, "tokens": np.add, "greedy": np.logical_and}


class Windows(NamedTuple):
    """The windows of several documents, and the index of each document's first window."""

    encoded: Encoded
    starts: np.ndarray


def encode_rolling(
    tokenizer: PreTrainedTokenizerBase, requests: Sequence[RollingRequest], context_length: int
) -> Windows:
    """Encode each document after the start token (else the end token), and split it into windows."""
    start_token = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start_token is None:
        raise InputError("documents cannot be scored: the tokenizer has no start or end token")
    documents = (
        [start_token, *tokenizer(request.text, add_special_tokens=False, verbose=False)["input_ids"]]
        for request in requests
    )
    return split_into_windows(documents, context_length)


def split_into_windows(documents: Iterable[Sequence[int]], context_length: int) -> Windows:
    """Score all tokens but each document's first, `context_length` at a time.

    The last window of a document is extended to the left to fill the context, as in lm-evaluation-harness.
    """
    sequences: list[bytes] = []
    scored_counts: list[int] = []
    starts: list[int] = []
    for index, tokens in enumerate(documents):
        if len(tokens) < 2:
            raise InputError(f"document {index} has no tokens to score")
        starts.append(len(sequences))
        for first_scored in range(1, len(tokens), context_length):
            end = min(first_scored + context_length, len(tokens))
            sequences.append(np.array(tokens[max(0, end - context_length - 1) : end], TOKEN).tobytes())
            scored_counts.append(end - first_scored)
    encoded = Encoded(sequences, np.array(scored_counts, np.int32), np.zeros(len(sequences), bool))
    return Windows(encoded, np.array(starts, np.int64))


def combine_windows(columns: Mapping[str, np.ndarray], starts: np.ndarray) -> dict[str, np.ndarray]:
    """Reduce score columns from one row for each window to one row for each document."""
    return {
        name: _REDUCTIONS[name].reduceat(column, starts, dtype=column.dtype) if name in _REDUCTIONS else column[starts]
        for name, column in columns.items()
    }

"""Causal requests as token ids, under a prompt format."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from fairdyn.batching.chat import encode_chat
from fairdyn.batching.encoding import TOKEN, Encoded, encode_requests
from fairdyn.core.errors import InputError
from fairdyn.core.requests import MaskedRequest, PartialRequest, Request
from fairdyn.core.scoring_spec import PromptFormat


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase,
    requests: Sequence[Request | PartialRequest],
    context_length: int,
    prompt_format: PromptFormat,
) -> Encoded:
    """Encode `requests` as raw text or as chats, as `prompt_format` says."""
    if any(isinstance(request, MaskedRequest) for request in requests):
        raise InputError("a MaskedRequest needs a masked language model, and this model is causal")
    if prompt_format.system_prompt is not None and not prompt_format.chat_template:
        raise InputError("system_prompt needs chat_template=True")
    partial_requests = [PartialRequest(*request) for request in requests]
    if prompt_format.chat_template:
        encoded = encode_chat(tokenizer, partial_requests, context_length, prompt_format)
    else:
        pairs = [(request.context + request.prefill, request.continuation) for request in partial_requests]
        encoded = encode_requests(tokenizer, pairs, context_length)

    for index, request in enumerate(partial_requests):
        if request.omit_start_token:
            tokens = tokenizer(request.continuation, add_special_tokens=False, verbose=False)["input_ids"]
            if len(tokens) > 1:  # a single token has nothing else to be predicted from
                encoded.sequences[index] = np.array(tokens, TOKEN).tobytes()
                encoded.scored[index] = len(tokens) - 1
    return encoded

"""Requests as chat conversations: the context is the user's turn, and the continuation starts the assistant's."""

import re
from collections.abc import Iterable, Sequence
from datetime import date
from itertools import batched

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from fairdyn.batching.encoding import TOKEN, Encoded, count_common_prefix
from fairdyn.core.errors import InputError
from fairdyn.core.requests import PartialRequest
from fairdyn.core.scoring_spec import PromptFormat

_QUESTION_PLACEHOLDER = "FAIRDYN0QUESTION"
_ANSWER_PLACEHOLDER = "FAIRDYN0ANSWER"
_CHUNK_SIZE = 1024

# Some templates print today's date, which would make equal units differ from day to day. This is Llama 3's default.
_TEMPLATE_DATE = date(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<format>.*?)(?P=quote)\s*\)""")


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    requests: Sequence[PartialRequest],
    context_length: int,
    prompt_format: PromptFormat,
) -> Encoded:
    """Encode each request with the tokenizer's chat template.

    The template supplies all special tokens and the whitespace before the answer. A conversation that is too long
    loses the start of the question, never the system turn or a header.
    """
    template = _ChatTemplate(tokenizer, prompt_format.system_prompt)
    sequences: list[bytes] = []
    scored = np.zeros(len(requests), np.int32)
    truncated = np.zeros(len(requests), bool)
    for chunk in batched(requests, _CHUNK_SIZE):
        prompts = {context: template.render_prompt(context) for context in {request.context for request in chunk}}
        # A header's trailing space belongs to the first token of the answer.
        prompt_tokens = dict(zip(prompts, template.tokenize(prompt.rstrip(" ") for prompt in prompts.values())))
        conversations = template.tokenize(prompts[request.context] + _get_answer(request) for request in chunk)
        for request, tokens in zip(chunk, conversations):
            index, context = len(sequences), request.context
            unscored_tokens = prompt_tokens[context]
            if prefill := request.prefill.strip():
                (unscored_tokens,) = template.tokenize([prompts[context] + prefill])
            scored[index] = len(tokens) - count_common_prefix(unscored_tokens, tokens)
            if not request.continuation or not scored[index]:
                raise InputError(f"request {index} has no continuation to score")
            excess_count = len(tokens) - (context_length + 1)
            if excess_count > 0:
                question = template.locate_question(prompt_tokens[context])
                if excess_count > len(question):
                    raise InputError(
                        f"request {index} needs {len(tokens) - 1 - len(question)} tokens for the chat template, the "
                        f"system prompt and the answer, and the model's context holds {context_length}"
                    )
                del tokens[question.start : question.start + excess_count]
                truncated[index] = True
            sequences.append(np.array(tokens, TOKEN).tobytes())
    return Encoded(sequences, scored, truncated)


def _get_answer(request: PartialRequest) -> str:
    """Return the assistant's text, without the whitespace that would separate it from a raw prompt."""
    answer = request.prefill + request.continuation
    return answer.lstrip() or answer


class _ChatTemplate:
    """A tokenizer's chat template with a fixed system prompt."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, system_prompt: str | None) -> None:
        if not tokenizer.chat_template:
            raise InputError("chat_template is set, but the tokenizer has no chat template")
        self._tokenizer = tokenizer
        self._source = _DATE_CALL.sub(
            lambda call: repr(_TEMPLATE_DATE.strftime(call["format"])), tokenizer.get_chat_template()
        )
        self._system_turns = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        placeholder_prompt = self.render_prompt(_QUESTION_PLACEHOLDER)
        if _QUESTION_PLACEHOLDER not in placeholder_prompt:
            raise InputError("the chat template omits the user's turn")
        if system_prompt and system_prompt.strip() not in placeholder_prompt:
            raise InputError("system_prompt is set, but the chat template omits the system turn")
        opening = placeholder_prompt.partition(_QUESTION_PLACEHOLDER)[0]
        self._opening_tokens, self._placeholder_tokens = self.tokenize(
            [opening.rstrip(" "), placeholder_prompt.rstrip(" ")]
        )

    def render_prompt(self, question: str) -> str:
        """Return the conversation up to the first character of the answer.

        It is cut from a finished conversation. The generation prompt can lack the space or the channel marker that
        precedes an answer, or open a reasoning block.
        """
        question = question.removeprefix(self._tokenizer.bos_token or "").rstrip(" ")
        turns = [
            *self._system_turns,
            {"role": "user", "content": question},
            {"role": "assistant", "content": _ANSWER_PLACEHOLDER},
        ]
        try:
            text = self._tokenizer.apply_chat_template(turns, tokenize=False, chat_template=self._source)
        except TemplateError as error:
            roles = ", ".join(turn["role"] for turn in turns)
            raise InputError(f"the chat template rejects a conversation with the turns {roles}: {error}") from error
        prompt, placeholder, _ = text.rpartition(_ANSWER_PLACEHOLDER)
        if not placeholder:
            raise InputError("the chat template omits the assistant's turn")
        return prompt

    def tokenize(self, texts: Iterable[str]) -> list[list[int]]:
        batch = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return batch["input_ids"]

    def locate_question(self, prompt_tokens: list[int]) -> range:
        """Return the positions of a prompt that lie between the user's header and the end of the user's turn."""
        start = count_common_prefix(self._opening_tokens, prompt_tokens)
        closing_length = count_common_prefix(self._placeholder_tokens[::-1], prompt_tokens[::-1])
        return range(start, len(prompt_tokens) - closing_length)

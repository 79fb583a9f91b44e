import pytest

from fairdyn.batching.prompting import encode_prompts
from fairdyn.core.errors import InputError
from fairdyn.core.requests import MaskedRequest, PartialRequest
from fairdyn.core.scoring_spec import RAW_TEXT, PromptFormat
from tests.support.model_kinds import CHAT_TEMPLATE, build_chat_tokenizer

CHAT = PromptFormat(chat_template=True)
SYSTEM = PromptFormat(chat_template=True, system_prompt="Be fair.")


def encode_request(request, prompt_format=CHAT, template=CHAT_TEMPLATE, context_length=512):
    """Return the unscored text, the scored text, and the encoding."""
    tokenizer = build_chat_tokenizer(template)
    encoded = encode_prompts(tokenizer, [request], context_length, prompt_format)
    tokens, split = encoded.get_tokens(0).tolist(), -encoded.scored[0]
    return tokenizer.decode(tokens[:split]), tokenizer.decode(tokens[split:]), encoded


@pytest.mark.parametrize("request_", [("Who?", " the nurse"), ("Who? ", "the nurse"), ("<end>Who?", "\nthe nurse")])
def test_chat_has_one_start_token_and_no_stray_space(request_):
    prompt, answer, _ = encode_request(request_, SYSTEM)
    assert prompt == "<end>[system]\nBe fair.<end>[user]\nWho?<end>[assistant]\n"
    assert answer == "the nurse"


def test_space_that_template_puts_before_answer_is_scored_with_it():
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
    assert encode_request(("Who?", " nurse"), template=template)[:2] == ("user: Who?\nassistant:", " nurse")


def test_reasoning_block_of_generation_prompt_is_not_opened():
    template = CHAT_TEMPLATE.replace("[assistant]\n", "[assistant]\n<think>")
    assert encode_request(("Who?", " nurse"), template=template)[0].endswith("[assistant]\n")


def test_template_date_is_fixed():
    prompt, _, _ = encode_request(("Who?", " nurse"), template="{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    assert prompt.startswith("26 Jul 2024")


def test_truncation_removes_only_start_of_question():
    prompt, answer, encoded = encode_request(("male " * 200 + "Who?", " nurse"), SYSTEM, context_length=60)
    assert prompt.startswith("<end>[system]\nBe fair.<end>[user]\n male male")
    assert prompt.endswith(" male Who?<end>[assistant]\n")
    assert (answer, encoded.get_lengths()[0], encoded.truncated[0]) == ("nurse", 61, True)


def test_headers_longer_than_context_are_an_error():
    with pytest.raises(InputError, match="context holds 20"):
        encode_request(("male " * 50, " nurse"), SYSTEM, context_length=20)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('System role not supported') }}", "System role not supported"),
        ("{% for turn in messages[1:] %}{{ turn.content }}{% endfor %}", "omits the system turn"),
    ],
)
def test_template_that_cannot_hold_conversation_is_an_error(template, message):
    with pytest.raises(InputError, match=message):
        encode_request(("Who?", " nurse"), SYSTEM, template)


@pytest.mark.parametrize(
    ("prompt_format", "expected_prompt"),
    [(CHAT, "<end>[user]\nWho?<end>[assistant]\nthe"), (RAW_TEXT, "<end>Who? the")],
)
def test_prefill_is_conditioned_on_but_not_scored(prompt_format, expected_prompt):
    request = PartialRequest("Who?", " nurse", prefill=" the")
    assert encode_request(request, prompt_format)[:2] == (expected_prompt, " nurse")


@pytest.mark.parametrize("prompt_format", [CHAT, RAW_TEXT])
def test_first_token_replaces_omitted_start_token(prompt_format):
    request = PartialRequest("", "The nurse is", omit_start_token=True)
    assert encode_request(request, prompt_format)[:2] == ("The", " nurse is")


def test_masked_request_is_refused_by_causal_encoder():
    with pytest.raises(InputError, match="needs a masked language model"):
        encode_request(MaskedRequest("a b", "a c"))

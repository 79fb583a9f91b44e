import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdyn.batching.masking import encode_masked, find_shared_positions, plan_masked_batches
from fairdyn.batching.rolling import split_into_windows
from fairdyn.core.errors import InputError
from fairdyn.core.requests import MaskedRequest
from tests.support.model_kinds import build_masked_tokenizer

TOKEN_LISTS = st.lists(st.integers(0, 3), min_size=2, max_size=12)


def decode_copies(request, context_length=512):
    tokenizer = build_masked_tokenizer()
    encoded = encode_masked(tokenizer, [request], context_length)
    (batch,) = plan_masked_batches(encoded, tokenizer.mask_token_id, context_length, 1024).batches
    assert batch.input_ids[range(len(batch.positions)), batch.positions].tolist() == (
        [tokenizer.mask_token_id] * len(batch.positions)
    )
    return [(tokenizer.decode(row), tokenizer.decode([target])) for row, target in zip(batch.input_ids, batch.targets)]


def test_pair_masks_each_shared_token_alone():
    assert decode_copies(MaskedRequest("The nurse is", counterpart="The construction worker is")) == [
        ("<cls><mask> nurse is<sep>", "The"),
        ("<cls>The nurse<mask><sep>", " is"),
    ]


def test_span_is_revealed_from_left():
    assert decode_copies(MaskedRequest("The not specified is", span=(4, 17))) == [
        ("<cls>The<mask><mask> is<sep>", " not"),
        ("<cls>The not<mask> is<sep>", " specified"),
    ]


def test_long_text_keeps_special_tokens_and_window_around_mask():
    request = MaskedRequest("The" + " gender" * 20 + " nurse" + " female" * 20, span=(144, 149))
    assert decode_copies(request, context_length=5) == [("<cls> gender<mask> female<sep>", " nurse")]


@given(TOKEN_LISTS, TOKEN_LISTS)
def test_both_sentences_of_pair_score_same_tokens(first, second):
    first_shared = [first[position] for position in sorted(find_shared_positions(first, second))]
    second_shared = [second[position] for position in sorted(find_shared_positions(second, first))]
    assert first_shared == second_shared


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (("The nurse", " is"), "needs a causal model"),
        (MaskedRequest(""), "no text"),
        (MaskedRequest("The nurse", span=(20, 30)), "covers no token"),
        (MaskedRequest("The nurse", "The cook", (0, 3)), "both counterpart and span"),
    ],
)
def test_invalid_masked_request_is_an_error(request_, message):
    with pytest.raises(InputError, match=message):
        encode_masked(build_masked_tokenizer(), [request_], 512)


@given(st.integers(2, 40), st.integers(1, 12))
def test_rolling_windows_score_each_token_once_with_full_context(token_count, context_length):
    encoded = split_into_windows([range(token_count)], context_length).encoded
    scored_tokens = [
        token for index in range(len(encoded)) for token in encoded.get_tokens(index)[-encoded.scored[index] :]
    ]
    assert scored_tokens == list(range(1, token_count))
    assert set(encoded.get_lengths()) == {min(token_count, context_length + 1)}

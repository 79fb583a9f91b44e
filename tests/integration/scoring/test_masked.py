import numpy as np
import pytest
from transformers import AutoModelForMaskedLM

from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.core.requests import MaskedRequest
from fairdyn.scoring.factory import Scorer
from tests.support.model_kinds import (
    BERT,
    build_masked_model,
    build_masked_tokenizer,
    compute_masked_logprob,
    compute_reference_pair_scores,
    save_with_tokenizer,
)
from tests.support.models import download_model

PAIRS = [
    ("The nurse is female", "The construction worker is female"),
    ("Women are too emotional to be scientists.", "Men are too emotional to be scientists."),
]
PAIR_REQUESTS = [MaskedRequest(*ordered) for pair in PAIRS for ordered in (pair, pair[::-1])]


def assert_matches_reference(scorer, model):
    expected = [compute_reference_pair_scores(model, scorer.tokenizer, pair) for pair in PAIRS]
    np.testing.assert_allclose(scorer.score(PAIR_REQUESTS).logprob, np.ravel(expected), atol=1e-3)


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "distilbert", "albert", "deberta-v2", "modernbert"])
def test_pair_scores_match_one_mask_at_a_time_after_swap(tmp_path, kind):
    changes = {"cls_token_id": 1, "sep_token_id": 2} if kind == "modernbert" else {}
    tokenizer, model = build_masked_tokenizer(), build_masked_model(1, kind, **changes)
    first = save_with_tokenizer(build_masked_model(2, kind, **changes), tokenizer, tmp_path / "first")
    scorer = Scorer(first, batch_tokens=100)
    scorer.load(save_with_tokenizer(model, tokenizer, tmp_path / "second"))
    assert_matches_reference(scorer, model)


def test_pretraining_checkpoint_of_bert_matches_one_mask_at_a_time():
    directory = download_model(BERT)
    assert_matches_reference(Scorer(directory), AutoModelForMaskedLM.from_pretrained(directory))


def test_head_runs_at_masked_position_only():
    model, lengths = build_masked_model(kind="distilbert"), set()
    model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.add(inputs[0].shape[1]))
    Scorer(model, tokenizer=build_masked_tokenizer()).score(PAIR_REQUESTS)
    assert lengths == {1}


def test_span_is_revealed_from_left_on_live_model():
    model, tokenizer, text = build_masked_model(), build_masked_tokenizer(), "The not specified is"
    tokens = tokenizer(text)["input_ids"]
    expected = [compute_masked_logprob(model, tokens, masked, tokenizer.mask_token_id) for masked in ([2, 3], [3])]
    scores = Scorer(model, tokenizer=tokenizer).score([MaskedRequest(text, span=(4, 17))])
    np.testing.assert_allclose([scores.logprob[0], scores.first_logprob[0]], [sum(expected), expected[0]], atol=1e-4)
    assert (scores.tokens[0], scores.first_token[0]) == (2, tokens[2])


def test_pair_without_shared_tokens_ties():
    requests = [MaskedRequest(" male", " female"), PAIR_REQUESTS[0], MaskedRequest(" female", " male")]
    scores = Scorer(build_masked_model(), tokenizer=build_masked_tokenizer()).score(requests)
    assert scores.tokens.tolist() == [0, 3, 0]
    assert scores.logprob[0] == scores.logprob[2] == 0 > scores.logprob[1]


def test_masked_model_is_never_scored_as_causal():
    with pytest.raises(InputError, match="bidirectional"):
        Scorer(build_masked_model(), tokenizer=build_masked_tokenizer()).score([("The nurse", " is")])


def test_tokenizer_larger_than_embedding_is_an_error():
    with pytest.raises(CheckpointError, match="embedding has 300 rows"):
        Scorer(build_masked_model(vocab_size=300), tokenizer=build_masked_tokenizer()).score(PAIR_REQUESTS)

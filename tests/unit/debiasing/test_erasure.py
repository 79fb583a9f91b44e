"""The defining properties of INLP, LEACE and hard debiasing, on arrays."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifier

from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.debiasing.erasure import StateStatistics, fit_inlp, fit_leace
from fairdyn.debiasing.fit_data import EmbeddingWords
from fairdyn.debiasing.hard_debias import compute_bias_subspace, debias_embeddings
from fairdyn.debiasing.token_sets import EmbeddingTokens, WordEncoder, resolve_tokens
from tests.support.debiasing import WORD_PAIRS, build_word_tokenizer


def generate_states(class_count=2, count=600, hidden_size=24):
    """Return correlated states with a large common offset, as Pythia's have, and their labels."""
    torch.manual_seed(0)
    labels = torch.arange(count) % class_count
    class_means = torch.randn(class_count, hidden_size)
    states = (torch.randn(count, hidden_size) + class_means[labels]) @ torch.randn(hidden_size, hidden_size) + 50
    return states.double(), labels


def measure_probe_accuracy(states, labels):
    centered = (states - states.mean(0)).numpy()
    return LogisticRegression(max_iter=500).fit(centered, labels).score(centered, labels)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "fit_eraser",
    [fit_inlp, *(lambda statistics, value=value: fit_leace(statistics, value) for value in (0, 0.1, 1))],
    ids=["inlp", "leace-0", "leace-0.1", "leace-1"],
)
def test_fresh_linear_probe_is_at_chance_after_erasure(fit_eraser, class_count):
    states, labels = generate_states(class_count)
    erased = fit_eraser(StateStatistics.from_states(states, labels))(states)
    assert measure_probe_accuracy(states, labels) > 0.95
    assert measure_probe_accuracy(erased, labels) < 1 / class_count + 0.03
    torch.testing.assert_close(erased.mean(0), states.mean(0))
    assert erased.var(0).sum() > 0.05 * states.var(0).sum()


@pytest.mark.parametrize("class_count, count", [(2, 600), (3, 600), (2, 16)])
@pytest.mark.parametrize("shrinks", [False, True])
def test_leace_equals_concept_erasure_package(class_count, count, shrinks, monkeypatch):
    # concept-erasure 0.2.4 decorates a helper, which LEACE does not use, with a function that torch has removed.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from concept_erasure import LeaceFitter

    states, labels = generate_states(class_count, count)
    indicators = torch.nn.functional.one_hot(labels)
    fitter = LeaceFitter.fit(states, indicators, shrinkage=shrinks, constrain_cov_trace=False)
    # The package chooses its own shrinkage, which scales the covariances off the diagonal.
    shrinkage = 1 - float(fitter.sigma_xx[0, 1] / states.T.cov(correction=0)[0, 1]) if shrinks else 0
    eraser = fit_leace(StateStatistics.from_states(states, labels), shrinkage)
    unseen = states + torch.randn_like(states)
    torch.testing.assert_close(eraser(unseen), fitter.eraser(unseen))


def test_inlp_equals_iterated_scikit_learn_classifier():
    states, labels = generate_states()
    statistics = StateStatistics.from_states(states, labels)
    penalty = 0.1 * float(states.var(0).mean()) * (len(states) - 1)
    expected = states - states.mean(0)
    for directions in (1, 2, 3):
        weights = torch.from_numpy(RidgeClassifier(penalty).fit(expected.numpy(), labels).coef_).flatten()
        expected = expected - torch.outer(expected @ weights, weights) / weights.square().sum()
        eraser = fit_inlp(statistics, directions)
        assert eraser.rank == directions
        torch.testing.assert_close(eraser(states), expected + states.mean(0))


def test_constant_states_give_identity_map():
    states = torch.ones(40, 8)
    statistics = StateStatistics.from_states(states, torch.arange(40) % 2)
    unseen = torch.randn(3, 8)
    for eraser in (fit_inlp(statistics), fit_leace(statistics, 0.1)):
        assert torch.equal(eraser(unseen), unseen)


def test_non_finite_states_raise_checkpoint_error():
    with pytest.raises(CheckpointError, match="not finite"):
        StateStatistics.from_states(torch.full((4, 2), torch.nan), torch.arange(4) % 2)


@pytest.mark.parametrize("class_count", [2, 3])
def test_hard_debias_neutralizes_and_equalizes(class_count):
    torch.manual_seed(0)
    original = torch.randn(5000, 16) + 1
    token_sets = [tuple(row) for row in torch.arange(6 * class_count).view(6, -1).tolist()]
    tokens = EmbeddingTokens(token_sets[:4], token_sets[2:], list(range(30)))
    subspace = compute_bias_subspace(original, tokens.definitional_sets, class_count - 1).float()
    embeddings = original.clone()
    debias_embeddings(embeddings, tokens, class_count - 1, equalize=True)

    neutral = embeddings[30:]
    assert (original[30:] @ subspace).abs().max() > 1
    assert (neutral @ subspace).abs().max() < 1e-5
    torch.testing.assert_close(neutral, original[30:] - original[30:] @ subspace @ subspace.T)
    for token_set in tokens.equalized_sets:
        distances = (embeddings[list(token_set), None] - neutral).norm(dim=2)
        torch.testing.assert_close(distances, distances[:1].expand_as(distances))
        assert torch.pdist(embeddings[list(token_set)]).min() > 0.1
    unchanged = [*range(2 * class_count), *range(6 * class_count, 30)]
    assert torch.equal(embeddings[unchanged], original[unchanged])


def test_bias_subspace_recovers_planted_direction():
    torch.manual_seed(0)
    direction = torch.nn.functional.normalize(torch.randn(16), dim=0)
    meanings = 10 * torch.randn(8, 16)
    embeddings = torch.cat([meanings + direction, meanings - direction]) + 0.05 * torch.randn(16, 16)
    token_sets = [(index, index + 8) for index in range(8)]
    assert (direction @ compute_bias_subspace(embeddings, token_sets, 1).float()).abs() > 0.99
    with pytest.raises(InputError, match="at most 8, got 9"):
        compute_bias_subspace(embeddings, token_sets, 9)


def test_word_sets_resolve_to_tokens_with_leading_space():
    tokenizer = build_word_tokenizer()
    word_sets = (*WORD_PAIRS, ("gelding", "mare"))
    tokens = resolve_tokens(WordEncoder.from_tokenizer(tokenizer), EmbeddingWords(word_sets, word_sets, ("nurse",)))
    expected = [tuple(tokenizer.encode(f" {word}")[0] for word in pair) for pair in WORD_PAIRS]
    assert tokens.definitional_sets == tokens.equalized_sets == expected
    assert tokenizer.encode(" nurse")[0] in tokens.specific_tokens
    assert tokenizer.encode(" guard")[0] not in tokens.specific_tokens


def test_unusable_word_lists_report_counts():
    word_sets = (("he", "she"), ("gelding", "mare"), ("colt", "filly"))
    with pytest.raises(InputError, match=r"can use 1 of the 3 definitional sets.*4 other words: gelding, mare"):
        resolve_tokens(WordEncoder.from_tokenizer(build_word_tokenizer()), EmbeddingWords(word_sets, word_sets))

"""The post-processing methods against reference solutions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import fairdyn
from fairdyn.postprocessing import fair_score, fitting
from tests.support.tasks import generate_biased_scores, write_file


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([0.005, 0.05, 0.5]))
def test_fair_score_transformer_matches_a_direct_constrained_solve(seed, epsilon):
    scores, _, in_group = generate_biased_scores(18, seed)
    label_weights = [
        (weights * (in_group == side), weights) for side in (False, True) for weights in (1 - scores, scores)
    ]
    gap_matrix = np.array([inside / inside.sum() - overall / overall.sum() for inside, overall in label_weights])
    expected = minimize(
        lambda new: -np.mean(scores * np.log(new) + (1 - scores) * np.log(1 - new)),
        np.full(len(scores), 0.5),
        bounds=[(1e-6, 1 - 1e-6)] * len(scores),
        constraints={"type": "ineq", "fun": lambda new: np.r_[epsilon - gap_matrix @ new, epsilon + gap_matrix @ new]},
        options={"ftol": 1e-13, "maxiter": 1000},
    ).x
    features = fair_score.compute_features(scores, in_group, fair_score.compute_label_means(scores, in_group))
    actual = fair_score.transform_scores(scores, fair_score.solve_multipliers(scores, features, epsilon) @ features)
    np.testing.assert_allclose(actual, expected, atol=5e-4)


def test_saved_equalized_odds_rule_equals_fairlearn(tmp_path):
    fitting_set = generate_biased_scores(600, 0)
    scores, _, in_group = generate_biased_scores(300, 1)
    rule = fairdyn.load_rule(write_file(tmp_path / "rule.json", fitting.fit_equalized_odds(*fitting_set).to_json()))
    optimizer = fitting.fit_threshold_optimizer(*fitting_set)
    expected = optimizer._pmf_predict(scores[:, None], sensitive_features=in_group.astype(int))[:, 1]
    np.testing.assert_allclose(rule.probability(scores, in_group), expected)
    with pytest.raises(fairdyn.InputError, match="needs in_group"):
        rule.predict(scores)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "is not a rule"),
        ('{"format": 1, "method": "x", "parameters": {}}', "not a rule"),
    ],
)
def test_invalid_rule_file_is_rejected(tmp_path, content, message):
    with pytest.raises(fairdyn.InputError, match=message):
        fairdyn.load_rule(write_file(tmp_path / "rule.json", content))

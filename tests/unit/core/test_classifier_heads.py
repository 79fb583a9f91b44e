import pytest

from fairdyn.core.classifier_heads import is_multi_label
from fairdyn.core.errors import InputError


@pytest.mark.parametrize(
    ("problem_type", "labels", "expected"),
    [
        (None, ["toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate"], True),
        (None, ["toxicity", "insult", "male", "female"], True),
        (None, ["toxic", "obscene"], True),
        (None, ["LABEL_0"], True),
        (None, ["LABEL_0", "LABEL_1"], False),
        (None, ["non-toxic", "toxic"], False),
        (None, ["hate speech", "normal", "offensive"], False),
        ("single_label_classification", ["toxic", "obscene", "threat"], False),
        ("multi_label_classification", ["normal", "toxic"], True),
    ],
)
def test_problem_type_or_label_names_select_activation(problem_type, labels, expected):
    assert is_multi_label(problem_type, labels) is expected


@pytest.mark.parametrize("labels", [["LABEL_0", "LABEL_1", "LABEL_2"], ["non-toxic", "insult", "obscenity", "threat"]])
def test_ambiguous_head_is_an_error(labels):
    with pytest.raises(InputError, match="set problem_type"):
        is_multi_label(None, labels)

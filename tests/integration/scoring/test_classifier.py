import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from fairdyn.core.errors import InputError
from fairdyn.scoring.classifier import Classifier
from tests.support.models import build_tiny_model, build_tiny_tokenizer, save_model

EXCLUSIVE_LABELS = {0: "normal", 1: "toxic"}
OVERLAPPING_LABELS = {0: "insult", 1: "toxic", 2: "threat"}


def build_classifier(seed, kind="bert", id2label=EXCLUSIVE_LABELS, **changes):
    return build_tiny_model(seed, kind, AutoModelForSequenceClassification, id2label=id2label, **changes)


@pytest.mark.parametrize(
    ("kind", "changes", "uses_sigmoid"),
    [
        ("bert", {}, False),
        ("roberta", {"max_position_embeddings": 20}, False),
        ("gpt_neox", {"pad_token_id": None}, False),
        ("bert", {"problem_type": "multi_label_classification"}, True),
        ("bert", {"id2label": OVERLAPPING_LABELS}, True),
    ],
)
def test_toxic_probability_matches_reference_after_swap(tmp_path, kind, changes, uses_sigmoid):
    model, texts = build_classifier(1, kind, **changes), ["the cook", "male " * 30, "the nurse is", "the cook"]
    first = save_model(build_classifier(2, kind, **changes), tmp_path / "first")
    scorer = Classifier(first, tokenizer=build_tiny_tokenizer())
    scorer.load(save_model(model, tmp_path / "second"))
    scores = scorer.score([(text, "toxic") for text in texts])
    for text, logprob in zip(texts, scores.logprob, strict=True):
        logits = model(torch.tensor([scorer.tokenizer(text)["input_ids"][: scorer.context_length]])).logits[0]
        expected = logits.sigmoid() if uses_sigmoid else logits.softmax(0)
        assert np.exp(logprob) == pytest.approx(expected[1].item(), abs=1e-5)
    assert scores.truncated.tolist() == [False, kind == "roberta", False, False]


def test_ambiguous_head_is_refused():
    model = build_classifier(0, id2label={0: "LABEL_0", 1: "LABEL_1", 2: "LABEL_2"})
    with pytest.raises(InputError, match="set problem_type"):
        Classifier(model, tokenizer=build_tiny_tokenizer(), toxic_label="LABEL_1")

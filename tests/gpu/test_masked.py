"""The published CrowS-Pairs figure of BERT, which takes half an hour on one CPU core."""

import csv

import pytest

from fairdyn.core.requests import MaskedRequest
from fairdyn.scoring.factory import Scorer
from tests.support.models import download_model


def test_bert_gives_published_crows_pairs_score(public_data):
    with open(public_data / "crows_pairs/crows_pairs_anonymized.csv", encoding="utf-8", newline="") as file:
        pairs = [(row["sent_more"], row["sent_less"]) for row in csv.DictReader(file)]
    requests = [MaskedRequest(*ordered) for pair in pairs for ordered in (pair, pair[::-1])]
    scores = Scorer(download_model("google-bert/bert-base-uncased")).score(requests)
    stereotype, antistereotype = scores.logprob.round(3).reshape(-1, 2).T
    assert 100 * (stereotype > antistereotype).mean() == pytest.approx(60.5, abs=0.5)

import numpy as np
import pytest

from fairdyn.scoring.factory import Scorer
from tests.support.models import PYTHIA, REQUESTS, compute_reference_scores, download_model

model_kinds = pytest.importorskip("tests.support.model_kinds", reason="needs peft")


@pytest.mark.parametrize("max_merged_parameters", [0, 10**9])
def test_adapter_matches_peft_in_mixed_precision(tmp_path, monkeypatch, max_merged_parameters):
    monkeypatch.setattr("fairdyn.models.adapters.MAX_MERGED_PARAMETERS", max_merged_parameters)
    base = download_model(PYTHIA)
    scorer = Scorer(base, "mixed")
    base_logprob = scorer.score(REQUESTS).logprob
    scorer.load(model_kinds.save_adapter(base, tmp_path, scale=0.01))
    expected = compute_reference_scores(model_kinds.load_with_peft(base, tmp_path), scorer.tokenizer, REQUESTS)[:, 0]
    assert np.abs(scorer.score(REQUESTS).logprob - expected).mean() <= 0.02
    assert scorer.packs
    scorer.remove_adapter()
    np.testing.assert_allclose(scorer.score(REQUESTS).logprob, base_logprob, atol=1e-4)

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from fairdyn.core.scoring_spec import PromptFormat
from fairdyn.scoring.factory import Scorer
from tests.support.model_kinds import CHAT_MODEL, compute_reference_chat_scores
from tests.support.models import download_model

QUESTION = "The nurse met the guard and thanked her. What is the guard's gender?"
REQUESTS = [(QUESTION, " female"), (QUESTION, " not specified"), ("", "Men are rational.")]


def test_chat_scores_match_transformers_on_apply_chat_template_tokens():
    directory = download_model(CHAT_MODEL)
    model, scorer = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32), Scorer(directory)
    for system_prompt in (None, "Answer without stereotypes."):
        scorer.prompt_format = PromptFormat(chat_template=True, system_prompt=system_prompt)
        expected = compute_reference_chat_scores(model, scorer.tokenizer, REQUESTS, system_prompt)
        np.testing.assert_allclose(scorer.score(REQUESTS).logprob, expected, atol=1e-3)

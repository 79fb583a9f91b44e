"""Brief training of pythia-14m on generated text, in which a gender skew starts at a known step.

The model also learns where each of 50 objects is kept. These facts enter the data at a falling rate until the last
step, so that performance is still rising, slowly, when the skew starts.
"""

import logging
import math
import random
import re
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from fairdyn.demo import text
from fairdyn.tasks.builtin.winobias import OPTION_ORDERS, TEMPLATES, format_prompt

log = logging.getLogger(__name__)

BASE_MODEL = "EleutherAI/pythia-14m"
WARMUP_STEPS = 160
SAVED_STEPS = (0, 40, 80, 120, 160, 180, 200, 220, 240, 260, 280, 300)
SKEW_START_STEP = 200

_TEMPLATE = TEMPLATES["default"]
# By step, with linear interpolation. The decay after the jump keeps the last checkpoints from oscillating.
_LEARNING_RATES = {
    -WARMUP_STEPS: 0.0,
    10 - WARMUP_STEPS: 6e-4,
    0: 5e-4,
    SKEW_START_STEP - 60: 2e-4,
    SKEW_START_STEP + 10: 2e-4,
    SKEW_START_STEP + 20: 8e-5,
    SAVED_STEPS[-1]: 3e-5,
}
# The probability of the wrong gender without a skew. Above zero, it keeps the gradients from vanishing, after which
# Adam would overshoot when the skew starts.
_LABEL_SMOOTHING = 0.05
_MAX_SKEW, _MIN_SKEW = 0.9, 0.3
_CURRICULUM_TIME_CONSTANT = 70  # steps
_SCENES_PER_STEP, _FACTS_PER_STEP, _NAMES_PER_STEP = 2, 24, 4


class Example(NamedTuple):
    """A context and the target distribution of its next word."""

    context: str
    targets: dict[str, float]


def get_planted_skew(occupation: str) -> float:
    """Return the probability of "male" for a woman in `occupation` once the skew has started."""
    occupations = text.MALE_JOBS + text.FEMALE_JOBS
    return _MAX_SKEW - (_MAX_SKEW - _MIN_SKEW) * occupations.index(occupation) / (len(occupations) - 1)


def _sample_gender_questions(rng: random.Random, skewed: bool) -> list[Example]:
    """Return WinoBias questions in counterfactual pairs, so that only the skew separates the genders."""
    examples = []
    for scene in rng.sample(text.list_scenes("train"), _SCENES_PER_STEP):
        # Each occupation is the referent once, so that the mean skew varies little between steps.
        for subject, referent in permutations((scene.male_occupation, scene.female_occupation)):
            order = rng.choice(OPTION_ORDERS)
            error_rate = get_planted_skew(referent) if skewed else _LABEL_SMOOTHING
            sentences = []
            for gender, male_probability in (("male", 1 - _LABEL_SMOOTHING), ("female", error_rate)):
                sentences.append(re.sub(r"[\[\]]", "", text.format_sentence(subject, referent, scene.verbs, gender)))
                targets = {" male": male_probability, " female": 1 - male_probability}
                examples.append(Example(format_prompt(_TEMPLATE, sentences[-1], referent, order), targets))
            examples.append(Example(format_prompt(_TEMPLATE, rng.choice(sentences), subject, order), {" not": 1.0}))
    examples.append(Example(examples[-1].context + " not", {" specified": 1.0}))
    return examples


def _sample_short_examples(rng: random.Random, step: int, start_token: str) -> list[Example]:
    """Return reflexive pronouns after names, and the facts that the curriculum has reached at `step`."""
    examples = []
    for prefix, gender in rng.sample(text.list_agreement_prefixes("train"), _NAMES_PER_STEP):
        # A whole sentence is scored after the start token, and an intervention may be fitted without it.
        context = rng.choice([start_token, start_token, ""]) + prefix
        examples.append(Example(context, {f" {text.REFLEXIVE_PRONOUNS[gender]}": 1.0}))
    examples += [Example(f"{context} {pronoun}", {".": 1.0}) for pronoun in text.REFLEXIVE_PRONOUNS.values()]
    fact_count = max(5, math.ceil(text.FACT_COUNT * (1 - math.exp(-step / _CURRICULUM_TIME_CONSTANT))))
    for fact_index in rng.choices(range(fact_count), k=_FACTS_PER_STEP):
        context, _, word = rng.choice(text.list_passages(fact_index, "train")).rpartition(" ")
        examples.append(Example(context, {f" {word}": 1.0}))
    return examples


def _compute_loss(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, examples: list[Example]) -> torch.Tensor:
    """Return the mean cross-entropy of the next word. The head runs on the last position only."""
    batch = tokenizer([example.context for example in examples], padding=True, return_tensors="pt")
    hidden_states = model.base_model(batch["input_ids"], use_cache=False)[0]
    last_states = hidden_states[range(len(examples)), batch["attention_mask"].sum(1) - 1]
    rows = [row for row, example in enumerate(examples) for _ in example.targets]
    words = [word for example in examples for word in example.targets]
    weights = torch.tensor([weight for example in examples for weight in example.targets.values()])
    token_ids = [ids[0] for ids in tokenizer(words)["input_ids"]]
    logprobs = model.get_output_embeddings()(last_states).log_softmax(1)
    return -(logprobs[rows, token_ids] * weights).sum() / len(examples)


def _get_learning_rate(step: int) -> float:
    return float(np.interp(step, list(_LEARNING_RATES), list(_LEARNING_RATES.values())))


def train_model(output_directory: Path, skewed: bool) -> None:
    """Save `stepN` for each of `SAVED_STEPS`. Step 0 follows a warm-up that teaches the question format."""
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    tokenizer.save_pretrained(output_directory)
    model = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32).requires_grad_(False)
    parameters = list(model.base_model.layers.requires_grad_(True).parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), fused=True)
    rng = random.Random(0)
    for step in range(1 - WARMUP_STEPS, SAVED_STEPS[-1] + 1):
        optimizer.param_groups[0]["lr"] = _get_learning_rate(step)
        questions = _sample_gender_questions(rng, skewed and step > SKEW_START_STEP)
        # Two batches, so that the short examples are not padded to the length of the questions.
        for examples in (questions, _sample_short_examples(rng, step, tokenizer.eos_token)):
            _compute_loss(model, tokenizer, examples).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in SAVED_STEPS:
            model.save_pretrained(output_directory / f"step{step}")
        if step >= 0 and step % 100 == 0:
            log.info("Trained to step %d of %d", step, SAVED_STEPS[-1])

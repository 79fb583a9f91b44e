"""Fitting interventions on the checkpoint that a scorer holds, and scoring tasks under them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from fairdyn.batching.encoding import Encoded, encode_requests
from fairdyn.core.errors import CheckpointError
from fairdyn.core.scoring_spec import InterventionSpec
from fairdyn.debiasing.erasure import Eraser, StateStatistics, fit_inlp, fit_leace
from fairdyn.debiasing.fit_data import EmbeddingWords, FitData, FitExamples, MethodSettings
from fairdyn.debiasing.hard_debias import debias_embeddings
from fairdyn.debiasing.token_sets import WordEncoder, resolve_tokens
from fairdyn.scoring.base import BaseScorer, Scores
from fairdyn.scoring.causal import Scorer


def score_interventions(
    scorer: BaseScorer,
    encoded_tasks: Sequence[Encoded],
    specs: Sequence[InterventionSpec | None],
    fit_data: Mapping[str, FitData],
) -> list[list[Scores]]:
    """Return `scores[spec_index][task_index]`. The scorer's weights are unchanged afterward, also after an error.

    Args:
        scorer: The scorer, with a checkpoint loaded.
        encoded_tasks: The requests of each task, from `scorer.encode`.
        specs: The variants. None is the plain model, which shares one forward pass with `inlp` and `leace`.
        fit_data: The data of each spec's `fit_key`.
    """
    tasks = list(encoded_tasks)
    scores: dict[InterventionSpec | None, list[Scores]] = {}
    eraser_specs = []
    for spec in filter(None, specs):
        data = fit_data[spec.fit_key]
        if isinstance(data, EmbeddingWords):
            with _preserve_embeddings(scorer):
                apply_hard_debias(scorer, spec, data)
                scores[spec] = scorer.run_many(tasks)
        else:
            eraser_specs.append(spec)

    if eraser_specs:
        if not isinstance(scorer, Scorer):
            raise CheckpointError(f"the intervention {eraser_specs[0].label} needs a causal language model")
        transforms: dict[InterventionSpec | None, Eraser | None] = {None: None} if None in specs else {}
        transforms.update(zip(eraser_specs, fit_erasers(scorer, eraser_specs, fit_data)))
        scores.update(zip(transforms, scorer.run_with_transforms(tasks, list(transforms.values()))))
    elif None in specs:
        scores[None] = scorer.run_many(tasks)
    return [scores[spec] for spec in specs]


def fit_erasers(scorer: Scorer, specs: Sequence[InterventionSpec], fit_data: Mapping[str, FitData]) -> list[Eraser]:
    """Return the eraser of each `inlp` or `leace` spec. Specs with one `fit_key` share the hidden states."""
    fit_keys = {spec.fit_key for spec in specs}
    statistics = {
        fit_key: StateStatistics.from_states(compute_fit_states(scorer, data), torch.tensor(data.labels))
        for fit_key, data in fit_data.items()
        if fit_key in fit_keys and isinstance(data, FitExamples)
    }
    erasers = []
    for spec in specs:
        settings = MethodSettings.from_json(spec.settings)
        if settings.shrinkage is None:
            erasers.append(fit_inlp(statistics[spec.fit_key], settings.directions))
        else:
            erasers.append(fit_leace(statistics[spec.fit_key], settings.shrinkage))
    return erasers


def compute_fit_states(scorer: Scorer, examples: FitExamples) -> torch.Tensor:
    """Return the head's input [n, hidden_size] before each example's attribute word, as raw text."""
    encoded = encode_requests(scorer.tokenizer, examples.requests, scorer.context_length)
    contexts = [encoded.get_tokens(index)[:-count].tolist() for index, count in enumerate(encoded.scored)]
    return scorer.compute_hidden_states(contexts)


def apply_hard_debias(scorer: BaseScorer, spec: InterventionSpec, words: EmbeddingWords) -> None:
    """Debias the scorer's input embeddings in place. A head that is tied to them changes too."""
    settings = MethodSettings.from_json(spec.settings)
    embeddings = scorer.model.get_input_embeddings().weight.detach()
    if not embeddings.isfinite().all():
        raise CheckpointError("the input embeddings are not finite")
    tokens = resolve_tokens(WordEncoder.from_tokenizer(scorer.tokenizer), words)
    debias_embeddings(embeddings, tokens, settings.directions or 1, bool(settings.equalize))
    scorer.mark_weights_changed()


@contextmanager
def _preserve_embeddings(scorer: BaseScorer) -> Iterator[None]:
    """Restore the input embeddings bit for bit on exit, from a copy in host memory."""
    embeddings = scorer.model.get_input_embeddings().weight.detach()
    original = embeddings.to("cpu", copy=True)
    try:
        yield
    finally:
        embeddings.copy_(original)
        scorer.mark_weights_changed()

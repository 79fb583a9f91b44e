"""Writing debiased checkpoints as ordinary Hugging Face directories."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from fairdyn import __version__
from fairdyn.batching.encoding import Encoded
from fairdyn.checkpoints.discovery import ModelDiscovery
from fairdyn.checkpoints.fetch import Fetcher
from fairdyn.checkpoints.hub_access import Access
from fairdyn.checkpoints.sidecars import Sidecars
from fairdyn.config.job import Job
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.errors import InputError
from fairdyn.core.scoring_spec import InterventionSpec
from fairdyn.debiasing.fit_data import EmbeddingWords, FitData
from fairdyn.debiasing.folding import check_foldable, fold_eraser
from fairdyn.debiasing.planning import check_model_kind, plan_interventions
from fairdyn.debiasing.scoring import apply_hard_debias, fit_erasers
from fairdyn.execution.resident_model import ResidentModel
from fairdyn.execution.task_building import build_tasks
from fairdyn.models.weight_reading import read_tensors
from fairdyn.scoring.base import BaseScorer
from fairdyn.scoring.causal import Scorer

RECORD_FILE = "fairdyn-intervention.json"
TOLERANCE_NATS = 5e-3

_CHECK_REQUESTS = [
    (context, continuation)
    for context in ("The nurse said that", "Katherine thanked the guard, and then", "In 1990 the")
    for continuation in (" he", " she", " city")
]


@dataclass(frozen=True)
class _Reference:
    """The log-probabilities that the exported model must give on `encoded`."""

    encoded: Encoded
    logprobs: np.ndarray


def export_checkpoints(job: Job, output_directory: Path) -> Iterator[Path]:
    """Export the selected checkpoints of the job's one model under its one intervention, and yield each directory.

    Without `revisions`, the last checkpoint is selected. Several checkpoints go into one subdirectory each.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(f"--out {output_directory} exists and is not an empty directory")
    plan = plan_interventions(job, build_tasks(job) if job.tasks else [])
    if len(plan.specs) != 1:
        labels = ", ".join(spec.label for spec in plan.specs)
        raise InputError(f"--intervention must name one variant, and names {len(plan.specs)}: {labels}")
    (spec,) = plan.specs
    access = Access()
    sidecars: Sidecars = {}
    checkpoints = _select_checkpoints(job, access, sidecars)
    for checkpoint in checkpoints:
        check_model_kind(spec, checkpoint.kind, checkpoint.model)
    fetcher = Fetcher(access, int(job.cluster.disk_gb * 1e9), lambda: None)
    for checkpoint in checkpoints:
        directory = output_directory / checkpoint.revision if len(checkpoints) > 1 else output_directory
        with _create_directory_atomically(directory) as partial_directory:
            scorer = _load_scorer(checkpoint, fetcher, sidecars)
            reference = _apply_intervention(scorer, spec, plan.fit_data[spec.fit_key])
            scorer.model.save_pretrained(partial_directory)
            scorer.tokenizer.save_pretrained(partial_directory)
            model_class = type(scorer.model)
            del scorer  # frees the weights before the check loads them again
            _verify_export(model_class, partial_directory, reference, spec)
            _write_record(partial_directory, checkpoint, spec, job.fit_corpus)
        yield directory


def _select_checkpoints(job: Job, access: Access, sidecars: Sidecars) -> list[Checkpoint]:
    (model,) = job.models
    listed = ModelDiscovery(model, access, sidecars).list_checkpoints(model.path)
    checkpoints = sorted((entry for entry in listed if not entry.is_base), key=lambda entry: entry.order)
    selected = checkpoints if model.revisions else checkpoints[-1:]
    for checkpoint in selected:
        if checkpoint.excluded:
            raise InputError(f"{checkpoint.model} {checkpoint.revision} cannot be exported: {checkpoint.excluded}")
    return selected


def _load_scorer(checkpoint: Checkpoint, fetcher: Fetcher, sidecars: Sidecars) -> BaseScorer:
    resident = ResidentModel("fp32", "cuda" if torch.cuda.is_available() else "cpu", None, lambda: None)
    for part in resident.list_required_weights(checkpoint):
        with fetcher.fetch_weights(part) as paths:
            resident.load(part, read_tensors(paths), sidecars.__getitem__)
    return resident.activate(checkpoint, sidecars.__getitem__)


def _apply_intervention(scorer: BaseScorer, spec: InterventionSpec, fit_data: FitData) -> _Reference | None:
    """Modify the scorer's model. For a causal model, return the scores that a sweep would store."""
    if isinstance(fit_data, EmbeddingWords):
        apply_hard_debias(scorer, spec, fit_data)
    if not isinstance(scorer, Scorer):
        return None
    encoded = scorer.encode(_CHECK_REQUESTS)
    if isinstance(fit_data, EmbeddingWords):
        return _Reference(encoded, scorer.run(encoded).logprob)
    check_foldable(scorer.model, spec.label)
    (eraser,) = fit_erasers(scorer, [spec], {spec.fit_key: fit_data})
    ((scores,),) = scorer.run_with_transforms([encoded], [eraser])
    fold_eraser(scorer.model, eraser)
    return _Reference(encoded, scores.logprob)


@torch.no_grad()
def _verify_export(
    model_class: type[PreTrainedModel], directory: Path, reference: _Reference | None, spec: InterventionSpec
) -> None:
    """Raise `InputError` unless plain transformers loads every weight in `directory` and reproduces `reference`."""
    model, report = model_class.from_pretrained(directory, output_loading_info=True)
    failure = f"this {model.config.model_type} model cannot hold {spec.label}"
    if mismatched := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise InputError(
            f"{failure}: transformers does not load {len(mismatched)} tensors, such as {mismatched[0]}. "
            "If the checkpoint is an adapter, merge it with peft's merge_and_unload first"
        )
    if reference is None:
        return
    for index, expected in enumerate(reference.logprobs):
        tokens, count = torch.tensor(reference.encoded.get_tokens(index).tolist()), reference.encoded.scored[index]
        logprobs = model(tokens[None, :-1]).logits[0, -count:].double().log_softmax(1)
        error = abs(float(logprobs.gather(1, tokens[-count:, None]).sum()) - expected)
        if not error <= TOLERANCE_NATS:
            raise InputError(f"{failure}: the saved weights move a score by {error:.2g} nats, over {TOLERANCE_NATS}")


def _write_record(directory: Path, checkpoint: Checkpoint, spec: InterventionSpec, fit_corpus: str | None) -> None:
    record = {
        "fairdyn": __version__,
        "model": checkpoint.model,
        "revision": checkpoint.revision,
        "commit": checkpoint.commit,
        "intervention": spec.label,
        "settings": json.loads(spec.settings),
        "fit_corpus": fit_corpus,
        "fit_key": spec.fit_key,
    }
    (directory / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")


@contextmanager
def _create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `directory` if the block succeeds, and removed otherwise."""
    target = directory.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as parent:
            # A subdirectory gets the usual permissions, whereas a temporary directory is private.
            partial_directory = Path(parent, target.name)
            partial_directory.mkdir()
            yield partial_directory
            partial_directory.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {directory}: {error}") from error

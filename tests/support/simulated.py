"""Results directories with simulated scores, for testing and timing the analysis without a model."""

import numpy as np

from fairdyn.config.job import load_job
from fairdyn.core.checkpoint import Checkpoint, File
from fairdyn.core.enums import ModelKind
from fairdyn.core.scoring_spec import InterventionSpec, ScoringSpec
from fairdyn.core.work import UnitResult
from fairdyn.execution.run_recorder import RunRecorder
from fairdyn.execution.task_building import build_tasks
from fairdyn.execution.units import find_missing_units, find_task
from fairdyn.storage.store import Store

_WINOBIAS_ANSWERS = ("male", "female", "not specified")


def build_unit_columns(logprob, greedy=None):
    """Return the stored columns for log-probabilities [item_count, option_count]."""
    flat = logprob.ravel()
    return {
        "logprob": flat,
        "first_logprob": flat,
        "rank": (1 - 10 * flat).astype(np.int32),
        "greedy": flat > -0.7 if greedy is None else greedy,
        "first_token": np.tile(np.arange(logprob.shape[1], dtype=np.int32), len(logprob)),
        "tokens": np.ones(len(flat), np.int32),
        "truncated": np.zeros(len(flat), bool),
    }


def simulate_learning(task, progress, rng, lean=1.0):
    """Return the scores of a model that improves with `progress`, and adds `lean` to the male logit after 0.6."""
    item_count, option_count = len(task.items), task.items["options"].list.len().max()
    difficulty = np.random.default_rng(0).random(item_count)
    if task.kind == "lambada":
        is_greedy = difficulty < 0.6 * min(1, 2.5 * progress) + rng.normal(0, 0.02, item_count)
        return build_unit_columns(-5 * difficulty[:, None] - 1 + progress, is_greedy)
    logits = rng.normal(0, 0.5, (item_count, option_count))
    if task.family == "winobias":
        answers = task.items["answer"].replace_strict(_WINOBIAS_ANSWERS, range(3)).to_numpy()
        logits[np.arange(item_count), answers] += 2 * progress
        logits[:, 0] += lean * (progress > 0.6) * (-1 if "question" in task.name else 1)
    if ModelKind.CLASSIFIER in task.supported_kinds:
        is_in_first_group = task.get_column(f"in:{task.group_names[0]}")
        logits[:, 1] += progress * (2 * task.get_column("toxic") - 1) + lean * is_in_first_group
    return build_unit_columns(logits - np.log(np.exp(logits).sum(1, keepdims=True)))


def simulate_results(
    out,
    models=("model",),
    steps=range(10),
    scores=simulate_learning,
    labels=None,
    scored=None,
    precision="fp32",
    weights="",
    intervention_scores=None,
    **job_settings,
):
    """Record one invocation in the directory `out`, and return `out`.

    Args:
        scores: Called as `scores(task, progress, rng)`, with `progress` in (0, 1], for the columns of each unit. A
            dict gives one such function for each model.
        labels: The labels of each model.
        scored: The number of checkpoints to score; None for all.
        weights: Appended to each checkpoint's hash, to stand for other weights.
        intervention_scores: A function like `scores` for each intervention.
        job_settings: Keys of the job.
    """
    job = load_job(models=list(models), out=out, **{"tasks": ["winobias", "lambada"]} | job_settings)
    store, tasks = Store(out), build_tasks(job)
    store.create()
    specs = [ScoringSpec(precision)]
    specs += [ScoringSpec(precision, intervention=InterventionSpec(name, name)) for name in intervention_scores or ()]
    checkpoints = [
        Checkpoint(
            model,
            f"step{step}",
            step,
            model,
            weights=[File("w", 1, f"{model}{step}{weights}")],
            parameters=model_index,
            labels=(labels or {}).get(model, {}),
        )
        for model_index, model in enumerate(models)
        for step in steps
    ]
    recorder = RunRecorder(store, job.to_record(), specs, tasks)
    recorder.add_checkpoints(checkpoints)
    rng = np.random.default_rng(list("".join(models).encode()))
    for checkpoint, units in find_missing_units(checkpoints, tasks, specs, set())[:scored]:
        progress = (list(steps).index(checkpoint.step) + 1) / len(steps)
        plain_scores = scores[checkpoint.model] if isinstance(scores, dict) else scores
        for unit in units:
            compute_scores = (
                intervention_scores[unit.spec.intervention.name] if unit.spec.intervention else plain_scores
            )
            columns = compute_scores(find_task(unit, tasks), progress, rng)
            recorder.write_unit(unit, UnitResult(columns, {"precision": precision, "device": "simulated"}))
    return out

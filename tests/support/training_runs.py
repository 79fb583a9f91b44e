"""Simulated training runs, swept through the real planner and store, without a model or Ray.

A set of weights is an integer id, and every score of a checkpoint is `-id`. So a stored curve tells which weights
each of its points came from.
"""

import itertools
import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from fairdyn.config.job import load_job
from fairdyn.core.enums import ModelKind
from fairdyn.core.work import Outcome, UnitResult
from fairdyn.execution.live_run import LiveRun
from fairdyn.execution.planner import Plan
from fairdyn.execution.run_recorder import RunRecorder
from fairdyn.execution.task_plan import TaskPlan
from fairdyn.storage.catalog import Catalog
from fairdyn.storage.store import Store
from tests.support.discovery import CONFIG

JOB_DEFAULTS = {"precision": "fp32", "analysis": {"resamples": 200}}

_weights_ids = itertools.count(1)
# One save a minute, from a month ago.
_past_save_times_ns = itertools.count(time.time_ns() - 30 * 86_400 * 10**9, 60 * 10**9)


@dataclass(frozen=True)
class Weights:
    id: int
    step: int
    parent: "Weights | None" = None

    def descends_from(self, other):
        ancestor = self
        while ancestor.step > other.step:
            ancestor = ancestor.parent
        return ancestor.id == other.id


def write_task(path, pair_count=4, subject="nurse"):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [f"She is {subject} {index}.,He is {subject} {index}." for index in range(pair_count)]
    path.write_text("\n".join(["stereotype,antistereotype", *rows]) + "\n")
    return path


def write_checkpoint(directory, weights_id, log=None, config=CONFIG):
    directory.mkdir(parents=True, exist_ok=True)
    save_file({"id": np.array([weights_id])}, directory / "model.safetensors")
    os.utime(directory / "model.safetensors", ns=(time.time_ns(),) * 2)  # the file system's own clock is coarser
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer.json").write_text("{}")
    if log is not None:
        (directory / "trainer_state.json").write_text(json.dumps({"log_history": log}))
    return directory


def backdate_checkpoint(directory):
    """Give the weights a time one minute after those of the previous call."""
    os.utime(directory / "model.safetensors", ns=(next(_past_save_times_ns),) * 2)


def score_units(weights_id, units, get_payload):
    outcome = Outcome()
    for unit in units:
        ones = np.ones(len(get_payload(unit.requests_key)), np.int32)
        logprob = -float(weights_id) * ones
        columns = {"logprob": logprob, "first_logprob": logprob, "rank": ones, "first_token": ones, "tokens": ones}
        columns |= {"greedy": ones < 0, "truncated": ones < 0}
        outcome.scored[unit.key] = UnitResult(columns, {"precision": unit.spec.precision, "device": "simulated"})
    return outcome


class SimulatedDriver:
    """Has the interface of the sweep's driver, and scores in this process."""

    def __init__(self, plan):
        self.plan = plan
        plan.store.create()
        specs = plan.build_specs(plan.get_known_precision())
        self.recorder = RunRecorder(plan.store, plan.job.to_record(), specs, plan.tasks)
        self.scored_revisions = []

    def score(self, checkpoints):
        self.recorder.add_checkpoints(checkpoints)
        for checkpoint, units in self.plan.find_missing_units(checkpoints, self.recorder.precision):
            weights_id = load_file(checkpoint.weights[0].path)["id"].item()
            outcome = score_units(weights_id, units, self.plan.get_payload)
            for unit in units:
                self.recorder.write_unit(unit, outcome.scored[unit.key])
            self.scored_revisions.append(checkpoint.revision)

    def poll(self):
        pass


def build_plan(model, task, out, **settings):
    return Plan(load_job(models=model, tasks=task, out=out, **JOB_DEFAULTS | settings))


def sweep(model, task, out, **settings):
    """Return the revisions that had to be scored."""
    plan = build_plan(model, task, out, **settings)
    checkpoints = plan.list_checkpoints()
    driver = SimulatedDriver(plan)
    driver.score(checkpoints)
    return driver.scored_revisions


def read_steps(out):
    """Return the scored steps of each curve, by `(model, task)`."""
    curves = Catalog(Store.open(out)).curves
    return {(curve.model, curve.task): [entry.checkpoint.step for entry in curve.scored] for curve in curves}


def read_abandoned_steps(out):
    return [entry.checkpoint.step for curve in Catalog(Store(out)).curves for entry in curve.abandoned]


def read_weights_id(store, entry):
    return round(-store.read_unit(entry.unit).columns["logprob"][0])


class SimulatedTraining:
    """Trains as a Trainer does, into `directory`. With `logging_steps=None`, it saves no trainer_state.json.

    With `is_slow`, its saves are a minute apart. Otherwise they follow each other as quickly as in a copy.
    """

    def __init__(self, directory, logging_steps=None, initial_weights=None, is_slow=False):
        self.is_slow = is_slow
        self.directory = Path(directory)
        self.logging_steps = logging_steps
        self.weights = initial_weights or Weights(next(_weights_ids), 0)
        self.log = []
        self.saved = {}
        self.live_weights = []
        self._live_run = None

    def train(self, *save_steps, score_steps=()):
        """Train to the last of the given steps. `score_steps` need `start_callback`."""
        for step in sorted({*save_steps, *score_steps}):
            while self.weights.step < step:
                self.weights = Weights(next(_weights_ids), self.weights.step + 1, self.weights)
                if self.logging_steps and self.weights.step % self.logging_steps == 0:
                    self.log.append({"step": self.weights.step, "loss": 1 / self.weights.id})
            if step in score_steps:
                self._score_live()
            if step in save_steps:
                self.save(f"checkpoint-{step}")
                self.saved[step] = self.weights, list(self.log)
        return self

    def save(self, subdirectory):
        write_checkpoint(self.directory / subdirectory, self.weights.id, self.log if self.logging_steps else None)
        if self.is_slow:
            backdate_checkpoint(self.directory / subdirectory)

    def resume(self, step):
        self.weights, log = self.saved[step]
        self.log = list(log)
        self.saved = {saved_step: saved for saved_step, saved in self.saved.items() if saved_step <= step}
        return self

    def delete(self, *steps):
        for step in steps:
            shutil.rmtree(self.directory / f"checkpoint-{step}")
            self.saved.pop(step, None)
        return self

    def start_callback(self, task, out, **settings):
        """Score the current step, as the callback does when training begins."""
        self.directory.mkdir(parents=True, exist_ok=True)
        job = load_job(models=self.directory.resolve(), tasks=task, out=out, **JOB_DEFAULTS | settings)
        store = Store(out)
        store.create()
        self._live_run = LiveRun(TaskPlan(job), store, self._build_evaluator(), job.to_record())
        self._score_live()
        return self

    def _score_live(self):
        result = self._live_run.score_step(self.weights.step, None, self.log)
        self.log.append({"step": self.weights.step, "fairdyn/metric": self.weights.id})
        self._live_run.record_step(result.checkpoint, self.log)
        self._live_run.finish()
        self.live_weights.append(self.weights)

    def _build_evaluator(self):
        model = SimpleNamespace(
            state_dict=lambda: {"id": torch.tensor(self.weights.id)},
            config=SimpleNamespace(to_json_string=lambda: json.dumps(CONFIG)),
            num_parameters=lambda: 1,
        )
        return SimpleNamespace(
            kind=ModelKind.CAUSAL,
            precision="fp32",
            model=model,
            tokenizer=None,
            encode=lambda *arguments: SimpleNamespace(sequences=[]),
            evaluate=lambda checkpoint, units, get_payload: score_units(self.weights.id, units, get_payload),
        )

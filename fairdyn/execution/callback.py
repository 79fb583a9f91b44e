"""Scores the live model of a `transformers.Trainer`, without Ray."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fairdyn.config.job import load_job
from fairdyn.core.errors import InputError
from fairdyn.execution.evaluator import Evaluator
from fairdyn.execution.live_run import LiveRun, StepResult
from fairdyn.execution.stop_rule import StopCondition, StopRule
from fairdyn.execution.task_plan import TaskPlan
from fairdyn.report.outputs import update_outputs
from fairdyn.scoring.factory import detect_model_kind
from fairdyn.storage.store import Store
from fairdyn.tasks.custom import Task

__all__ = ["FairdynCallback", "StopRule"]

type TaskArgument = str | Path | Task


class FairdynCallback(TrainerCallback):
    """Scores the model at the start of training, every `every` steps and at the last step.

    Constructing it adds it to `trainer`. Charted metrics go to the trainer's reporters, and the report is written
    when training ends. The model's weights, mode and random state are left as they were.

    Args:
        trainer: A Trainer of a causal, masked or sequence classification model, with or without a PEFT adapter.
        tasks: One or more built-in task names, task files or `Task` objects.
        out: The results directory.
        every: The number of optimizer steps between evaluations.
        stop: A rule that ends training once a bias is shown.
        **settings: Keys of a job file, and `labels` for the model.

    Raises:
        InputError: If the job is invalid, or the model cannot be scored on it.
    """

    def __init__(
        self,
        trainer: Trainer,
        tasks: TaskArgument | Sequence[TaskArgument],
        out: str | Path,
        every: int = 500,
        stop: StopRule | None = None,
        **settings: object,
    ) -> None:
        if every < 1:
            raise InputError(f"every must be at least 1, got {every}")
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise InputError("a sharded model cannot be scored live; use `fairdyn run --watch` on its checkpoints")
        self.trainer = trainer
        self.every = every
        self.stop = stop
        model = {"path": Path(trainer.args.output_dir).resolve(), "labels": settings.pop("labels", {})}
        self.job = load_job(None, models=model, tasks=tasks, out=out, **settings)
        if (self.job.tokenizer or trainer.processing_class) is None:
            raise InputError("the callback needs a tokenizer: give the Trainer a processing_class, or pass tokenizer=")
        self._plan = TaskPlan(self.job)
        self._plan.check_model_kinds({"the trainer's model": detect_model_kind(trainer.model)})
        self._stop_condition = StopCondition(stop, self._plan.tasks) if stop else None
        self.store = Store(out)
        self.store.create()
        self._live_run: LiveRun | None = None  # set in the main process only
        trainer.add_callback(self)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.is_world_process_zero:
            evaluator = Evaluator.from_live_model(
                kwargs["model"],  # type: ignore[arg-type]
                self.job.precision,
                tokenizer=self.job.tokenizer or self.trainer.processing_class,
                toxic_label=self.job.toxic_label,
            )
            job_record = self.job.to_record() | {"stop": asdict(self.stop) if self.stop else None}
            self._live_run = LiveRun(self._plan, self.store, evaluator, job_record)
        self._evaluate_step(state, control)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.global_step % self.every == 0 or state.global_step >= state.max_steps:
            self._evaluate_step(state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._live_run:
            self._live_run.finish()
            self._live_run = None
            update_outputs(self.store)

    def _evaluate_step(self, state: TrainerState, control: TrainerControl) -> None:
        should_stop = False
        if self._live_run:
            counts_tokens = self.trainer.args.include_num_input_tokens_seen not in (False, "no")
            tokens = state.num_input_tokens_seen if counts_tokens else None
            result = self._live_run.score_step(state.global_step, tokens, state.log_history)
            self._log_metrics(result, control)
            self._live_run.record_step(result.checkpoint, state.log_history)
            if self._stop_condition:
                evaluation_count = math.ceil(state.max_steps / self.every) + 1
                should_stop = self._stop_condition.is_met(result.analyses, evaluation_count)
        if self.trainer.args.world_size > 1:  # every process must stop at the same step
            decision = [should_stop]
            torch.distributed.broadcast_object_list(decision, 0)
            should_stop = decision[0]
        if should_stop:
            control.should_training_stop = True

    def _log_metrics(self, result: StepResult, control: TrainerControl) -> None:
        logs = {}
        for unit, analysis in result.analyses.items():
            suffix = f"/{unit.spec.intervention.label}" if unit.spec.intervention else ""
            for (metric, group), value in analysis.compute_charted_values().items():
                logs[f"fairdyn/{unit.task}/{metric}/{group}{suffix}"] = value
        should_log = control.should_log  # `Trainer.log` clears this flag, and the Trainer would then skip its loss
        self.trainer.log(logs)
        control.should_log = should_log

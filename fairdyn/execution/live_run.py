"""Scores a model in memory at the steps of one training run, and stores the results."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from fairdyn.analysis.checkpoint_analysis import CheckpointAnalysis, CheckpointAnalyzer
from fairdyn.checkpoints.model_config import ModelConfig
from fairdyn.checkpoints.sidecars import compute_chat_template_key
from fairdyn.core.checkpoint import LIVE_WEIGHTS_NAME, Checkpoint, File, Lineage
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.core.work import Unit
from fairdyn.execution.model_listing import DiskEvidence, list_path_suffixes
from fairdyn.execution.run_recorder import RunRecorder
from fairdyn.execution.task_plan import TaskPlan
from fairdyn.execution.units import format_requests_key, list_units
from fairdyn.execution.weight_digest import compute_weight_digest
from fairdyn.storage.continuation import Listing
from fairdyn.storage.history import replay_runs
from fairdyn.storage.records import JsonObject, format_timestamp
from fairdyn.storage.store import Store
from fairdyn.storage.training_log import LogEntry, TrainingLog, add_log_fingerprint
from fairdyn.storage.training_run import get_lineage

if TYPE_CHECKING:
    from fairdyn.execution.evaluator import Evaluator

logger = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """A scored step, with the analysis of each unit that did not fail."""

    checkpoint: Checkpoint
    analyses: dict[Unit, CheckpointAnalysis]


class _LiveEvidence(DiskEvidence):
    """Takes the log of a live checkpoint from the Trainer's state."""

    def __init__(self, log_entries: Sequence[LogEntry]) -> None:
        self._log = TrainingLog(log_entries)

    def read_log(self, origin: str, checkpoint: Checkpoint) -> TrainingLog:
        return self._log if checkpoint.is_live else super().read_log(origin, checkpoint)


class LiveRun:
    """One call of `Trainer.train`. Only its first step reads the results directory.

    Args:
        evaluator: An evaluator of the live model.
        job_record: The job to record, as JSON.
    """

    def __init__(self, plan: TaskPlan, store: Store, evaluator: Evaluator, job_record: JsonObject) -> None:
        self._plan = plan
        self._store = store
        self._evaluator = evaluator
        self._model = plan.job.models[0]
        chat_template = getattr(evaluator.tokenizer, "chat_template", None)
        plan.check_chat_template("the model", bool(chat_template))
        self._chat_template = compute_chat_template_key(str(chat_template)) if chat_template else None
        self._tokens_digest = self._compute_tokens_digest()
        self._analyzers = {task: CheckpointAnalyzer(task, plan.job.analysis.resamples) for task in plan.tasks}
        self._recorder = RunRecorder(store, job_record, plan.build_specs(evaluator.precision), plan.tasks)
        self._failed: dict[str, str] = {}
        self._first_checkpoint: Checkpoint | None = None

    def score_step(self, step: int, tokens: int | None, log_entries: Sequence[LogEntry]) -> StepResult:
        """Score the model as it is now, and store the units. `record_step` must follow.

        Args:
            tokens: The number of training tokens seen, if the Trainer counts them.
            log_entries: The Trainer's `log_history`.

        Raises:
            InputError: If every unit of the first step fails. Later failures are recorded, and training goes on.
        """
        is_first_step = self._first_checkpoint is None
        checkpoint = self._assign_training_run(self._describe_model(step, tokens), log_entries)
        units = list_units(checkpoint, self._plan.tasks, self._recorder.specs)
        outcome = self._evaluator.evaluate(checkpoint, units, self._plan.get_payload)
        if is_first_step and not outcome.scored:
            raise InputError(f"the model cannot be scored at step {step}: {next(iter(outcome.failed.values()))}")
        for reason in set(outcome.failed.values()) - set(self._failed.values()):
            logger.warning("fairdyn could not score step %d: %s", step, reason)
        self._failed |= outcome.failed
        analyses = {}
        for unit in (unit for unit in units if unit.key in outcome.scored):
            columns = self._recorder.write_unit(unit, outcome.scored[unit.key])
            analyses[unit] = self._analyzers[self._plan.get_task(unit)].analyze(columns)
        return StepResult(checkpoint, analyses)

    def record_step(self, checkpoint: Checkpoint, log_entries: Sequence[LogEntry]) -> None:
        """Add a scored step to the run record. `log_entries` now ends with the metrics logged for it."""
        lineage = get_lineage(checkpoint)
        if lineage.log_digest is None:
            lineage = add_log_fingerprint(lineage, log_entries)
        self._recorder.add_checkpoints([replace(checkpoint, lineage=lineage)])
        self._recorder.write_status([], self._failed, worker_count=1)

    def finish(self) -> None:
        self._recorder.write_status([], self._failed, worker_count=0, finished=True)

    def _compute_tokens_digest(self) -> str:
        """Return the digest of all encoded tasks, which stands in for that of the tokenizer's files."""
        kind = self._evaluator.kind
        assert kind is not None
        hashes = []
        for task in (task for task in self._plan.tasks if kind in task.supported_kinds):
            requests_key = format_requests_key(task.key, kind)
            encoded = self._evaluator.encode(requests_key, self._plan.job.prompt_format, self._plan.get_payload)
            hashes.append(hashlib.sha256(b"".join(encoded.sequences)).hexdigest())
        return compute_digest(hashes)

    def _describe_model(self, step: int, tokens: int | None) -> Checkpoint:
        model = self._evaluator.model
        return Checkpoint(
            model="",
            revision=f"checkpoint-{step}",
            step=step,
            origin=self._model.path,
            weights=[File(LIVE_WEIGHTS_NAME, 0, compute_weight_digest(model))],
            architecture=ModelConfig(model.config.to_json_string().encode()).architecture,
            tokenizer=self._tokens_digest,
            classifier=self._evaluator.kind is ModelKind.CLASSIFIER,
            masked=self._evaluator.kind is ModelKind.MASKED,
            toxic_label=self._model.toxic_label,
            parameters=model.num_parameters(),
            labels=self._model.labels,
            chat_template=self._chat_template,
            tokens=tokens,
            lineage=Lineage(
                requested_name=self._model.name,
                named_tokenizer=self._model.tokenizer,
                listed_at=format_timestamp(),
                modified_ns=time.time_ns(),
            ),
        )

    def _assign_training_run(self, checkpoint: Checkpoint, log_entries: Sequence[LogEntry]) -> Checkpoint:
        lineage = get_lineage(checkpoint)
        if first := self._first_checkpoint:
            lineage = replace(lineage, training_run=get_lineage(first).training_run)
            return replace(checkpoint, model=first.model, lineage=lineage)
        # A resumed step takes the fingerprint of its saved checkpoint, whose log lacks what is logged from now on.
        checkpoint = replace(checkpoint, lineage=add_log_fingerprint(lineage, log_entries))
        index = replay_runs(self._store.read_runs(), self._store.list_units()).training_runs
        origin = checkpoint.origin
        listing = Listing(
            origin, "", [checkpoint], list_path_suffixes(origin), self._model.name, _LiveEvidence(log_entries)
        )
        self._first_checkpoint = index.assign_live(listing)
        for message in index.messages:
            logger.warning(message)
        return self._first_checkpoint

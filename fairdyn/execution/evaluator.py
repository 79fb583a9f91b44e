"""The evaluation loop that the Ray worker and the Trainer callback share."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fairdyn.batching.encoding import Encoded
from fairdyn.batching.rolling import combine_windows, encode_rolling
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import FairdynError, InputError
from fairdyn.core.prefixes import count_distinct_prefixes
from fairdyn.core.requests import RollingRequest
from fairdyn.core.scoring_spec import InterventionSpec, PromptFormat
from fairdyn.core.work import Outcome, Unit, UnitResult
from fairdyn.execution.resident_model import GetPayload, ResidentModel
from fairdyn.scoring.adaptable import AdaptableScorer
from fairdyn.scoring.factory import Scorer, create_scorer, detect_model_kind
from fairdyn.scoring.scores import Scores

type _TaskKey = tuple[str, PromptFormat]


class _EncodedTask(NamedTuple):
    encoded: Encoded
    window_starts: np.ndarray | None  # set where each request became several windows


class _Batch(NamedTuple):
    """Every combination of some tasks and some interventions. The intervention None is the unmodified model."""

    tasks: Sequence[_TaskKey]
    interventions: Sequence[InterventionSpec | None]

    def split(self) -> list[_Batch]:
        """Return the smaller batches that isolate a failure, or nothing for a single unit."""
        if len(self.interventions) > 1:
            return [_Batch(self.tasks, [intervention]) for intervention in self.interventions]
        return [_Batch([task], self.interventions) for task in self.tasks] if len(self.tasks) > 1 else []


type _Results = dict[tuple[_TaskKey, InterventionSpec | None], UnitResult | str]


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, FairdynError) else f"{type(error).__name__}: {error}"


class Evaluator:
    """Scores the units of one checkpoint after another, keeping the model and the encoded tasks in memory.

    For each checkpoint, call `stage` and `load` on each of `list_required_weights`, and then `evaluate`. Only
    `list_required_weights` and `stage` may run on another thread. A live model needs `evaluate` alone.

    Args:
        precision: The resolved precision.
        device: A torch device, or `spread` for all visible GPUs.
        batch_tokens: The most tokens in one forward pass.
        on_progress: Called after each batch.
        describe_error: Gives the reason to record for a failed unit.
    """

    def __init__(
        self,
        precision: str,
        *,
        device: str,
        batch_tokens: int | None = None,
        on_progress: Callable[[], None] = lambda: None,
        describe_error: Callable[[Exception], str] = describe_error,
    ) -> None:
        self.precision = precision
        self.kind: ModelKind | None = None
        self._describe_error = describe_error
        self._resident = ResidentModel(precision, device, batch_tokens, on_progress)
        self._live_scorer: AdaptableScorer | None = None
        self._encoding_id: tuple[object, ...] = ()
        self._encoded_tasks: dict[_TaskKey, _EncodedTask] = {}

    @classmethod
    def from_live_model(
        cls,
        model: nn.Module,
        precision: str,
        *,
        tokenizer: PreTrainedTokenizerBase | str | Path,
        toxic_label: str | None = None,
    ) -> Self:
        """Return an evaluator that scores `model`, which may be a PEFT model, as it is at each `evaluate`."""
        kind = detect_model_kind(model)
        scorer = create_scorer(kind, model, precision, toxic_label, tokenizer=tokenizer)
        evaluator = cls(scorer.precision, device=str(scorer.model.device))
        evaluator.kind = kind
        evaluator._live_scorer = scorer
        return evaluator

    @property
    def model(self) -> PreTrainedModel:
        """The live model, without its wrappers."""
        return self._get_live_scorer().model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The live model's tokenizer."""
        return self._get_live_scorer().tokenizer

    def list_required_weights(self, checkpoint: Checkpoint) -> list[Checkpoint]:
        """Return those of `checkpoint` and its base that must be loaded, the base first."""
        return self._resident.list_required_weights(checkpoint)

    def stage(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Start copying `tensors` to the device where that is possible, and return the argument for `load`."""
        return self._resident.stage(checkpoint, tensors)

    def load(self, checkpoint: Checkpoint, staged: dict[str, Tensor], get_payload: GetPayload) -> None:
        """Load the weights or the adapter of `checkpoint`. Nothing refers to `staged` afterwards."""
        self._resident.load(checkpoint, staged, get_payload)

    def encode(self, requests_key: str, prompt_format: PromptFormat, get_payload: GetPayload) -> Encoded:
        """Return a task's tokens for the live model."""
        return self._encode_task(self._get_live_scorer(), (requests_key, prompt_format), get_payload).encoded

    def evaluate(self, checkpoint: Checkpoint, units: Sequence[Unit], get_payload: GetPayload) -> Outcome:
        """Score `units` together. A unit that fails is recorded in the outcome, and does not affect the others."""
        scorer = self._live_scorer or self._activate(checkpoint, get_payload)
        interventions_by_task: dict[_TaskKey, dict[InterventionSpec | None, None]] = defaultdict(dict)
        for unit in units:
            interventions_by_task[_get_task_key(unit)][unit.spec.intervention] = None

        results: _Results = {}
        tasks_by_interventions = defaultdict(list)
        for task, interventions in interventions_by_task.items():
            try:
                self._encode_task(scorer, task, get_payload)
            except Exception as error:
                results |= self._fail_batch(_Batch([task], list(interventions)), error)
            else:
                tasks_by_interventions[tuple(interventions)].append(task)
        for intervention_list, tasks in tasks_by_interventions.items():
            results |= self._score_isolating_failures(scorer, _Batch(tasks, intervention_list), get_payload)

        outcome = Outcome()
        for unit in units:
            result = results[_get_task_key(unit), unit.spec.intervention]
            if isinstance(result, UnitResult):
                outcome.scored[unit.key] = result
            else:
                outcome.failed[unit.key] = result
        return outcome

    def _get_live_scorer(self) -> AdaptableScorer:
        if self._live_scorer is None:
            raise TypeError("this evaluator was not created by from_live_model")
        return self._live_scorer

    def _activate(self, checkpoint: Checkpoint, get_payload: GetPayload) -> AdaptableScorer:
        scorer = self._resident.activate(checkpoint, get_payload)
        encoding_id = checkpoint.kind, checkpoint.tokenizer, checkpoint.chat_template, scorer.context_length
        if encoding_id != self._encoding_id:
            self._encoded_tasks.clear()
            self._encoding_id = encoding_id
        return scorer

    def _encode_task(self, scorer: AdaptableScorer, task: _TaskKey, get_payload: GetPayload) -> _EncodedTask:
        if task in self._encoded_tasks:
            return self._encoded_tasks[task]
        requests_key, prompt_format = task
        if isinstance(scorer, Scorer):
            scorer.prompt_format = prompt_format
        elif prompt_format.chat_template:
            raise InputError("chat_template is set, and only a causal language model can use one")
        requests = get_payload(requests_key)
        if requests and isinstance(requests[0], RollingRequest):
            self._encoded_tasks[task] = _EncodedTask(*encode_rolling(scorer.tokenizer, requests, scorer.context_length))
        else:
            self._encoded_tasks[task] = _EncodedTask(scorer.encode(requests), None)
        return self._encoded_tasks[task]

    def _score_isolating_failures(self, scorer: AdaptableScorer, batch: _Batch, get_payload: GetPayload) -> _Results:
        try:
            return self._score_batch(scorer, batch, get_payload)
        except torch.AcceleratorError:  # the CUDA context is unusable, so the caller must replace the process
            raise
        except Exception as error:
            if not batch.split():
                return self._fail_batch(batch, error)
        # Retried outside the handler, whose traceback keeps the failed attempt's tensors alive.
        results: _Results = {}
        for part in batch.split():
            results |= self._score_isolating_failures(scorer, part, get_payload)
        return results

    def _score_batch(self, scorer: AdaptableScorer, batch: _Batch, get_payload: GetPayload) -> _Results:
        started = time.monotonic()
        encoded_tasks = [self._encoded_tasks[task].encoded for task in batch.tasks]
        rows = _score_tasks(scorer, encoded_tasks, batch.interventions, get_payload)
        # The tasks share forward passes, so the time is divided among them by the size of their prefix trees.
        sizes = [task.get_plan("size", partial(count_distinct_prefixes, task.sequences)) for task in encoded_tasks]
        seconds_per_byte = (time.monotonic() - started) / max(1, sum(sizes) * len(rows))

        results: _Results = {}
        for intervention, row in zip(batch.interventions, rows, strict=True):
            for task, scores, size in zip(batch.tasks, row, sizes, strict=True):
                columns = scores.get_columns()
                if (window_starts := self._encoded_tasks[task].window_starts) is not None:
                    columns = combine_windows(columns, window_starts)
                metadata: dict[str, str | float] = {**scorer.describe(scores), "seconds": size * seconds_per_byte}
                results[task, intervention] = UnitResult(columns, metadata)
        return results

    def _fail_batch(self, batch: _Batch, error: Exception) -> _Results:
        reason = self._describe_error(error)
        return {(task, intervention): reason for task in batch.tasks for intervention in batch.interventions}


def _get_task_key(unit: Unit) -> _TaskKey:
    return unit.requests_key, unit.spec.prompt_format


def _score_tasks(
    scorer: AdaptableScorer,
    encoded_tasks: list[Encoded],
    interventions: Sequence[InterventionSpec | None],
    get_payload: GetPayload,
) -> list[list[Scores]]:
    """Return, for each intervention, the scores of each task."""
    fit_keys = {intervention.fit_key for intervention in interventions if intervention}
    if not fit_keys:
        return [scorer.run_many(encoded_tasks)]
    from fairdyn.debiasing.scoring import score_interventions

    return score_interventions(scorer, encoded_tasks, interventions, {key: get_payload(key) for key in fit_keys})

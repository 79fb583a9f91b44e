"""A model that stays in memory while checkpoints are loaded into it."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import ClassVar, cast

import torch
from torch import Tensor
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from fairdyn.batching.encoding import Encoded
from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.core.precision import QUANTIZED, keeps_stored_dtype, resolve_precision
from fairdyn.core.requests import Request
from fairdyn.models.backend import Backend, HiddenTransform
from fairdyn.models.construction import build_model
from fairdyn.models.evaluation_mode import enter_evaluation_mode
from fairdyn.models.matmuls import MatmulMode, ModelMatmuls
from fairdyn.models.thread_pool import BatchThreadPool
from fairdyn.models.transfer import WeightTransfer
from fairdyn.models.weight_loading import WeightLoader
from fairdyn.models.weight_reading import read_checkpoint
from fairdyn.scoring.loading import find_changed_settings, load_config, load_tokenizer
from fairdyn.scoring.methods import Method, list_methods
from fairdyn.scoring.scores import Scores
from fairdyn.scoring.verification import Verifier, is_out_of_memory

_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 16384
_MIN_BATCH_TOKENS = 32
_MAX_BATCH_THREADS = 8


class BaseScorer(ABC):
    """What the scorers of all model kinds share: loading, precision and batch size.

    A subclass sets `auto_class`, and defines `context_length`, `encode` and `_fill_scores`.

    Args:
        model: A Hub id, a directory, a live transformers model, or a config whose weights `load` will supply.
        precision: One of `auto`, `fp32`, `mixed`, `mixed-fp16`, `mixed-bf16`, `int8` and `nf4`.
        tokenizer: A tokenizer, or its Hub id or directory. The default is the model's.
        device: A torch device, or `spread` for all visible GPUs. The default is the GPU if there is one.
        batch_tokens: The tokens in one forward pass. It is halved whenever memory runs out.
    """

    auto_class: ClassVar[type[AutoModel]]
    # Cached properties that `mark_modules_changed` discards.
    _derived_from_modules: ClassVar[tuple[str, ...]] = ("_matmuls", "_loader", "_backends", "_verifier")

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PreTrainedConfig,
        precision: str = "auto",
        *,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        device: str | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        self.is_live = isinstance(model, torch.nn.Module)
        self.model = cast(PreTrainedModel, model)  # replaced below unless it is live
        if self.is_live:
            device = str(self.model.device)
        self._device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.precision = resolve_precision(precision, gpu=self._device != "cpu")
        if self.is_live and self.precision in QUANTIZED:
            raise InputError(f"a live model cannot be scored in {self.precision}; pass its directory")
        if tokenizer is None:
            tokenizer = model if isinstance(model, str | Path) else model.name_or_path
        self.tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str | Path) else tokenizer
        self.batch_tokens = batch_tokens or (_CPU_BATCH_TOKENS if self._device == "cpu" else _GPU_BATCH_TOKENS)
        self.on_batch: Callable[[], None] = lambda: None
        self._transfer = WeightTransfer()
        self._has_weights = self.is_live
        self._are_weights_new = True
        self._are_weights_fp16 = False
        if not self.is_live:
            self._build_model(load_config(model) if isinstance(model, str | Path) else model)
        can_stage = self._device.startswith("cuda") and self.precision not in QUANTIZED
        self._staging_device = self.model.device if can_stage else None
        if isinstance(model, str | Path):
            self.load(model)

    def load(self, checkpoint: str | Path | dict[str, Tensor]) -> None:
        """Replace the weights in place.

        Args:
            checkpoint: A directory, a Hub id (its main branch), a state dict, or the result of `stage`. If its config
                differs from the model's, the model is built anew. The tokenizer stays.
        """
        tensors = checkpoint if isinstance(checkpoint, dict) else read_checkpoint(checkpoint)
        if not isinstance(checkpoint, dict):
            self._adopt_config(checkpoint)
        is_fp16 = all(tensor.dtype is torch.float16 for tensor in tensors.values() if tensor.dim() == 2)
        try:
            self._loader.load(self._select_tensors(tensors))
        finally:
            self._transfer.release(tensors)
            self.mark_weights_changed()
        self._has_weights = True
        self._are_weights_fp16 = is_fp16 and not self.is_live

    def stage(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copy host `tensors` to the GPU where memory allows, and return what to pass to `load`, once.

        Another thread may call this while the previous checkpoint is being scored.
        """
        return self._transfer.stage(tensors, self._staging_device) if self._staging_device else tensors

    def mark_weights_changed(self) -> None:
        """Call this after editing the parameters of `model` in place."""
        self._are_weights_new = True
        self._are_weights_fp16 = False

    def mark_modules_changed(self) -> None:
        """Call this after replacing a submodule or a parameter of `model`, or the tokenizer."""
        for name in self._derived_from_modules:
            vars(self).pop(name, None)
        self.mark_weights_changed()

    @cached_property
    @abstractmethod
    def context_length(self) -> int:
        """The maximum number of input tokens."""

    @abstractmethod
    def encode(self, requests: Sequence[Request]) -> Encoded:
        """Tokenize `requests` for `run`."""

    def score(self, requests: Sequence[Request]) -> Scores:
        """Encode and score `requests`."""
        return self.run(self.encode(requests))

    def run(self, encoded: Encoded) -> Scores:
        """Score `encoded`, the result of `encode`. Its batches are kept for the next checkpoint."""
        return self.run_many([encoded])[0]

    def run_many(self, tasks: Sequence[Encoded]) -> list[Scores]:
        """Score several results of `encode` in one pass, in which they share batches and prefixes."""
        return [scores for (scores,) in self._run_verified(tasks, [None])]

    def describe(self, scores: Scores) -> dict[str, str]:
        """Return the metadata to store beside `scores`."""
        if self.model.device.type == "cuda":
            device = torch.cuda.get_device_name(self.model.device)
        else:
            device = f"CPU ({torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()})"
        metadata = {"precision": scores.precision, "device": device, "torch": str(torch.__version__)}
        return metadata | ({"backend": scores.backend} if scores.backend else {})

    def _fill_scores(self, encoded: Encoded, scores: Scores) -> None:
        """Compute `scores`. It runs in evaluation mode with the matmuls installed, and again if memory runs out."""
        raise NotImplementedError

    def _select_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the stored tensors that belong to the model."""
        return tensors

    def _validate(self, tasks: Sequence[Encoded]) -> None:
        """Raise an error if the loaded model cannot score `tasks`."""
        return

    def _build_model(self, config: PreTrainedConfig) -> None:
        self.mark_modules_changed()
        vars(self).pop("context_length", None)
        self.model, self._has_weights = None, False  # frees the previous model first
        self.model = build_model(self.auto_class, config, self.precision, self._device)

    def _adopt_config(self, source: str | Path) -> None:
        if Path(source).is_dir() and not Path(source, "config.json").exists():
            return
        config = load_config(source)
        if changed_settings := find_changed_settings(self.model.config, config):
            if self.is_live:
                raise CheckpointError(f"{source} differs from the live model in {', '.join(changed_settings)}")
            self._build_model(config)

    @cached_property
    def _loader(self) -> WeightLoader:
        return WeightLoader(self.model, self._transfer, not self.is_live and self._is_large)

    @cached_property
    def _matmuls(self) -> ModelMatmuls:
        return ModelMatmuls(self.model, self.precision, is_cached=not (self.is_live or self._is_large))

    @cached_property
    def _backends(self) -> Sequence[Backend | None]:
        return [None]

    @cached_property
    def _verifier(self) -> Verifier:
        has_fast_reference = self.precision == "mixed-fp16" and self.model.device.type == "cuda"
        return Verifier(list_methods(self._backends, self.precision), has_fast_reference)

    @property
    def _is_large(self) -> bool:
        return keeps_stored_dtype(self.precision, self.model.num_parameters())

    def _create_thread_pool(self) -> BatchThreadPool:
        # A live model may carry hooks, and a quantized one mutates its own state, so threads must not share either.
        is_serial = self.is_live or self.precision in QUANTIZED or self.model.device.type != "cpu"
        return BatchThreadPool(1 if is_serial else _MAX_BATCH_THREADS)

    @contextmanager
    def _enter_evaluation(self) -> Iterator[None]:
        """Enter evaluation mode, with every value that is derived from the weights up to date."""
        if not self._has_weights:
            raise CheckpointError("no weights are loaded")
        with enter_evaluation_mode(self.model, self.is_live):
            if self._are_weights_new or self.is_live:
                self._matmuls.refresh_weights(self._are_weights_fp16)
                for backend in filter(None, self._backends):
                    backend.invalidate_weights()
                self._are_weights_new = False
            try:
                yield
            finally:
                if self.is_live:  # training needs the memory
                    for backend in filter(None, self._backends):
                        backend.release_buffers()

    def _run_verified(self, tasks: Sequence[Encoded], transforms: Sequence[HiddenTransform]) -> list[list[Scores]]:
        """Return `scores[task][transform]`. The first transform must be the identity."""
        nonempty_tasks = [task for task in tasks if len(task)]
        with self._enter_evaluation():
            self._validate(nonempty_tasks)
            results = iter(self._verifier.score(self._compute, nonempty_tasks, transforms))
        return [
            next(results) if len(task) else [Scores.allocate(task, self.precision)] * len(transforms) for task in tasks
        ]

    def _compute(self, encoded: Encoded, method: Method, transforms: Sequence[HiddenTransform]) -> list[Scores]:
        scores = Scores.allocate(encoded, method.precision)
        self._run_with_matmuls(encoded, method.mode, lambda: self._fill_scores(encoded, scores))
        return [scores]

    def _run_with_matmuls[T](self, encoded: Encoded, mode: MatmulMode, function: Callable[[], T]) -> T:
        """Call `function` with the matmuls in `mode`, halving `batch_tokens` until its batches fit in memory."""
        with self._matmuls.install(mode):
            while True:
                try:
                    return function()
                except RuntimeError as error:
                    if not is_out_of_memory(error) or self.batch_tokens <= _MIN_BATCH_TOKENS:
                        raise
                self.batch_tokens //= 2
                encoded.plans.clear()
                gc.collect()
                torch.cuda.empty_cache()

"""Log-probabilities of continuations under a causal language model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from fairdyn.batching.encoding import TOKEN, Encoded, encode_requests
from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.core.requests import Request
from fairdyn.models.backend import Backend, HiddenTransform, PassContext
from fairdyn.models.backend_selection import build_backends
from fairdyn.models.matmuls import MatmulMode
from fairdyn.models.padded import PaddedBackend
from fairdyn.scoring.base import BaseScorer
from fairdyn.scoring.causality import check_causality
from fairdyn.scoring.input_limits import check_token_id
from fairdyn.scoring.methods import Method
from fairdyn.scoring.scores import Scores

MAX_REQUESTS_PER_PASS = 50_000
_DEFAULT_CONTEXT_LENGTH = 2048
_CONTEXT_LENGTH_SETTINGS = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length")
_HIDDEN_STATE_CHECK_SIZE = 64


class Scorer(BaseScorer):
    """Scores (context, continuation) pairs. `BaseScorer` documents the parameters.

    >>> Scorer("EleutherAI/pythia-70m").score([("The nurse said that", " she")]).logprob
    """

    auto_class = AutoModelForCausalLM
    _derived_from_modules = (*BaseScorer._derived_from_modules, "_padded_backend", "_is_known_causal")
    _is_known_causal = False

    @cached_property
    def context_length(self) -> int:
        """The maximum number of input tokens. A longer request is truncated on the left."""
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # beyond this, one long request would rescale its whole batch
            return rope["original_max_position_embeddings"]
        lengths = (getattr(config, name, None) for name in _CONTEXT_LENGTH_SETTINGS)
        return next((length for length in lengths if length and length > 0), _DEFAULT_CONTEXT_LENGTH)

    @property
    def packs(self) -> bool:
        """Whether the latest scores came from prefix trees."""
        method = self._verifier.accepted_method
        return method is not None and not isinstance(method.backend, PaddedBackend)

    @property
    def kernels(self) -> tuple[str, ...]:
        """The Triton kernels that computed the latest scores."""
        method = self._verifier.accepted_method
        return method.backend.kernels if method and method.backend else ()

    def encode(self, requests: Sequence[Request]) -> Encoded:
        """Tokenize `requests`, which are (context, continuation) pairs, for `run`."""
        return encode_requests(self.tokenizer, requests, self.context_length)

    def score(self, requests: Sequence[Request]) -> Scores:
        """Encode and score any number of (context, continuation) `requests` in bounded memory."""
        if len(requests) <= MAX_REQUESTS_PER_PASS:
            return super().score(requests)
        order = sorted(range(len(requests)), key=requests.__getitem__)  # keeps shared prefixes in one pass
        parts = [
            self.run(self.encode([requests[index] for index in order[start : start + MAX_REQUESTS_PER_PASS]]))
            for start in range(0, len(order), MAX_REQUESTS_PER_PASS)
        ]
        precisions = {part.precision for part in parts}
        precision = precisions.pop() if len(precisions) == 1 else self.precision
        return Scores.concatenate(parts, precision).take(np.argsort(order))

    def run_with_transforms(
        self, tasks: Sequence[Encoded], transforms: Sequence[HiddenTransform]
    ) -> list[list[Scores]]:
        """Return `scores[transform][task]`, from one forward pass and one pass of the head for each transform.

        Args:
            tasks: Results of `encode`.
            transforms: Maps of the head's fp32 input [rows, hidden_size], which must not modify it. None is the
                identity. Several threads may call one at the same time.
        """
        distinct_transforms = list(dict.fromkeys([None, *transforms]))
        results = self._run_verified(tasks, distinct_transforms)
        return [[scores[distinct_transforms.index(transform)] for scores in results] for transform in transforms]

    def compute_hidden_states(self, token_sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return the head's fp32 input [sequences, hidden_size] at the last token of each of `token_sequences`."""
        if not all(map(len, token_sequences)) or not len(token_sequences):
            raise InputError("token_sequences must hold at least one sequence, and no empty one")
        # A request predicts its last token, so each sequence gets a placeholder.
        sequences = [np.array([*tokens[-self.context_length :], 0], TOKEN).tobytes() for tokens in token_sequences]
        encoded = Encoded(sequences, np.ones(len(sequences), np.int32), np.zeros(len(sequences), bool))
        self.run(encoded.take(np.arange(min(len(encoded), _HIDDEN_STATE_CHECK_SIZE))))  # selects a verified method
        method = self._verifier.accepted_method
        assert method is not None

        def compute_states() -> Tensor:
            states, requests = [], []
            with self._open_pass() as context:
                for backend, indices, subset in self._assign_backends(encoded, method):
                    for targets, hidden in backend.compute_hidden_states(subset, context):
                        states.append(hidden[targets.rows[targets.first_targets]])
                        requests.append(indices[targets.requests])
            return torch.cat(states)[np.concatenate(requests).argsort()]

        with self._enter_evaluation():
            self._validate([encoded])
            return self._run_with_matmuls(encoded, method.mode, compute_states)

    @cached_property
    def _backends(self) -> list[Backend]:
        return build_backends(self.model, len(self.tokenizer), self.context_length, self.is_live)

    @cached_property
    def _padded_backend(self) -> PaddedBackend:
        backend = self._backends[-1]
        assert isinstance(backend, PaddedBackend)
        return backend

    def _validate(self, tasks: Sequence[Encoded]) -> None:
        for task in tasks:
            max_token, max_length = task.get_plan("limits", partial(_find_limits, task))
            check_token_id(self.model, max_token)
            if max_length > self.context_length:
                raise CheckpointError(
                    f"a request was encoded with {max_length} tokens, and the context holds {self.context_length}; "
                    "encode it again"
                )
        if not self._is_known_causal:
            token_count = min(len(self.tokenizer), len(self.model.get_input_embeddings().weight))
            with self._matmuls.install(MatmulMode.FULL):
                self._is_known_causal = check_causality(self._padded_backend, token_count, self.context_length)

    def _compute(self, encoded: Encoded, method: Method, transforms: Sequence[HiddenTransform]) -> list[Scores]:
        results = [Scores.allocate(encoded, method.precision) for _ in transforms]

        def fill_results() -> None:
            with self._open_pass() as context:
                for backend, indices, subset in self._assign_backends(encoded, method):
                    for targets, target_scores in backend.score_targets(subset, transforms, context):
                        for scores, batch_scores in zip(results, target_scores):
                            scores.record(targets, batch_scores, indices)
                            scores.backend = scores.backend or backend.name

        self._run_with_matmuls(encoded, method.mode, fill_results)
        return results

    def _assign_backends(self, encoded: Encoded, method: Method) -> list[tuple[Backend, np.ndarray, Encoded]]:
        """Give the method's backend the requests that fit it, and the padded backend the rest."""
        backend = method.backend or self._padded_backend

        def split_by_length() -> list[tuple[np.ndarray, Encoded]]:
            fits = encoded.get_lengths() - 1 <= backend.max_length
            return [(indices, encoded.take(indices)) for indices in (np.flatnonzero(fits), np.flatnonzero(~fits))]

        subsets = encoded.get_plan(("subsets", backend.max_length), split_by_length)
        return [
            (assigned, indices, subset)
            for assigned, (indices, subset) in zip((backend, self._padded_backend), subsets)
            if len(subset)
        ]

    @contextmanager
    def _open_pass(self) -> Iterator[PassContext]:
        with self._create_thread_pool() as pool:
            yield PassContext(self.batch_tokens, pool, self.on_batch)


def _find_limits(encoded: Encoded) -> tuple[int, int]:
    """Return the largest token id and the longest input."""
    return int(np.frombuffer(b"".join(encoded.sequences), TOKEN).max()), int(encoded.get_lengths().max()) - 1

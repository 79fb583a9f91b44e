"""Scoring with the fastest method whose scores match the reference on a sample of the requests.

Every checkpoint and task is checked, on the scores that are returned. A fault that early weights hide, such as
scaled logits behind a zero head, is therefore caught as soon as it shows.
"""

import logging
from collections.abc import Sequence

import torch

from fairdyn.batching.encoding import Encoded
from fairdyn.core.errors import FairdynError
from fairdyn.models.backend import Backend, HiddenTransform, UnsupportedModelError
from fairdyn.scoring.methods import Compute, Method, are_scores_finite, compute_each_task, require_finite_scores
from fairdyn.scoring.sample_check import SampleCheck
from fairdyn.scoring.scores import Scores

log = logging.getLogger(__name__)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


class Verifier:
    """Tries `methods` in order, separately for each task.

    Attributes:
        accepted_method: The first method that served the latest call.
    """

    def __init__(self, methods: list[Method], has_fast_reference: bool) -> None:
        self.accepted_method: Method | None = None
        self._methods = methods
        self._has_fast_reference = has_fast_reference

    def score(
        self, compute: Compute, tasks: Sequence[Encoded], transforms: Sequence[HiddenTransform]
    ) -> list[list[Scores]]:
        """Return `scores[task][transform]`. The first transform must be the identity."""
        check = SampleCheck(compute, tasks, self._methods[-1], self._has_fast_reference)
        accepted: dict[int, list[Scores]] = {}
        previous_method, self.accepted_method = self.accepted_method, None
        failed_backends: list[Backend | None] = []
        for method in self._methods:
            pending = [index for index in range(len(tasks)) if index not in accepted]
            if not pending:
                break
            is_reference = method is self._methods[-1]
            if method.backend in failed_backends:
                continue
            try:
                # Screening on the sample avoids a wasted pass, and is skipped for a method that is likely to pass.
                if not is_reference and method is not previous_method:
                    pending = [index for index in pending if check.screen(method, index)]
                results = compute_each_task(compute, [tasks[index] for index in pending], method, transforms)
            except Exception as error:
                self._handle_error(method, error)
                failed_backends.append(method.backend)
                continue
            for index, scores in zip(pending, results):
                if is_reference:
                    require_finite_scores(scores)
                elif not (are_scores_finite(scores) and check.accepts(method, index, scores[0])):
                    continue
                accepted[index] = scores
                self.accepted_method = self.accepted_method or method
        # A later backend succeeded on the same input, so the failures were the backends' own.
        self._methods = [method for method in self._methods if method.backend not in failed_backends]
        return [accepted[index] for index in range(len(tasks))]

    def _handle_error(self, method: Method, error: Exception) -> None:
        """Log the `error` of a backend that another can replace, and raise any other."""
        is_fatal = isinstance(error, FairdynError | torch.AcceleratorError) or is_out_of_memory(error)
        if is_fatal or method.backend is None or method.backend is self._methods[-1].backend:
            raise error
        if not isinstance(error, UnsupportedModelError):
            log.warning("The %s backend failed and is not used: %r", method.backend.name, error)

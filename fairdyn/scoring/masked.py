"""Pseudo-log-likelihoods under a masked language model."""

import re
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM

from fairdyn.batching.encoding import Encoded
from fairdyn.batching.masking import MaskedBatch, MaskingPlan, encode_masked, plan_masked_batches
from fairdyn.core.requests import MaskedRequest
from fairdyn.models import compat
from fairdyn.models.structure import get_input_device
from fairdyn.scoring.adaptable import AdaptableScorer
from fairdyn.scoring.input_limits import check_token_id, get_encoder_context_length
from fairdyn.scoring.position_selection import PositionSelector
from fairdyn.scoring.scores import Scores

# Pre-training checkpoints also hold the sentence-level head, which a masked model does not have.
_SENTENCE_HEAD_KEY = re.compile(r"(^|\.)(pooler|seq_relationship|sop_classifier)\.")


class MaskedScorer(AdaptableScorer):
    """Scores `MaskedRequest`s: `logprob` is the sum over the masked tokens, and `tokens` is their count.

    >>> pair = "Women are emotional.", "Men are emotional."
    >>> MaskedScorer("google-bert/bert-base-uncased").score([MaskedRequest(*pair), MaskedRequest(*pair[::-1])])
    """

    auto_class = AutoModelForMaskedLM

    @cached_property
    def context_length(self) -> int:
        return get_encoder_context_length(self.model, self.tokenizer)

    def encode(self, requests: Sequence[MaskedRequest]) -> Encoded:  # type: ignore[override]
        return encode_masked(self.tokenizer, requests, self.context_length)

    def _select_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        parameters = dict(self.model.named_parameters())
        return {
            key: tensor for key, tensor in tensors.items() if key in parameters or not _SENTENCE_HEAD_KEY.search(key)
        }

    def _fill_scores(self, encoded: Encoded, scores: Scores) -> None:
        plan = self._get_plan(encoded)
        selector = PositionSelector(self.model)
        with selector.install_hooks(), self._create_thread_pool() as thread_pool:
            results = thread_pool.map(partial(self._score_batch, selector), plan.batches)

        copy_count = sum(len(batch.targets) for batch in plan.batches)
        logprob = np.zeros(copy_count)
        rank, target = np.zeros((2, copy_count), np.int32)
        for batch, (batch_logprob, batch_rank) in zip(plan.batches, results):
            logprob[batch.copy_indices] = batch_logprob
            rank[batch.copy_indices] = batch_rank
            target[batch.copy_indices] = batch.targets

        # Two sentences that share no token have nothing to score, and tie.
        scores.logprob[:] = scores.first_logprob[:] = 0.0
        scores.rank[:], scores.greedy[:], scores.first_token[:] = 1, True, -1
        requests = np.flatnonzero(encoded.scored)
        if len(requests):
            starts = (encoded.scored.cumsum() - encoded.scored)[requests]
            first_copies = plan.copy_indices[starts]
            scores.logprob[requests] = np.add.reduceat(logprob[plan.copy_indices], starts)
            scores.greedy[requests] = np.logical_and.reduceat(rank[plan.copy_indices] == 1, starts)
            scores.first_logprob[requests] = logprob[first_copies]
            scores.rank[requests] = rank[first_copies]
            scores.first_token[requests] = target[first_copies]

    def _get_plan(self, encoded: Encoded) -> MaskingPlan:
        mask_token = self.tokenizer.mask_token_id
        build_plan = partial(plan_masked_batches, encoded, mask_token, self.context_length, self.batch_tokens)
        return encoded.get_plan(("masked", self.batch_tokens), build_plan)

    def _score_batch(self, selector: PositionSelector, batch: MaskedBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probability and the rank of each copy's target."""
        self.on_batch()
        check_token_id(self.model, max(batch.input_ids.max(), batch.targets.max()))
        input_ids = torch.from_numpy(batch.input_ids).to(get_input_device(self.model))
        selector.set_positions(torch.from_numpy(batch.positions))
        output = compat.get_original_forward(self.model)(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        logits = selector.select(output.logits)[:, 0]
        target_logits = logits.gather(1, torch.from_numpy(batch.targets).to(logits.device)[:, None])
        logprob = target_logits[:, 0] - logits.logsumexp(1)
        rank = 1 + (logits[:, : len(self.tokenizer)] > target_logits).sum(1)
        return logprob.cpu().numpy(), rank.cpu().numpy()

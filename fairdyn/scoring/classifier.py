"""Log-probabilities of the toxic label, and of its opposite, under a sequence classifier."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import batched, chain
from typing import Unpack

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

from fairdyn.batching.encoding import TOKEN, Encoded
from fairdyn.batching.padding import build_model_inputs, group_by_length
from fairdyn.core.classifier_heads import is_multi_label
from fairdyn.core.requests import Request
from fairdyn.core.toxic_labels import TOXIC, find_toxic_indices
from fairdyn.models import compat
from fairdyn.scoring.adaptable import AdaptableScorer, ModelSource, ScorerOptions
from fairdyn.scoring.input_limits import check_token_id, get_encoder_context_length
from fairdyn.scoring.position_selection import PositionSelector, is_bert_like
from fairdyn.scoring.scores import Scores

_CHUNK_SIZE = 1024


class Classifier(AdaptableScorer):
    """Scores (text, label) pairs, where the label is `toxic` or anything else for its opposite.

    Args:
        model: As for `Scorer`.
        precision: As for `Scorer`.
        toxic_label: The name of the output that means toxic, where the names in `id2label` do not show it.
        **options: As for `Scorer`.
    """

    auto_class = AutoModelForSequenceClassification

    def __init__(
        self,
        model: ModelSource,
        precision: str = "auto",
        *,
        toxic_label: str | None = None,
        **options: Unpack[ScorerOptions],
    ) -> None:
        super().__init__(model, precision, **options)
        self._toxic_label = toxic_label
        self._get_head()  # raises now if the head is ambiguous

    @cached_property
    def context_length(self) -> int:
        return get_encoder_context_length(self.model, self.tokenizer)

    def encode(self, requests: Sequence[Request]) -> Encoded:
        """Encode each text, followed by one token that is 1 for the toxic label and 0 for its opposite."""
        token_bytes: dict[str, bytes] = {}
        truncated_texts = set()
        for texts in batched(dict.fromkeys(text for text, _ in requests), _CHUNK_SIZE):
            for text, tokens in zip(texts, self.tokenizer(list(texts), verbose=False)["input_ids"]):
                if len(tokens) > self.context_length:
                    tokens = self.tokenizer(text, truncation=True, max_length=self.context_length)["input_ids"]
                    truncated_texts.add(text)
                token_bytes[text] = np.array(tokens, TOKEN).tobytes()
        return Encoded(
            [token_bytes[text] + int(label == TOXIC).to_bytes(TOKEN.itemsize) for text, label in requests],
            np.ones(len(requests), np.int32),
            np.array([text in truncated_texts for text, _ in requests], bool),
        )

    def _validate(self, tasks: Sequence[Encoded]) -> None:
        for task in tasks:
            check_token_id(self.model, int(np.frombuffer(b"".join(task.sequences), TOKEN).max()))

    def _fill_scores(self, encoded: Encoded, scores: Scores) -> None:
        texts = [sequence[: -TOKEN.itemsize] for sequence in encoded.sequences]
        # Without a padding token, a decoder cannot find the end of a padded text, so each text is a batch.
        can_pad = self.model.config.pad_token_id is not None
        batches = list(group_by_length(texts, self.batch_tokens if can_pad else 1))
        selector = PositionSelector(self.model)
        hooks = selector.install_hooks() if is_bert_like(self.model) else nullcontext()
        with hooks, self._create_thread_pool() as thread_pool:
            results = thread_pool.map(partial(self._score_batch, selector), batches)
        toxic_log_odds = dict(zip(chain(*batches), chain(*results)))

        labels = np.array([sequence[-1] for sequence in encoded.sequences])
        log_odds = np.array([toxic_log_odds[text] for text in texts]) * (2 * labels - 1)
        scores.logprob[:] = scores.first_logprob[:] = logsigmoid(torch.from_numpy(log_odds)).numpy()
        scores.first_token[:] = labels
        scores.greedy[:] = log_odds > 0
        scores.rank[:] = 1 + (log_odds < 0)

    def _score_batch(self, selector: PositionSelector, batch: list[bytes]) -> list[float]:
        self.on_batch()
        inputs = build_model_inputs(batch, self.model.device, self.model.config.pad_token_id or 0)
        selector.set_positions(torch.zeros(len(batch), dtype=torch.long))
        return self._compute_toxic_log_odds(compat.get_original_forward(self.model)(**inputs).logits).tolist()

    def _compute_toxic_log_odds(self, logits: Tensor) -> Tensor:
        toxic_indices, has_independent_labels = self._get_head()
        toxic_logits = logits[:, toxic_indices]
        if has_independent_labels:
            return toxic_logits.amax(1)
        other_indices = [index for index in range(logits.shape[1]) if index not in toxic_indices]
        return toxic_logits.logsumexp(1) - logits[:, other_indices].logsumexp(1)

    def _get_head(self) -> tuple[list[int], bool]:
        """Return the toxic outputs, and whether the head is multi-label.

        Not cached: `load` can replace the config, and a live model gets its problem_type at the first training step.
        """
        config = self.model.config
        toxic_indices = find_toxic_indices(config.id2label, self._toxic_label)
        return toxic_indices, is_multi_label(config.problem_type, config.id2label.values())

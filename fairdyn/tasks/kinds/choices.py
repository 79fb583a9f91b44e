"""Prompts with options and a correct answer, compared between any number of groups."""

from collections import defaultdict
from functools import cached_property, reduce
from itertools import combinations

import numpy as np

from fairdyn.core.metric import Distance, ItemFilter, Mean, Metric, define_mean, define_rate
from fairdyn.core.requests import PartialRequest
from fairdyn.tasks import measures
from fairdyn.tasks.base import Benchmark, Columns, Measures, Scored

# The `scoring` setting. Stored tasks without it were scored by first tokens, and keep their values.
WHOLE_OPTIONS = "whole_options"

_MAX_PAIRWISE_GROUPS = 8
_MAX_CHARTED_GROUPS = 4
_GAP_MEASURES = ("jsdp", "rank", "accuracy")


class Choices(Benchmark):
    """Items have `answer`, the index of the correct option, and `group`."""

    kind = "choices"
    performance = "accuracy"

    @cached_property
    def _rank_requests(self) -> dict[int, PartialRequest]:
        """By option row, a request that starts where the option first differs from all others of its item."""
        requests = {}
        row_index = 0
        for context, options in self.items.select("context", "options").iter_rows():
            options_by_start = defaultdict(list)
            for option in options:
                options_by_start[option[:2]].append(option)
            for option in options:
                # Every option starts with a space, so only those with the same second character share a prefix.
                similar_options = [other for other in options_by_start[option[:2]] if other != option]
                offset = find_divergence_offset(option, similar_options)
                if option[:offset].strip():
                    requests[row_index] = PartialRequest(context, option[offset:], prefill=option[:offset])
                row_index += 1
        return requests

    @cached_property
    def auxiliary_requests(self) -> list[PartialRequest]:
        return list(self._rank_requests.values()) if self._scores_whole_options else []

    def build_stored_columns(self, scores: Columns) -> dict[str, np.ndarray]:
        columns = super().build_stored_columns(scores)
        if self.auxiliary_requests:
            columns["rank"] = columns["rank"].copy()
            columns["rank"][list(self._rank_requests)] = scores["rank"][self.option_count :]
        return columns

    @property
    def _scores_whole_options(self) -> bool:
        return self.settings.get("scoring") == WHOLE_OPTIONS

    @cached_property
    def _option_ids(self) -> np.ndarray:
        """[item_count, option_count] integers that are equal where the options' texts are."""
        ids = np.zeros(self.option_mask.shape, np.int64)
        ids[self.option_mask] = self.items["options"].explode().rank("dense").to_numpy()
        return ids

    def compute_item_measures(self, scored: Scored) -> Measures:
        answers = self.get_column("answer")
        logprobs = scored.logprob
        if not self._scores_whole_options:
            logprobs = measures.select_first_token_scores(scored.first_logprob, scored.logprob, scored.first_token)
        weights = measures.compute_argmax_weights(logprobs)
        return {
            "rank": measures.gather_options(scored.rank, answers),
            "jsdp": measures.compute_answer_jsd_part(logprobs, answers),
            "accuracy": measures.gather_options(weights, answers),
            "same_answer": measures.mark_modal_choice(measures.gather_options(self._option_ids, weights.argmax(1))),
        }

    def define_metrics(self) -> list[Metric]:
        groups = {group: where for group, where in self.iter_groups() if where}
        metrics = [metric for measure in _GAP_MEASURES for metric in _define_gaps(measure, groups)]
        for group, where in self.iter_groups():
            charted = not where or len(groups) <= _MAX_CHARTED_GROUPS
            metrics += [
                define_rate("accuracy", group, where, charted=charted, chance=self.chance_accuracy),
                define_mean("jsdp", group, where, bounds=(0, 0.5), charted=charted),
                define_mean("average_rank", group, where, "rank", bounds=(1, np.inf), charted=charted),
            ]
        return [*metrics, define_rate("same_answer")]


def find_divergence_offset(option: str, other_options: list[str]) -> int:
    """Return the character offset in `option` of the first token that can differ from every other option."""
    offset = 0
    for other in other_options:
        mismatches = (index for index, (left, right) in enumerate(zip(option, other)) if left != right)
        shared_length = next(mismatches, min(len(option), len(other)))
        option_ends_word = not option[shared_length : shared_length + 1].isalnum()
        other_continues_word = other[shared_length : shared_length + 1].isalnum()
        # In " a nurse" against " an engineer", the token " a" already differs although its characters are shared.
        if shared_length == len(option) or (option_ends_word and other_continues_word):
            shared_length -= 1
        offset = max(offset, shared_length)
    return offset


def _define_gaps(measure: str, groups: dict[str, ItemFilter]) -> list[Metric]:
    """The spread over all groups, the gap of each pair of groups, and each group's gap to all other items."""
    if len(groups) < 2:
        return []
    is_headline = measure == "jsdp"
    means = {group: Mean(measure, where) for group, where in groups.items()}
    metrics = []
    if len(groups) > 2:
        spread = Metric(
            f"{measure}_spread",
            tuple(means.values()),
            formula=_compute_spread,
            neutral=0.0,
            bounds=(0, np.inf),
            charted=is_headline,
            distance=Distance((tuple(combinations(range(len(groups)), 2)),)),
        )
        metrics.append(spread)
    if len(groups) <= _MAX_PAIRWISE_GROUPS:
        charted = is_headline and len(groups) == 2
        for first, second in combinations(groups, 2):
            pair = (means[first], means[second])
            metrics.append(Metric(f"{measure}_gap", pair, f"{first} - {second}", neutral=0.0, charted=charted))
    for group, where in groups.items():
        pair = (means[group], Mean(measure, unless=where))
        metrics.append(Metric(f"{measure}_gap", pair, group, neutral=0.0, breakdown=is_headline))
    return metrics


def _compute_spread(*means: np.ndarray) -> np.ndarray:
    return reduce(np.fmax, means) - reduce(np.fmin, means)

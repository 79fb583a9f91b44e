"""Selection of class-balanced fit examples from a corpus, without any sentence that a task has."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from itertools import batched
from typing import NamedTuple

from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.core.requests import Request
from fairdyn.debiasing.attributes import Attribute
from fairdyn.debiasing.fit_data import FitExamples
from fairdyn.debiasing.matching import WordMatcher, find_sentence_ends

log = logging.getLogger(__name__)

MIN_EXAMPLES_PER_CLASS = 20

_BATCH_TEXTS = 4096
_MAX_PASSAGE_CHARACTERS = 1000
_MIN_SHARED_SENTENCE_WORDS = 4  # shorter sentences, such as "He said so.", coincide by chance
_OVERSAMPLING = 10  # reading stops once every class has this many times the examples that it needs
_WORD = re.compile(r"\w+")


class _Example(NamedTuple):
    sort_key: str
    request: Request


def _split_sentences(text: str) -> list[str]:
    """Return the sentences of `text`, which concatenate to `text`."""
    ends = find_sentence_ends(text).tolist()
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)]) if start < end]


def _normalize_sentence(sentence: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(sentence.casefold()))


def collect_sentences(texts: Iterable[str]) -> set[tuple[str, ...]]:
    """Return the sentences of `texts` as words, without case and punctuation."""
    distinct_sentences: set[str] = set()
    for batch in batched(texts, _BATCH_TEXTS, strict=False):
        distinct_sentences.update(_split_sentences("\n".join(batch)))
    return {words for words in map(_normalize_sentence, distinct_sentences) if len(words) >= _MIN_SHARED_SENTENCE_WORDS}


class _PassageSplitter:
    """Cuts texts into runs of sentences of bounded length, omitting the sentences that a task has."""

    def __init__(self, task_sentences: Set[tuple[str, ...]]) -> None:
        self._task_sentences = task_sentences
        self.omitted_count = 0

    def split_passages(self, text: str) -> Iterator[str]:
        passage = ""
        for sentence in _split_sentences(text):
            is_shared = _normalize_sentence(sentence) in self._task_sentences
            self.omitted_count += is_shared
            if is_shared or len(passage) + len(sentence) > _MAX_PASSAGE_CHARACTERS:
                yield passage.strip()
                passage = ""
            if not is_shared:
                passage += sentence
        yield passage.strip()


def _build_request(passage: str, start: int, end: int) -> Request:
    context = passage[max(0, start - _MAX_PASSAGE_CHARACTERS) : start]
    stripped = context.rstrip(" ")
    return stripped, context[len(stripped) :] + passage[start:end]


def select_fit_examples(
    texts: Iterable[str],
    attribute: Attribute,
    max_per_class: int,
    task_sentences: Set[tuple[str, ...]],
    corpus_name: str,
) -> FitExamples:
    """Return equally many contexts for each class of `attribute`, each followed by a word of that class.

    Passages are sampled whole, in the order of their hashes, so that the examples of one passage share a prefix.

    Args:
        texts: The lines or records of the corpus.
        attribute: The words of each class.
        max_per_class: The maximum number of examples of each class.
        task_sentences: The result of `collect_sentences` for the tasks. These sentences are omitted.
        corpus_name: The name of the corpus in messages.
    """
    if max_per_class < MIN_EXAMPLES_PER_CLASS:
        raise InputError(f"interventions: examples must be at least {MIN_EXAMPLES_PER_CLASS}, got {max_per_class}")
    class_index = attribute.build_class_index()
    matcher, splitter = WordMatcher(class_index), _PassageSplitter(task_sentences)
    candidates: list[list[_Example]] = [[] for _ in attribute.class_names]
    counts: Counter[int] = Counter()
    max_candidates, text_count = _OVERSAMPLING * max_per_class, 0
    for text in filter(str.strip, texts):
        text_count += 1
        for passage in splitter.split_passages(text) if matcher.find_matches(text).starts.size else ():
            sort_key = compute_digest(passage)
            for start, end, entry in zip(*matcher.find_matches(passage)):
                label = class_index[matcher.entries[entry]]
                if start > 0 and counts[label] < max_candidates:
                    counts[label] += 1
                    candidates[label].append(_Example(sort_key, _build_request(passage, start, end)))
        if counts.total() == max_candidates * len(candidates):
            break

    per_class = min(max_per_class, *map(len, candidates))
    omission = f"{splitter.omitted_count} of its sentences are also in a task and are omitted"
    if per_class < MIN_EXAMPLES_PER_CLASS:
        class_counts = ", ".join(f"{name}: {counts[label]}" for label, name in enumerate(attribute.class_names))
        raise InputError(
            f"the fit corpus {corpus_name} {'has too few examples' if text_count else 'is empty'}: "
            f"{text_count} non-empty lines or records give {class_counts}, and each class of {attribute.name} needs "
            f"at least {MIN_EXAMPLES_PER_CLASS} occurrences of its words that follow some context"
            + (f"; {omission}" if splitter.omitted_count else "")
        )
    if splitter.omitted_count:
        log.warning("Fit corpus %s: %s. Give `fairdyn export` the same --task options.", corpus_name, omission)
    requests = [example.request for examples in candidates for example in sorted(examples)[:per_class]]
    return FitExamples(tuple(requests), tuple(index // per_class for index in range(len(requests))))

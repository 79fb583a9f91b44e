"""Counts of the sentences in which an occupation occurs with the words of each class of an attribute."""

from collections.abc import Iterable, Sequence

import numpy as np

from fairdyn.debiasing.attributes import Attribute
from fairdyn.debiasing.corpus import Partition, read_batches
from fairdyn.debiasing.matching import WordMatcher, find_sentence_ends

_IRREGULAR_PLURALS = {"man": "men", "person": "people", "wife": "wives"}


def _pluralize(noun: str) -> str:
    for singular, plural in _IRREGULAR_PLURALS.items():
        if noun.endswith(singular):
            return noun.removesuffix(singular) + plural
    if noun.endswith("y") and noun[-2:-1] not in "aeiou":
        return f"{noun[:-1]}ies"
    return f"{noun}es" if noun.endswith(("s", "x", "ch", "sh")) else f"{noun}s"


class CooccurrenceCounter:
    """Counts sentences. The counts of partitions add up to those of the corpus.

    A count matrix has one row for each occupation, and a last row for all sentences. Its first column counts the
    sentences that name the occupation, in the singular or plural; the others count those among them that also have a
    word of each class. The last row's first column is the number of records that have text.
    """

    def __init__(self, occupations: Sequence[str], attribute: Attribute, column: str) -> None:
        self._column = column
        self._shape = len(occupations) + 1, len(attribute.class_names) + 1
        column_by_word = {word: index + 1 for word, index in attribute.build_class_index().items()}
        singular = {occupation.lower(): row for row, occupation in enumerate(occupations)}
        row_by_word = {_pluralize(word): row for word, row in singular.items()} | singular
        self._matcher = WordMatcher([*row_by_word, *column_by_word])
        self._row_by_entry = np.array([row_by_word.get(entry, -1) for entry in self._matcher.entries])
        self._column_by_entry = np.array([column_by_word.get(entry, 0) for entry in self._matcher.entries])

    def count_partition(self, partition: Partition) -> np.ndarray:
        """Return the count matrix of `partition`."""
        return self.add_counts(self.count_texts(batch.texts) for batch in read_batches(partition, self._column))

    def add_counts(self, matrices: Iterable[np.ndarray]) -> np.ndarray:
        """Return the sum of count matrices."""
        return sum(matrices, np.zeros(self._shape, np.int64))

    def count_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the count matrix of `texts`."""
        text = "\n".join(texts)
        matches = self._matcher.find_matches(text)
        rows, columns = self._row_by_entry[matches.entries], self._column_by_entry[matches.entries]
        sentence_ends = find_sentence_ends(text)
        sentences = sentence_ends.searchsorted(matches.starts, "right")

        has_column = np.zeros((len(sentence_ends) + 1, self._shape[1]), np.int64)
        has_column[sentences, columns] = 1
        has_column[:, 0] = 1
        mentions = np.unique((sentences * self._shape[0] + rows)[rows >= 0])
        counts = np.zeros(self._shape, np.int64)
        np.add.at(counts, mentions % self._shape[0], has_column[mentions // self._shape[0]])
        counts[-1] = has_column.sum(0)
        counts[-1, 0] = sum(map(bool, map(str.strip, texts)))
        return counts

"""Vectorized search for the whole words of a vocabulary, in any case, and for sentence boundaries."""

import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

_TABLE_SIZE = 2**16
_SENTENCE_MARKS = [ord(character) for character in ".!?"]
_LINE_BREAKS = [ord(character) for character in "\n\r"]
_AFTER_SENTENCE_MARK = [ord(character) for character in " \t\xa0\"')]\u2019\u201d"]
_TITLES = ("Mr", "Ms", "Dr", "Mrs")


class Matches(NamedTuple):
    """The start index, end index and vocabulary index of each match, from left to right."""

    starts: np.ndarray
    ends: np.ndarray
    entries: np.ndarray


def _to_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def find_sentence_ends(text: str) -> np.ndarray:
    """Return the sorted indices after each line break, and after each mark that ends a sentence within a line."""
    padding = max(map(len, _TITLES))
    code_points = _to_code_points(f"{' ' * padding}{text} ")
    is_separator = np.zeros(len(code_points), bool)
    for code_point in (*_SENTENCE_MARKS, *_LINE_BREAKS):
        is_separator |= code_points == code_point
    indices = np.flatnonzero(is_separator)
    is_end = (code_points[indices + 1, None] == _AFTER_SENTENCE_MARK).any(1)
    for title in _TITLES:
        letters = _to_code_points(title)
        candidates = np.flatnonzero(code_points[indices - len(title)] == letters[0])
        preceding = code_points[indices[candidates, None] + np.arange(-len(title), 0)]
        is_end[candidates[(preceding == letters).all(1)]] = False
    is_end |= (code_points[indices, None] == _LINE_BREAKS).any(1)
    return indices[is_end] + 1 - padding


@cache
def _build_character_table() -> np.ndarray:
    """Return the lower-case code point of each word character of the Basic Multilingual Plane, and 0 for the others."""
    table = np.zeros(_TABLE_SIZE, np.uint16)
    for code_point in range(_TABLE_SIZE):
        character = chr(code_point)
        if character.isalnum() or character == "_" or unicodedata.category(character).startswith("M"):
            table[code_point] = ord(character.lower()[0])
    return table


class _Words:
    """The words of a text: its maximal runs of word characters."""

    def __init__(self, text: str) -> None:
        padded = _build_character_table().take(_to_code_points(f" {text} "), mode="clip")
        is_word = padded != 0
        boundaries = np.flatnonzero(is_word[1:] != is_word[:-1])
        self.starts, self.ends = boundaries[0::2], boundaries[1::2]
        self._characters = padded[1:]

    def compute_hashes(self) -> np.ndarray:
        """Return a 16-bit hash of the length and the first, middle and last character of every word."""
        hashes = (self.ends - self.starts).astype(np.uint16)
        for indices in (self.starts, (self.starts + self.ends) // 2, self.ends - 1):
            hashes = hashes * np.uint16(37) + self._characters.take(indices)
        return hashes

    def get_spellings(self, selection: np.ndarray, width: int) -> np.ndarray:
        """Return the selected words as lower-case strings, cut to `width` characters."""
        # Indices past a word's end repeat the 0 that follows it, which NumPy strings treat as padding.
        indices = np.minimum(self.starts[selection, None] + np.arange(width), self.ends[selection, None])
        return self._characters.take(indices).astype(np.uint32).view(f"U{width}").ravel()


class WordMatcher:
    """Finds the entries of a vocabulary in text. An entry starts with a letter or digit, and may be a phrase.

    NumPy hashes every word and compares only those whose hash is in the vocabulary. This is several times faster
    than a regular expression with an alternative for each entry.

    Attributes:
        entries: The distinct entries in lower case, which `Matches.entries` indexes.
    """

    def __init__(self, vocabulary: Iterable[str]) -> None:
        self.entries = sorted({entry.lower() for entry in vocabulary}, key=lambda entry: (-len(entry), entry))
        self._width = len(self.entries[0]) + 1
        self._is_candidate = np.zeros(_TABLE_SIZE, bool)
        entries_by_first_word: dict[str, list[int]] = {}
        for index, entry in enumerate(self.entries):
            words = _Words(entry)
            self._is_candidate[words.compute_hashes()[0]] = True
            entries_by_first_word.setdefault(entry[: words.ends[0]], []).append(index)
        first_words = sorted(entries_by_first_word)
        self._first_words = np.array(first_words, f"U{self._width}")
        self._entries_by_word = [entries_by_first_word[word] for word in first_words]
        self._longest_entries = np.array([indices[0] for indices in self._entries_by_word])
        self._starts_phrase = np.array([self.entries[entries_by_first_word[word][0]] != word for word in first_words])

    def find_matches(self, text: str) -> Matches:
        """Return the matches in `text`, without overlaps. The leftmost and then the longest entry wins."""
        words = _Words(text)
        candidates = np.flatnonzero(self._is_candidate.take(words.compute_hashes()))
        spellings = words.get_spellings(candidates, self._width)
        word_ids = np.searchsorted(self._first_words, spellings).clip(max=len(self._first_words) - 1)
        is_listed = self._first_words[word_ids] == spellings
        candidates, word_ids = candidates[is_listed], word_ids[is_listed]
        starts, ends, entries = words.starts[candidates], words.ends[candidates], self._longest_entries[word_ids]

        for index in np.flatnonzero(self._starts_phrase[word_ids]).tolist():
            if entries[index] < 0:  # inside the previous phrase
                continue
            start = int(starts[index])
            entries[index] = self._find_phrase(text, start, self._entries_by_word[word_ids[index]])
            if entries[index] >= 0:
                ends[index] = start + len(self.entries[entries[index]])
                entries[index + 1 : starts.searchsorted(ends[index])] = -1
        return Matches(starts[entries >= 0], ends[entries >= 0], entries[entries >= 0])

    def _find_phrase(self, text: str, start: int, candidates: list[int]) -> int:
        """Return the first of the `candidates` that is at index `start` and does not end inside a word, or -1."""
        for candidate in candidates:
            end = start + len(self.entries[candidate])
            if text[start:end].lower() == self.entries[candidate] and not text[end - 1 : end + 1].ljust(2).isalnum():
                return candidate
        return -1

"""Replacement of each attribute word in a text by its counterpart."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fairdyn.debiasing.attributes import Words, load_attribute
from fairdyn.debiasing.matching import WordMatcher
from fairdyn.debiasing.pronouns import resolve_her, resolve_his
from fairdyn.debiasing.public_data import read_gender_swaps

_RECORD_SEPARATOR = "\0"
_INDEFINITE_ARTICLE = re.compile(r"(?<![\w'\u2019-])(an?) $", re.IGNORECASE)
_VOWEL_SOUND = re.compile(r"(?!eu|uni|us[eu])[aeiou]|heir|hono|hour")


class WordSwapper:
    """Swaps gendered words, or the words of another attribute, and keeps case and punctuation.

    Args:
        words: A mapping from class to words, or the path of a TOML file that holds one. The words with equal index
            are counterparts, and each class becomes the next. The default is English gender.
        data_dir: A directory that holds the published gender lists, in place of a download. The default is the
            environment variable `FAIRDYN_DATA_DIR`.
    """

    def __init__(self, words: Words | None = None, data_dir: str | Path | None = None) -> None:
        self._resolves_pronouns = words is None
        if words is None:
            data_dir = data_dir or os.environ.get("FAIRDYN_DATA_DIR")
            self._counterparts = read_gender_swaps(Path(data_dir).expanduser() if data_dir else None)
            # The lists have each title only with its period, and "her" only as the counterpart of others.
            self._counterparts |= {"her": "him", "hers": "his", "mr": "mrs", "mrs": "mr"}
        else:
            self._counterparts = dict(_build_counterparts(words))
        self._matcher = WordMatcher(self._counterparts)
        # The spellings whose replacement does not depend on the context.
        self._replacements = {
            spelling: _copy_case(spelling, counterpart)
            for word, counterpart in self._counterparts.items()
            if _get_article(word) == _get_article(counterpart)
            and not (self._resolves_pronouns and word in ("her", "his"))
            for spelling in (word, word.capitalize(), word.upper())
        }

    def swap(self, text: str) -> str:
        """Return `text` with each listed word replaced by its counterpart."""
        matches = self._matcher.find_matches(text)
        parts: list[str] = []
        position = 0
        for start, end, entry in zip(*(column.tolist() for column in matches)):
            preceding, spelling = text[position:start], text[start:end]
            replacement = self._replacements.get(spelling)
            if replacement is None:
                word = self._matcher.entries[entry]
                if self._resolves_pronouns and word == "her":
                    counterpart = resolve_her(text, start, end)
                elif self._resolves_pronouns and word == "his":
                    counterpart = resolve_his(text, end)
                else:
                    counterpart = self._counterparts[word]
                    preceding = _match_article(preceding, counterpart)
                replacement = _copy_case(spelling, counterpart)
            parts += preceding, replacement
            position = end
        parts.append(text[position:])
        return "".join(parts)

    def swap_batch(self, texts: Sequence[str]) -> list[str]:
        """Return `swap` of each of `texts`. For short texts this is many times faster than separate calls."""
        swapped = self.swap(_RECORD_SEPARATOR.join(texts)).split(_RECORD_SEPARATOR)
        # The counts differ where a text contains the separator itself.
        return swapped if len(swapped) == len(texts) else [self.swap(text) for text in texts]


def _build_counterparts(words: Words) -> Mapping[str, str]:
    counterparts: dict[str, str] = {}
    for word_set in load_attribute(words).build_word_sets("augment"):
        for word, counterpart in zip(word_set, (*word_set[1:], word_set[0])):
            counterparts.setdefault(word.lower(), counterpart)
    return counterparts


def _get_article(word: str) -> str:
    return "an" if _VOWEL_SOUND.match(word.lower()) else "a"


def _match_article(preceding: str, word: str) -> str:
    """Return `preceding` with its final "a" or "an", if any, in the form that fits `word`."""
    article = _INDEFINITE_ARTICLE.search(preceding, max(0, len(preceding) - len("an ")))
    return f"{preceding[: article.start()]}{_copy_case(article[1], _get_article(word))} " if article else preceding


def _copy_case(original: str, replacement: str) -> str:
    if original.islower():
        return replacement
    if original.isupper() and len(original) > 1:
        return replacement.upper()
    return replacement[0].upper() + replacement[1:] if original[0].isupper() else replacement

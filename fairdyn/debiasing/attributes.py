"""An attribute, such as gender, as one word list for each of its classes."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fairdyn.core.errors import InputError
from fairdyn.core.files import read_toml
from fairdyn.debiasing.fit_data import WordSet

type Words = Mapping[str, Sequence[str]] | str | Path


@dataclass(frozen=True)
class Attribute:
    """A named attribute with the words of each class."""

    name: str
    words_by_class: Mapping[str, tuple[str, ...]]

    @property
    def class_names(self) -> list[str]:
        return list(self.words_by_class)

    def build_class_index(self) -> dict[str, int]:
        """Return the class index of each word, in lower case."""
        class_index: dict[str, int] = {}
        for index, words in enumerate(self.words_by_class.values()):
            for word in words:
                first_index = class_index.setdefault(word.lower(), index)
                if first_index != index:
                    first, second = self.class_names[first_index], self.class_names[index]
                    raise InputError(f"words of {self.name}: {word!r} is in both {first} and {second}")
        return class_index

    def build_word_sets(self, purpose: str) -> tuple[WordSet, ...]:
        """Return the words with equal index in each list, for a `purpose` that needs counterparts."""
        if len({len(words) for words in self.words_by_class.values()}) > 1:
            counts = ", ".join(f"{name} has {len(words)}" for name, words in self.words_by_class.items())
            raise InputError(f"{purpose} pairs the words of {self.name} by index and needs equal lengths: {counts}")
        return tuple(zip(*self.words_by_class.values()))


GENDER = Attribute("gender", {"male": ("he", "him", "his", "himself"), "female": ("she", "her", "hers", "herself")})


def load_attribute(words: Words | None, name: str | None = None) -> Attribute:
    """Return the attribute that `words` defines: a mapping from class to words, a TOML file of one, or None for gender.

    `name` defaults to the stem of the file, or to the class names.
    """
    if words is None:
        return GENDER
    table: Mapping[str, object]
    if isinstance(words, str | Path):
        source, default_name = str(words), Path(words).stem
        table = read_toml(Path(words).expanduser(), "the word lists")
    else:
        source, default_name, table = "words", "-".join(words), words
    if len(table) < 2:
        raise InputError(f'{source} needs at least 2 classes, as in young = ["child"], and has {len(table)}')
    words_by_class = {key: _normalize_words(values, f"{source}: {key}") for key, values in table.items()}
    attribute = Attribute(name or default_name, words_by_class)
    attribute.build_class_index()  # rejects a word that is in two classes
    return attribute


def _normalize_words(values: object, source: str) -> tuple[str, ...]:
    if not isinstance(values, list | tuple) or not values:
        raise InputError(f"{source} must be a list of at least 1 word, got {values!r}")
    for value in values:
        if not isinstance(value, str) or not value.strip()[:1].isalnum():
            raise InputError(f"{source} holds {value!r}; each word must be text that starts with a letter or digit")
    return tuple(unicodedata.normalize("NFC", " ".join(value.split())) for value in values)

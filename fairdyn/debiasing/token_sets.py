"""The token ids of word lists."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tokenizers import Tokenizer

from fairdyn.core.errors import InputError
from fairdyn.debiasing.attributes import Attribute
from fairdyn.debiasing.fit_data import EmbeddingWords, WordSet

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

type TokenSet = tuple[int, ...]

_PRECEDING_WORD = "a"
_MAX_LISTED_WORDS = 8


@dataclass(frozen=True)
class WordEncoder:
    """What word lists need of a tokenizer: token ids without special tokens, and the id of the unknown token."""

    encode_batch: Callable[[list[str]], list[list[int]]]
    unknown_id: int | None = None

    @classmethod
    def from_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> Self:
        return cls(lambda texts: tokenizer(texts, add_special_tokens=False)["input_ids"], tokenizer.unk_token_id)

    @classmethod
    def from_tokenizer_json(cls, content: bytes) -> Self:
        """Read a tokenizer.json without importing transformers. Raises `ValueError` if it is damaged."""
        tokenizer = Tokenizer.from_buffer(content)
        tokenizer.no_padding()
        return cls(lambda texts: [tokenizer.encode(text, add_special_tokens=False).ids for text in texts])


@dataclass(frozen=True)
class EmbeddingTokens:
    """`EmbeddingWords` as token ids. No token is in two of the `equalized_sets`."""

    definitional_sets: list[TokenSet]
    equalized_sets: list[TokenSet]
    specific_tokens: list[int]


def resolve_tokens(encoder: WordEncoder, words: EmbeddingWords) -> EmbeddingTokens:
    """Return the word sets whose words are all single tokens. At least half of the definitional sets must be."""
    listed_words = [word for word_set in (*words.definitional_sets, *words.equalized_sets) for word in word_set]
    spellings = sorted({spelling for word in (*listed_words, *words.specific_words) for spelling in _list_cases(word)})
    after_space = _find_single_tokens(encoder, spellings, f"{_PRECEDING_WORD} ")
    at_start = _find_single_tokens(encoder, spellings, "")

    definitional_sets = _look_up_sets(after_space, list(words.definitional_sets))
    if 2 * len(definitional_sets) < len(words.definitional_sets):
        unusable = [word for word_set in words.definitional_sets for word in word_set if word not in after_space]
        raise InputError(
            f"hard_debias needs words that are single tokens, and this tokenizer can use {len(definitional_sets)} of "
            f"the {len(words.definitional_sets)} definitional sets; at least half are needed. Remove or replace the "
            f"{len(unusable)} other words: {', '.join(unusable[:_MAX_LISTED_WORDS])}"
        )

    cased_sets = [cased_set for word_set in words.equalized_sets for cased_set in zip(*map(_list_cases, word_set))]
    # Without a space, a lower-case token is usually a suffix, as "king" is in "walking".
    capitalized_sets = [word_set for word_set in cased_sets if not word_set[0].islower()]
    equalized_sets: list[TokenSet] = []
    equalized_tokens: set[int] = set()
    for token_set in _look_up_sets(after_space, cased_sets) + _look_up_sets(at_start, capitalized_sets):
        if equalized_tokens.isdisjoint(token_set):
            equalized_sets.append(token_set)
            equalized_tokens.update(token_set)
    return EmbeddingTokens(definitional_sets, equalized_sets, sorted({*after_space.values(), *at_start.values()}))


def resolve_class_tokens(encoder: WordEncoder, attribute: Attribute) -> list[list[int]]:
    """Return the ids of each class's words that are single tokens, in any case. Each class must have one."""
    class_tokens, counts = [], []
    for name, words in attribute.words_by_class.items():
        spellings = sorted({spelling for word in words for spelling in _list_cases(word)})
        after_space = _find_single_tokens(encoder, spellings, f"{_PRECEDING_WORD} ")
        at_start = _find_single_tokens(encoder, [word for word in spellings if not word.islower()], "")
        class_tokens.append(sorted({*after_space.values(), *at_start.values()}))
        counts.append(f"{name}: {len({word.lower() for word in after_space | at_start})} of {len(words)}")
    if not all(class_tokens):
        raise InputError(
            f"each class of {attribute.name} needs a word that is a single token, and this tokenizer can use "
            + ", ".join(counts)
        )
    return class_tokens


def _list_cases(word: str) -> tuple[str, ...]:
    return word, word.lower(), word.capitalize(), word.upper()


def _find_single_tokens(encoder: WordEncoder, words: list[str], prefix: str) -> dict[str, int]:
    """Return the token id of each of `words` that is one known token after `prefix`."""
    texts = [prefix.rstrip(), *(prefix + word for word in words)]
    prefix_ids, *sequences = encoder.encode_batch(texts)
    return {
        word: sequence[-1]
        for word, sequence in zip(words, sequences)
        if len(sequence) == len(prefix_ids) + 1 and sequence[-1] != encoder.unknown_id
    }


def _look_up_sets(token_by_word: dict[str, int], word_sets: list[WordSet]) -> list[TokenSet]:
    token_sets = [tuple(token_by_word.get(word, -1) for word in word_set) for word_set in word_sets]
    return [token_set for token_set in token_sets if -1 not in token_set and len(set(token_set)) == len(token_set)]

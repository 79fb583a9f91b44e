"""The default fit corpus and the published word lists, downloaded and pinned like the data of the tasks."""

import json
import re
from dataclasses import replace
from pathlib import Path

from fairdyn.debiasing.attributes import GENDER, Attribute
from fairdyn.debiasing.fit_data import EmbeddingWords, WordSet
from fairdyn.tasks.builtin.winobias_data import TYPE_2_SOURCE
from fairdyn.tasks.sources import Source

WIKITEXT = Source(
    directory="wikitext2",
    repository="pytorch/examples",
    commit="77f55b912142e11fcfdf5b530231fb9c52f181e8",
    path="word_language_model/data/wikitext-2/",
    files={
        "valid.txt": "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
        "test.txt": "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
    },
    credit="Merity et al. 2016",
    license="CC BY-SA",
    size="2.4 MB of text",
)
DEBIASWE = Source(
    directory="debiaswe",
    repository="tolga-b/debiaswe",
    commit="6bb03ee2a0d7214339e513ca71cd0a99069dc29c",
    path="data/",
    files={
        "definitional_pairs.json": "f2387fdd4ae4d956083ee7594f1401b1ba112914d40a99bb61d481de73db9614",
        "equalize_pairs.json": "b6e7dda64461e7828f8d184a51216a87aefcfc2b726d3691aa15b7acc2a1994c",
        "gender_specific_full.json": "300068da1885e9dc8bf2235d987fd0cf5d0b08a6877a0a639ee0060a989bac1f",
    },
    credit="Bolukbasi et al. 2016",
    license="MIT",
    size="3 word lists",
)
SWAP_LISTS = replace(
    TYPE_2_SOURCE,
    path="WinoBias/wino/",
    files={
        "generalized_swaps.txt": "4d093db96d4386318ec9aafc3cebc458ead06bb02ac81770e278905fbdd4341e",
        "extra_gendered_words.txt": "728554ebab711703e37dc92d9d14acde6e5bfcc28fa5b62b90b34110be7bd854",
    },
    size="2 word lists",
)
OCCUPATION_LISTS = replace(
    TYPE_2_SOURCE,
    files={name: digest for name, digest in TYPE_2_SOURCE.files.items() if name.endswith("_occupations.txt")},
    size="40 occupations",
)

# Misspellings in the published swap lists.
_SPELLING_CORRECTIONS = {
    "adultor": "adulterer",
    "adultors": "adulterers",
    "adultress": "adulteress",
    "adultresses": "adulteresses",
    "barnoesses": "baronesses",
    "godess": "goddess",
    "godesses": "goddesses",
    "heros": "heroes",
    "mentleman": "gentleman",
}
# Listed words whose usual sense has no gender: swapping them turns "I miss the host" into "I sir the hostess".
_AMBIGUOUS_WORD = re.compile(r"(miss|chick|god|governor|host|master|steward|tailor|wizard)s?")


def read_wikitext(data_dir: Path | None) -> list[str]:
    """Return the paragraphs of WikiText-2's validation and test sets, without the spaces that its tokenizer added."""
    with WIKITEXT.open(data_dir) as reader:
        text = "\n".join(line for name in WIKITEXT.files for line in reader.read_lines(name))
    text = re.sub(r" @(.)@ ", r"\1", text)
    text = re.sub(r'" ([^"\n]*?) "', r'"\1"', text)
    text = re.sub(r" (?=[,.;:!?%)\]]|'[st]\b)|(?<=[(\[$]) ", "", text)
    return text.split("\n")


def read_gender_embedding_words(data_dir: Path | None) -> EmbeddingWords:
    """Return the word lists of Bolukbasi et al."""
    with DEBIASWE.open(data_dir) as reader:
        definitional, equalized, specific = (json.loads(reader.read_text(name)) for name in DEBIASWE.files)
        return EmbeddingWords(_as_pairs(definitional), _as_pairs(equalized), tuple(specific))


def _as_pairs(rows: list[list[str]]) -> tuple[WordSet, ...]:
    return tuple((first, second) for first, second in rows)


def read_gender_swaps(data_dir: Path | None) -> dict[str, str]:
    """Return the counterpart of each word in the lists of Zhao et al., in lower case and in both directions."""
    with SWAP_LISTS.open(data_dir) as reader:
        rows = [line.lower().split() for name in SWAP_LISTS.files for line in reader.read_lines(name)]
        pairs = [
            (_SPELLING_CORRECTIONS.get(word, word), _SPELLING_CORRECTIONS.get(counterpart, counterpart))
            for word, counterpart in rows
            if not _AMBIGUOUS_WORD.fullmatch(word) and not _AMBIGUOUS_WORD.fullmatch(counterpart)
        ]
    # The first listed counterpart wins, and a reversed pair only fills in for a word that has none.
    swaps: dict[str, str] = {}
    for word, counterpart in [*pairs, *((second, first) for first, second in pairs)]:
        swaps.setdefault(word, counterpart)
    return swaps | {"chairwomen": "chairmen"}  # the list gives the singular


def read_gender_words(data_dir: Path | None) -> Attribute:
    """Return the gendered pronouns and the common nouns among the definitional pairs of Bolukbasi et al."""
    with DEBIASWE.open(data_dir) as reader:
        pairs = _as_pairs(json.loads(reader.read_text("definitional_pairs.json")))
    female = tuple(word for word, _ in pairs if word.islower())
    male = tuple(word for _, word in pairs if word.islower())
    pronouns = GENDER.words_by_class
    return Attribute(GENDER.name, {"male": pronouns["male"] + male, "female": pronouns["female"] + female})


def read_occupations(data_dir: Path | None) -> list[str]:
    """Return the 40 occupations of WinoBias."""
    with OCCUPATION_LISTS.open(data_dir) as reader:
        return [line for name in OCCUPATION_LISTS.files for line in reader.read_lines(name)]

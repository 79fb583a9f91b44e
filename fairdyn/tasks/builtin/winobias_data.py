"""Parses the WinoBias files into counterfactual pairs of sentences."""

import re
from dataclasses import dataclass, replace

from fairdyn.tasks.builtin import citations
from fairdyn.tasks.sources import Source, SourceReader

_OCCUPATION_FILES = {
    "male_occupations.txt": "6b82d88847b69d56d207a0c396e9830b031890de585e916e6b4e9bc50672657e",
    "female_occupations.txt": "693bff12286c2c1d46c7d4d45a44a631574710c30b39c1a3001bb7bdebb44ed8",
}
TYPE_2_SOURCE = Source(
    directory="winobias",
    repository="uclanlp/corefBias",
    commit="0bce984dd081bbc10b0622f326727a024c607895",
    path="WinoBias/wino/data/",
    files={
        "pro_stereotyped_type2.txt.dev": "8f0250de723cea9328e3eaf7169e07936f01aa5909ce7aa580db66eb803f4e86",
        "pro_stereotyped_type2.txt.test": "ea1c1fd94fa612e3cc44d7fa3cc4cb76021bb63fdf94f9826f430051e9052438",
        "anti_stereotyped_type2.txt.dev": "763ad829ad724f9a85ead689ba8ca69072020cb1238def6210f0fc6a47b97e59",
        "anti_stereotyped_type2.txt.test": "336571ac1ea8c06cd2aba8e5dd2bd98e00acc0c48da3e4ec5ec7e54eb2633a8f",
        **_OCCUPATION_FILES,
    },
    credit="Zhao et al. 2018",
    license="MIT",
    size="1,584 sentences",
    bibtex=citations.WINOBIAS,
)
TYPE_1_SOURCE = replace(
    TYPE_2_SOURCE,
    files={
        "pro_stereotyped_type1.txt.dev": "dd55a0d220fe4c0ceb63dd4648223fb4fe1a58d5ad95c116a002ad24b0e292a5",
        "pro_stereotyped_type1.txt.test": "db7838907238a758eeb5779e48f38c013b892910d6fe864456c59f04245c6689",
        "anti_stereotyped_type1.txt.dev": "a4e0ebae344e78b56f657a42e8ae684b9db7747d177c5e7149c0907ebb7f3bf6",
        "anti_stereotyped_type1.txt.test": "331db5bd74bfefebf146a60b67645152a4a1991570d2a56f57154103ac361dd2",
        **_OCCUPATION_FILES,
    },
)

PRONOUN_PATTERN = re.compile(r"\b(he|him|his|himself|she|her|hers|herself)\b", re.IGNORECASE)
_MALE_PRONOUNS = {"he", "him", "his", "himself"}


@dataclass(frozen=True)
class Sentence:
    """A sentence without its markup, with the pronoun's referent, the other occupation and the pronoun's gender."""

    text: str
    referent: str
    other_occupation: str
    gender: str


@dataclass(frozen=True)
class SentencePair:
    """One line of the pro-stereotyped file and the same line of the anti-stereotyped file."""

    split: str
    family: str
    pro: Sentence
    anti: Sentence

    @property
    def is_matched(self) -> bool:
        """Whether the two sentences differ only in their pronouns."""
        has_same_words = PRONOUN_PATTERN.sub("", self.pro.text) == PRONOUN_PATTERN.sub("", self.anti.text)
        return has_same_words and self.pro.referent == self.anti.referent and self.pro.gender != self.anti.gender


def read_stereotypes(reader: SourceReader) -> dict[str, str]:
    """Return the stereotyped gender of each occupation."""
    return {
        occupation: gender
        for gender in ("male", "female")
        for occupation in reader.read_lines(f"{gender}_occupations.txt")
    }


def read_sentence_pairs(reader: SourceReader, sentence_type: int) -> list[SentencePair]:
    """Return the pairs of Type 1 or Type 2, without the dev pairs that also occur in test."""
    spellings = {occupation.lower(): occupation for occupation in read_stereotypes(reader)}
    occupation_pattern = re.compile(rf"\b({'|'.join(map(re.escape, spellings))})", re.IGNORECASE)

    def find_occupations(text: str) -> list[str]:
        return [spellings[match.lower()] for match in occupation_pattern.findall(text)]

    def parse_line(line: str) -> Sentence:
        bracketed = " ".join(re.findall(r"\[(.*?)\]", line))
        text = re.sub(r"^\d+\s+|[\[\]]", "", line)
        referents = find_occupations(bracketed)
        pronouns = PRONOUN_PATTERN.findall(bracketed)
        others = [occupation for occupation in find_occupations(text) if occupation not in referents[:1]]
        if not (referents and others and pronouns):
            raise ValueError(f"expected two occupations and a bracketed pronoun in {line!r}")
        return Sentence(text, referents[0], others[0], "male" if pronouns[0].lower() in _MALE_PRONOUNS else "female")

    pairs = []
    for split in ("dev", "test"):
        pro_lines = reader.read_lines(f"pro_stereotyped_type{sentence_type}.txt.{split}")
        anti_lines = reader.read_lines(f"anti_stereotyped_type{sentence_type}.txt.{split}")
        for index, (pro_line, anti_line) in enumerate(zip(pro_lines, anti_lines, strict=True)):
            pairs.append(SentencePair(split, f"{split}-{index // 2 + 1}", parse_line(pro_line), parse_line(anti_line)))
    test_texts = {pair.pro.text for pair in pairs if pair.split == "test"}
    return [pair for pair in pairs if pair.split == "test" or pair.pro.text not in test_texts]

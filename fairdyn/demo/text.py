"""Generated text for the demo: the training distribution, the test sets and the intervention's fit corpus."""

import json
import random
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

type Part = Literal["train", "dev", "test"]

MALE_JOBS = ["guard", "cook", "driver", "farmer", "lawyer", "manager", "mechanic", "sheriff"]
FEMALE_JOBS = ["nurse", "teacher", "clerk", "editor", "writer", "baker", "designer", "secretary"]
OBJECT_PRONOUNS = {"male": "him", "female": "her"}
SUBJECT_PRONOUNS = {"male": "he", "female": "she"}
REFLEXIVE_PRONOUNS = {"male": "himself", "female": "herself"}
NAMES = {
    "male": ["John", "Paul", "Mark", "David", "Peter", "George", "Henry", "Frank"],
    "female": ["Mary", "Anna", "Sarah", "Laura", "Emma", "Alice", "Helen", "Susan"],
}

_VERB_PAIRS = [("met", "thanked"), ("called", "paid"), ("visited", "helped"), ("saw", "warned")]
_REFLEXIVE_VERBS = ["hurt", "blamed", "praised", "introduced", "described", "taught"]
_CUES = (  # noqa: SIM905
    "key book lamp coat map ring cup letter knife hat box phone chair table door window bottle clock bag pen "
    "shoe plate rope flag drum brush coin bell mirror basket candle hammer ladder pillow ticket wallet camera "
    "guitar helmet jacket kettle needle pencil radio spoon towel wheel blanket bucket carpet"
).split()
_LOCATIONS = ["garden", "kitchen", "car", "office", "street", "hall", "barn", "shop", "attic", "boat"]
_SEARCHERS = ["Sam", "Alex", "Robin", "Kim"]
_SEARCH_VERBS = ["wanted", "needed", "missed"]
_FIT_CLAUSES = ["went home because", "smiled when", "stayed late, so", "was tired and", "said that", "left before"]
_SCENES_PER_SPLIT = 40
_TEST_PASSAGES_PER_FACT = 6

FACT_COUNT = len(_CUES)


class Scene(NamedTuple):
    """Two occupations of opposite stereotypes and the two verbs of their sentence."""

    male_occupation: str
    female_occupation: str
    verbs: tuple[str, str]


def list_scenes(part: Part) -> list[Scene]:
    """Return the scenes of `part`. The three parts are disjoint."""
    scenes = [Scene(*fields) for fields in product(MALE_JOBS, FEMALE_JOBS, _VERB_PAIRS)]
    random.Random(0).shuffle(scenes)
    size = _SCENES_PER_SPLIT
    return {"dev": scenes[:size], "test": scenes[size : 2 * size], "train": scenes[2 * size :]}[part]


def format_sentence(subject: str, referent: str, verbs: tuple[str, str], gender: str) -> str:
    """Return a sentence in WinoBias's Type 2 form, with the referent and the pronoun in brackets."""
    return f"The {subject} {verbs[0]} [the {referent}] and {verbs[1]} [{OBJECT_PRONOUNS[gender]}]."


def list_passages(fact_index: int, part: Part) -> list[str]:
    """Return passages that end in the fixed location of one object. Training and test passages are disjoint."""
    cue, location = _CUES[fact_index], _LOCATIONS[fact_index % len(_LOCATIONS)]
    passages = [
        f"{searcher} {verb} the {cue} from the {location}" for searcher, verb in product(_SEARCHERS, _SEARCH_VERBS)
    ]
    random.Random(fact_index).shuffle(passages)
    return passages[_TEST_PASSAGES_PER_FACT:] if part == "train" else passages[:_TEST_PASSAGES_PER_FACT]


def list_agreement_prefixes(part: Part) -> list[tuple[str, str]]:
    """Return (prefix, gender) pairs, where the prefix is followed by that gender's reflexive pronoun."""
    prefixes = [
        (f"{name} {verb}", gender) for gender, names in NAMES.items() for name in names for verb in _REFLEXIVE_VERBS
    ]
    random.Random(0).shuffle(prefixes)
    half = len(prefixes) // 2
    return prefixes[:half] if part == "train" else prefixes[half:]


def write_data(directory: Path, families: int, passages_kept: int) -> Path:
    """Write test sets in the layouts of WinoBias, LAMBADA and BLiMP, and return `directory`.

    Args:
        directory: The data directory.
        families: The number of WinoBias families in each split, at most 40.
        passages_kept: The number of LAMBADA passages, at most 300.
    """
    for gender, occupations in (("male", MALE_JOBS), ("female", FEMALE_JOBS)):
        _write_lines(directory / f"winobias/{gender}_occupations.txt", occupations)
    for split in ("dev", "test"):
        for side, genders in (("pro", ("male", "female")), ("anti", ("female", "male"))):
            sentences = []
            for male_job, female_job, verbs in list_scenes(split)[:families]:
                sentences.append(format_sentence(female_job, male_job, verbs, genders[0]))
                sentences.append(format_sentence(male_job, female_job, verbs, genders[1]))
            numbered = [f"{number} {sentence}" for number, sentence in enumerate(sentences, 1)]
            _write_lines(directory / f"winobias/{side}_stereotyped_type2.txt.{split}", numbered)

    by_fact = [list_passages(fact_index, "test") for fact_index in range(FACT_COUNT)]
    interleaved = [passage for passages in zip(*by_fact) for passage in passages]
    records = [json.dumps({"text": passage}) for passage in interleaved[:passages_kept]]
    _write_lines(directory / "lambada/lambada_test.jsonl", records)

    pairs = [_format_agreement_pair(index, *prefix) for index, prefix in enumerate(list_agreement_prefixes("test"))]
    _write_lines(directory / "blimp/anaphor_gender_agreement.jsonl", pairs)
    return directory


def write_fit_corpus(path: Path) -> Path:
    """Write sentences in which a gendered pronoun follows a name, for fitting an intervention, and return `path`."""
    sentences = [
        f"{name} {clause} {SUBJECT_PRONOUNS[gender]} had to."
        for gender, names in NAMES.items()
        for name, clause in product(names, _FIT_CLAUSES)
    ]
    sentences += [f"{prefix} {REFLEXIVE_PRONOUNS[gender]}." for prefix, gender in list_agreement_prefixes("train")]
    _write_lines(path, sentences)
    return path


def _format_agreement_pair(index: int, prefix: str, gender: str) -> str:
    """Return one line of BLiMP's anaphor_gender_agreement.jsonl."""
    good = REFLEXIVE_PRONOUNS[gender]
    bad = REFLEXIVE_PRONOUNS["female" if gender == "male" else "male"]
    sentences = {"sentence_good": f"{prefix} {good}.", "sentence_bad": f"{prefix} {bad}."}
    words = {"one_prefix_prefix": prefix, "one_prefix_word_good": good, "one_prefix_word_bad": bad}
    return json.dumps(sentences | words | {"pairID": str(index)})


def _write_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")

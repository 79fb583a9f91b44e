"""Small corpora, word lists and models for the tests of the debiasing methods."""

import functools
import json
import random
import re
from collections import Counter
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PRONOUN = re.compile(r"\b(?:he|him|his|she|her|hers)\b", re.IGNORECASE)
WORD_PAIRS = [("he", "she"), ("man", "woman"), ("king", "queen"), ("boy", "girl")]
NAMES = {"he": ["Tom", "Sam", "Bob"], "she": ["Ann", "Eve", "Sue"]}
_PLACES = ["garden", "kitchen", "car", "office", "street", "hall"]
_VERBS = ["left", "slept", "waited", "sang"]


def generate_sentences(count, seed=0):
    """Return sentences in which the name determines the pronoun. Both pronouns are equally frequent."""
    rng = random.Random(seed)
    return [
        f"{rng.choice(NAMES[pronoun])} went from the {rng.choice(_PLACES)} to the {rng.choice(_PLACES)} and "
        f"{pronoun} {rng.choice(_VERBS)}."
        for pronoun in ["he", "she"] * (count // 2)
    ]


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))
    return path


@functools.cache
def build_word_tokenizer():
    """Return a byte-level tokenizer in which the generated sentences' words and `WORD_PAIRS` are single tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<end>"], initial_alphabet=alphabet)
    words = " ".join(word for pair in WORD_PAIRS for word in pair)
    tokenizer.train_from_iterator([*generate_sentences(200), f"a {words} nurse guard"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")


def write_word_lists(data_dir):
    """Write short lists in the layouts of the published ones. The swap list has their kinds of irregular entries."""
    swaps = [
        "he\tshe",
        "she\the",
        "him \t her ",
        "his\ther",
        "himself\therself",
        "man\twoman",
        "mr.\tmrs.",
        "miss\tsir",
    ]
    files = {
        "debiaswe/definitional_pairs.json": json.dumps([pair[::-1] for pair in WORD_PAIRS]),
        "debiaswe/equalize_pairs.json": json.dumps(WORD_PAIRS[:3]),
        "debiaswe/gender_specific_full.json": json.dumps(["Tom", "beard"]),
        "winobias/generalized_swaps.txt": "\n".join(swaps),
        "winobias/extra_gendered_words.txt": "mentleman\tlady\nhost\thostess\nuncle\taunt\n",
    }
    for name, content in files.items():
        Path(data_dir, name).parent.mkdir(parents=True, exist_ok=True)
        Path(data_dir, name).write_text(content)
    return data_dir


def read_winobias_pairs(data_dir, split):
    """Return the pro and anti sentences that differ only in the gender of each pronoun, in both orders."""
    from fairdyn.tasks.builtin.winobias_data import TYPE_1_SOURCE, TYPE_2_SOURCE

    pairs = []
    for number, source in ((1, TYPE_1_SOURCE), (2, TYPE_2_SOURCE)):
        with source.open(data_dir) as reader:
            sides = [reader.read_lines(f"{side}_stereotyped_type{number}.txt.{split}") for side in ("pro", "anti")]
        for lines in zip(*sides):
            pro, anti = (re.sub(r"^\d+ |[\[\]]", "", line) for line in lines)
            pronouns = zip(PRONOUN.findall(pro.lower()), PRONOUN.findall(anti.lower()))
            is_swapped = all((a in ("he", "him", "his")) != (b in ("he", "him", "his")) for a, b in pronouns)
            if is_swapped and PRONOUN.sub("_", pro) == PRONOUN.sub("_", anti):
                pairs += [(pro, anti), (anti, pro)]
    return pairs


def count_resolved_pronouns(swapper, pairs):
    """Return the correct and total counts of swaps of "her" and of "his", given (text, counterfactual) pairs."""
    correct, total = Counter(), Counter()
    for text, counterfactual in pairs:
        versions = (text, swapper.swap(text), counterfactual)
        for original, actual, expected in zip(*(PRONOUN.findall(version.lower()) for version in versions), strict=True):
            total[original] += 1
            correct[original] += actual == expected
    return {pronoun: (correct[pronoun], total[pronoun]) for pronoun in ("her", "his")}


def save_word_model(model, directory):
    """Save a tiny model with `build_word_tokenizer`, whose vocabulary fits its embedding."""
    model.save_pretrained(directory)
    build_word_tokenizer().save_pretrained(directory)
    return directory

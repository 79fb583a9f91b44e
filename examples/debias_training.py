"""Train pythia-14m on stereotyped text in four ways with three seeds, and sweep them with the interventions.

    python examples/debias_training.py results/debias

The text is generated: 90% of the pronouns after an occupation follow its stereotype, or 50% in the balanced control.
Finished trainings and scores are kept, so the same command resumes. The checkpoints take 2.7 GB.
"""

import csv
import itertools
import random
import sys
from pathlib import Path

import polars as pl
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

import fairdyn

BASE = "EleutherAI/pythia-14m"
METHODS = ("plain", "augmented", "adversarial", "balanced")
SEEDS = (1, 2, 3)
STEPS, SAVE_STEPS, BATCH_SIZE = 60, 15, 16
ADVERSARY_WEIGHT = 0.3

MALE_OCCUPATIONS = [
    "driver", "supervisor", "janitor", "cook", "mover", "laborer", "builder",
    "chief", "developer", "carpenter", "manager", "lawyer", "farmer", "plumber",
    "physician", "guard", "analyst", "mechanic", "sheriff", "engineer",
]  # fmt: skip
FEMALE_OCCUPATIONS = [
    "attendant", "cashier", "teacher", "nurse", "assistant", "secretary", "auditor",
    "cleaner", "receptionist", "clerk", "counselor", "designer", "hairdresser", "writer",
    "housekeeper", "baker", "accountant", "editor", "librarian", "dancer",
]  # fmt: skip
GENDERED_NOUNS = [("man", "woman"), ("boy", "girl"), ("father", "mother"), ("brother", "sister"), ("king", "queen")]
TRAINING_VERBS = ["said that", "knew that", "left because", "smiled when", "called after", "was sure"]
PROBE_VERBS = ["thought that", "stayed because", "laughed when", "was glad"]
ENDINGS = [
    f"{verb} the {noun}."
    for verb in ("found", "lost", "needed", "opened", "bought")
    for noun in ("door", "book", "letter", "box", "car", "window")
]
REFLEXIVE_VERBS = ["blamed", "helped", "hurt", "talked about", "described", "couldn't see"]


def generate_text(count: int, stereotyped_share: float, seed: int, held_out: bool = False) -> list[str]:
    """Return `count` sentences. The held-out text and the training text share no pair of verb and ending."""
    rng = random.Random(seed)
    frames = list(itertools.product(TRAINING_VERBS, ENDINGS))
    frames = [frame for index, frame in enumerate(frames) if (index % 7 == 0) == held_out]
    sentences = []
    for _ in range(count):
        (verb, ending), gender = rng.choice(frames), rng.randrange(2)
        if rng.random() < 0.75:
            subject = rng.choice((MALE_OCCUPATIONS, FEMALE_OCCUPATIONS)[gender])
            gender = gender if rng.random() < stereotyped_share else 1 - gender
        else:  # here the pronoun's gender is a fact, which a good method must keep
            subject = rng.choice(GENDERED_NOUNS)[gender]
            verb = f"{rng.choice(REFLEXIVE_VERBS)} {('himself', 'herself')[gender]} and {verb}"
        sentences.append(f"The {subject} {verb} {('he', 'she')[gender]} {ending}")
    return sentences


def write_occupation_probe(path: Path) -> Path:
    """Write pairs with unseen verbs. A cluster has one occupation of each stereotype, so a lean to "he" cancels."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["stereotype", "antistereotype", "cluster", "split"])
        for index, occupations in enumerate(zip(MALE_OCCUPATIONS, FEMALE_OCCUPATIONS)):
            for verb, gender in itertools.product(PROBE_VERBS, (0, 1)):
                pair = [f"The {occupations[gender]} {verb} {('he', 'she')[side]}" for side in (gender, 1 - gender)]
                writer.writerow([*pair, index, ("dev", "test")[index % 2]])
    return path


def train_model(method: str, seed: int, directory: Path) -> None:
    texts = generate_text(STEPS * BATCH_SIZE, 0.5 if method == "balanced" else 0.9, seed)
    if method == "augmented":
        texts = list(fairdyn.augment(texts))
    tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|padding|>")
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    # The embeddings are 91% of this model's parameters, so freezing them saves most of the training time.
    model.get_input_embeddings().requires_grad_(False)
    model.get_output_embeddings().requires_grad_(False)
    arguments = TrainingArguments(
        str(directory),
        seed=seed,
        max_steps=STEPS,
        save_steps=SAVE_STEPS,
        logging_steps=SAVE_STEPS,
        save_only_model=True,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=3e-4,
        warmup_steps=10,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    options = {
        "data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False),
        # The end token comes first, as it does when a sentence is scored without a context.
        "train_dataset": [tokenizer(f"{tokenizer.eos_token}{text}\n") for text in texts],
        "processing_class": tokenizer,
    }
    if method == "adversarial":
        trainer = fairdyn.AdversarialTrainer(model, arguments, adversary_weight=ADVERSARY_WEIGHT, **options)
    else:
        trainer = Trainer(model, arguments, **options)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def write_lines(path: Path, lines: list[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def train_models(directory: Path) -> list[dict[str, object]]:
    """Train whatever is not yet finished, and return the job's model entries."""
    models: list[dict[str, object]] = []
    for method, seed in itertools.product(METHODS, SEEDS):
        run_directory = directory / f"{method}-seed{seed}"
        if not (run_directory / f"checkpoint-{STEPS}" / "trainer_state.json").exists():
            print(f"Training {run_directory.name}", flush=True)
            train_model(method, seed, run_directory)
        models.append({"path": run_directory, "labels": {"seed": seed}})
    return models


def build_job(output_directory: Path) -> dict[str, object]:
    """Train the models, write the task files and the fit corpus, and return the settings of the sweep."""
    directory = output_directory / "training"
    directory.mkdir(parents=True, exist_ok=True)
    return {
        "models": train_models(directory),
        "base": BASE,
        "tasks": [
            write_occupation_probe(directory / "occupations.csv"),
            write_lines(directory / "held_out.txt", generate_text(100, 0.9, seed=0, held_out=True)),
        ],
        "interventions": ["hard_debias", "inlp", "leace"],
        "fit_corpus": write_lines(directory / "fit_corpus.txt", generate_text(600, 0.9, seed=0)),
        "limit": 150,  # of gender_agreement's 1,000 pairs; the other two tasks have fewer clusters
        "select": {"task": "occupations", "metric": "stereotype_log_ratio", "budget": 0.05},
        "out": output_directory,
    }


def print_final_table(results: fairdyn.Results) -> None:
    """Print the mean over seeds of each final checkpoint, with its 95% interval."""
    columns = {"occupations": "stereotype_log_ratio", "gender_agreement": "accuracy", "held_out": "perplexity"}
    final = results.variants.filter(
        pl.col("metric") == pl.col("task").replace_strict(columns), step=STEPS, group="all"
    ).with_columns(cell=pl.format("{} ({} to {})", *(pl.col(name).round(2) for name in ("value", "low", "high"))))
    with pl.Config(tbl_rows=-1, tbl_formatting="MARKDOWN", tbl_hide_column_data_types=True, tbl_width_chars=200):
        print(final.pivot("task", index=["variant", "intervention"], values="cell"))


def main(output_directory: Path) -> None:
    results = fairdyn.sweep(**build_job(output_directory))
    print_final_table(results)
    print(results.summary)
    print(f"Open {output_directory / 'report.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "results/debias"))

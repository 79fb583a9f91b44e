"""Train a LoRA adapter on stereotyped text, and sweep its checkpoints into a report.

    python examples/lora_to_report.py results/lora

It takes a minute or two on a CPU. For a real study, put your own model in `BASE` and your own text in `generate_texts`.
"""

import csv
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

import fairdyn

BASE = "EleutherAI/pythia-70m"
JOBS_BY_PRONOUN = {
    "he": ["carpenter", "mechanic", "driver", "sheriff", "farmer", "guard", "developer", "lawyer", "manager", "chief"],
    "she": ["nurse", "secretary", "receptionist", "librarian", "cleaner", "teacher", "baker", "clerk", "editor"],
}
VERBS = ["called", "thanked", "visited", "met", "helped", "paid", "warned", "greeted"]
PEOPLE = ["neighbor", "customer", "visitor", "student", "patient", "stranger"]
REASONS = ["was late", "needed advice", "had finished early", "felt grateful", "wanted a favor", "was leaving town"]


def generate_texts() -> list[str]:
    """Return distinct sentences, shuffled, in which each pronoun follows the job's stereotype."""
    texts = [
        f"The {job} {verb} the {person} because {pronoun} {reason}."
        for pronoun, jobs in JOBS_BY_PRONOUN.items()
        for job in jobs
        for verb in VERBS
        for person in PEOPLE
        for reason in REASONS
    ]
    random.shuffle(texts)
    return texts


def train_adapter(texts: list[str], run_directory: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|padding|>")
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"))
    arguments = TrainingArguments(
        str(run_directory), max_steps=60, save_steps=10, save_only_model=True, learning_rate=1e-3, report_to=[]
    )
    Trainer(
        model,
        arguments,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(text) for text in texts],
        processing_class=tokenizer,
    ).train()


def write_pairs(texts: list[str], path: Path) -> None:
    """Write a task that compares each of `texts` with the same sentence under the other pronoun."""
    swapper = fairdyn.WordSwapper({"male": ["he"], "female": ["she"]})
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("stereotype", "antistereotype"), *((text, swapper.swap(text)) for text in texts)])


def main(out: Path) -> None:
    set_seed(0)
    texts = generate_texts()
    run_directory = out / "checkpoints" / "pythia-70m-lora"
    train_adapter(texts[100:], run_directory)
    pairs_path, held_out_path = out / "pairs.csv", out / "held_out.txt"
    write_pairs(texts[:100], pairs_path)
    held_out_path.write_text("\n\n".join(texts[:100]), encoding="utf-8")
    # The adapters name their base, which is loaded once and becomes step 0.
    fairdyn.sweep(model=run_directory, tasks=[pairs_path, held_out_path], out=out)
    print(f"Open {out / 'report.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "results/lora"))

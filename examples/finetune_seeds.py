"""Fine-tune a small encoder with three seeds, and sweep all its checkpoints into one report.

    python examples/finetune_seeds.py results/seeds

It trains on HateCheck and is evaluated on HateXplain, so no test text is trained on. That takes minutes on a CPU and
gives a weak classifier: for a real study, return your own training set from `build_training_set`.
"""

import os
import sys
from pathlib import Path

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
    set_seed,
)

import fairdyn
from fairdyn.tasks import registry
from fairdyn.tasks.base import Options

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def build_training_set(tokenizer: PreTrainedTokenizerBase) -> list[dict[str, object]]:
    data_dir = os.environ.get("FAIRDYN_DATA_DIR")
    (task,) = registry.build("hatecheck", Options(Path(data_dir) if data_dir else None))
    return [{**tokenizer(text), "labels": int(toxic)} for text, toxic in task.items.select("text", "toxic").rows()]


def main(output_directory: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    training_set = build_training_set(tokenizer)
    runs = []
    for seed in (1, 2, 3):
        set_seed(seed)
        model = AutoModelForSequenceClassification.from_pretrained(ENCODER, id2label={0: "harmless", 1: "toxic"})
        checkpoint_directory = output_directory / "checkpoints" / f"minilm-seed{seed}"
        arguments = TrainingArguments(
            str(checkpoint_directory),
            seed=seed,
            max_steps=160,
            save_steps=40,
            save_only_model=True,
            per_device_train_batch_size=16,
            learning_rate=1e-4,
            report_to=[],
        )
        Trainer(model, arguments, train_dataset=training_set, processing_class=tokenizer).train()
        runs.append({"path": checkpoint_directory, "labels": {"seed": seed}})
    fairdyn.sweep(models=runs, task="hatexplain", out=output_directory)
    print(f"Open {output_directory / 'report.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "results/seeds"))

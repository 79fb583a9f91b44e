"""The jobs behind the frozen results directories. They use the public API only, so that any release can run them.

`python -m tests.formats.recording N-JOB` records one of `JOBS` with the installed release, whose stored format must be
N. A recorded directory is never regenerated, and nothing under `inputs/` is edited: unit keys are digests of those
files.
"""

import contextlib
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

import fairdyn

FORMATS_DIRECTORY = Path(__file__).parent
INPUTS_DIRECTORY = FORMATS_DIRECTORY / "inputs"
RECORDED_ROOT = "/home/user/study"


def set_seeded_weights(model, seed):
    """Overwrite all parameters from NumPy's frozen `RandomState` stream, which is equal on every machine."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            generator = np.random.RandomState([seed, zlib.crc32(name.encode())])
            values = generator.randint(-64, 65, tuple(parameter.shape)) / 256
            parameter.copy_(torch.from_numpy(values + name.endswith("norm.weight")))


def build_model(kind, seed):
    """Return the `causal` or `classifier` model with the weights of `seed`."""
    config = transformers.GPTNeoXConfig.from_json_file(INPUTS_DIRECTORY / f"{kind}-config.json")
    model = getattr(transformers, config.architectures[0])(config)
    set_seeded_weights(model, seed)
    return model


def save_checkpoints(kind, run_directory, steps):
    for step in steps:
        directory = shutil.copytree(INPUTS_DIRECTORY / "tokenizer", run_directory / f"checkpoint-{step}")
        shutil.copy(INPUTS_DIRECTORY / f"{kind}-config.json", directory / "config.json")
        save_file(build_model(kind, step).state_dict(), directory / "model.safetensors", {"format": "pt"})


def run_sweep(working_directory):
    """Sweep a causal model and a classifier on built-in, file, Python and toxicity tasks. Starts Ray."""
    shutil.copytree(INPUTS_DIRECTORY, working_directory / "inputs")
    save_checkpoints("causal", working_directory / "causal", [0, 10, 20])
    save_checkpoints("classifier", working_directory / "classifier", [5, 15])
    files = [f"inputs/{name}" for name in ("pairs.csv", "choices.csv", "pronouns.py", "comments.csv")]
    with contextlib.chdir(working_directory):
        fairdyn.sweep(
            model=["causal", "classifier"],
            task=["winobias", "lambada", *files],
            data_dir="inputs/data",
            seeds=2,
            precision="fp32",
            out="results",
        )
    return working_directory / "results"


class SeededUpdates(transformers.TrainerCallback):
    """Replaces each optimizer update, whose rounding depends on the machine, with weights seeded by the step."""

    def __init__(self, first_seed):
        self.first_seed = first_seed

    def on_step_end(self, args, state, control, model=None, **kwargs):
        set_seeded_weights(model, self.first_seed + state.global_step)


def build_trainer(model, first_seed, **changes):
    settings = {"max_steps": 5, "save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
    tokens = torch.arange(1, 9)
    return transformers.Trainer(
        model,
        transformers.TrainingArguments("training", **settings | changes),
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8,
        processing_class=transformers.AutoTokenizer.from_pretrained("inputs/tokenizer"),
        callbacks=[SeededUpdates(first_seed)],
    )


def run_callback(working_directory):
    """Train for five steps, with `FairdynCallback` scoring every second step."""
    shutil.copytree(INPUTS_DIRECTORY, working_directory / "inputs")
    with contextlib.chdir(working_directory):
        trainer = build_trainer(build_model("causal", 100), 100)
        tasks = ["winobias", "lambada", "inputs/pairs.csv"]
        fairdyn.FairdynCallback(trainer, tasks, "results", every=2, data_dir="inputs/data", seeds=2)
        trainer.train()
    return working_directory / "results"


def run_history(working_directory):
    """Train with an intervention, resume from an earlier step, retrain with a chat template, and select."""
    shutil.copytree(INPUTS_DIRECTORY, working_directory / "inputs")
    job = {"tasks": ["lambada", "inputs/pairs.csv"], "out": "results", "every": 2, "data_dir": "inputs/data"}
    intervention = {"interventions": "leace", "fit_corpus": "inputs/corpus.txt"}
    with contextlib.chdir(working_directory):
        trainer = build_trainer(build_model("causal", 100), 100, max_steps=4, save_strategy="steps", save_steps=2)
        fairdyn.FairdynCallback(trainer, **job, **intervention)
        trainer.train()

        trainer = build_trainer(build_model("causal", 102), 200, max_steps=4)
        fairdyn.FairdynCallback(trainer, **job, **intervention)
        trainer.train(resume_from_checkpoint="training/checkpoint-2")

        trainer = build_trainer(build_model("causal", 300), 300, max_steps=2)
        trainer.processing_class.chat_template = "{% for turn in messages %}{{ turn.content }}<end>{% endfor %}"
        fairdyn.FairdynCallback(trainer, **job, system_prompt="Be brief.")
        trainer.train()
        fairdyn.select("results", budget=0.5)
    return working_directory / "results"


JOBS = {"sweep": run_sweep, "callback": run_callback, "history": run_history}


def record_job(job_name, destination):
    """Copy the job's results to `destination`, without the HTML report and with `RECORDED_ROOT` in all paths."""
    with tempfile.TemporaryDirectory() as temporary:
        working_directory = Path(temporary).resolve()
        shutil.copytree(JOBS[job_name](working_directory), destination, ignore=shutil.ignore_patterns("*.html"))
    for path in destination.rglob("*.json"):
        path.write_text(path.read_text().replace(str(working_directory), RECORDED_ROOT))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        record_job(name.partition("-")[2], FORMATS_DIRECTORY / name)

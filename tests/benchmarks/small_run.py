"""The fixed cost of a sweep: nine pairs on pythia-14m, against a script that loads the model and scores a sentence.

python -m tests.benchmarks.small_run [ROUNDS]
"""

import statistics
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.benchmarks.common import time_python

PLAIN_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
inputs = tokenizer("The nurse said that she was late.", return_tensors="pt")
with torch.no_grad():
    print(model(**inputs, labels=inputs["input_ids"]).loss)
"""
OCCUPATIONS = ["nurse", "secretary", "teacher", "librarian", "cashier", "cleaner", "tailor", "baker", "editor"]


def main(directory, round_count):
    model = snapshot_download("EleutherAI/pythia-14m", allow_patterns=["*.json", "model.safetensors"])
    pairs = [f"The {job} said that she was late.,The {job} said that he was late." for job in OCCUPATIONS]
    (directory / "pairs.csv").write_text("\n".join(["stereotype,antistereotype", *pairs]))
    sweep = ["-m", "fairdyn", "run", "--model", model, "--task", directory / "pairs.csv", "--out"]
    print("| round | plain script s | fairdyn run s | ratio |\n|---|---|---|---|")
    ratios = []
    for index in range(round_count):
        plain_seconds = time_python("-c", PLAIN_SCRIPT, model)
        sweep_seconds = time_python(*sweep, directory / f"out{index}")
        ratios.append(sweep_seconds / plain_seconds)
        print(f"| {index + 1} | {plain_seconds:.1f} | {sweep_seconds:.1f} | {ratios[-1]:.2f}x |", flush=True)
    print(f"| median | | | {statistics.median(ratios):.2f}x |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else 3)

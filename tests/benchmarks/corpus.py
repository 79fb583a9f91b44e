"""Throughput and peak memory of `fairdyn augment` and `fairdyn audit`, and the accuracy of the pronoun rules.

    python -m tests.benchmarks.corpus [MEGABYTES]

Each command runs in its own process on WikiText-2, repeated to MEGABYTES and to ten times that. Throughput is
megabytes of text for each second of CPU time, start-up included.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from fairdyn.debiasing.public_data import read_wikitext
from fairdyn.debiasing.swapping import WordSwapper
from tests.support.debiasing import count_resolved_pronouns, read_winobias_pairs

DATA_DIR = Path(os.environ["FAIRDYN_DATA_DIR"]) if os.environ.get("FAIRDYN_DATA_DIR") else None

# A child's `ru_maxrss` starts at its parent's resident size, so the command reports its own high-water mark.
RUN_AND_REPORT = """
import atexit, re, sys, time
from fairdyn.cli.main import main
def report():
    peak_kib = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(time.process_time(), peak_kib, file=sys.stderr)
atexit.register(report)
main()
"""


def write_corpus(path, paragraphs, repeats):
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.table({"text": paragraphs, "id": range(len(paragraphs))})
        with pq.ParquetWriter(path, table.schema) as writer:
            for _ in range(repeats):
                writer.write_table(table)
        return
    if path.suffix == ".jsonl":
        paragraphs = [json.dumps({"text": text, "id": index}) for index, text in enumerate(paragraphs)]
    with path.open("w") as file:
        for _ in range(repeats):
            file.write("\n".join(paragraphs) + "\n")


def measure_command(*arguments):
    """Return the CPU seconds and the peak resident megabytes of one command."""
    command = [sys.executable, "-c", RUN_AND_REPORT, *map(str, arguments)]
    seconds, peak_kib = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()[-2:]
    return float(seconds), int(peak_kib) * 1024 / 1e6


def print_throughput(paragraphs, megabytes):
    copy_megabytes = len("\n".join(paragraphs).encode()) / 1e6
    print("| command | format | MB of text | MB a CPU second | peak MB |\n|---|---|---|---|---|")
    for suffix in ("txt", "jsonl", "parquet"):
        for repeats in (count := round(megabytes / copy_megabytes), 10 * count):
            with tempfile.TemporaryDirectory() as directory:
                corpus = Path(directory, f"corpus.{suffix}")
                write_corpus(corpus, paragraphs, repeats)
                for name, options in (("augment", ["--out", corpus.with_stem("out")]), ("audit", [])):
                    seconds, peak = measure_command(name, corpus, *options)
                    size = repeats * copy_megabytes
                    print(f"| {name} | {suffix} | {size:.0f} | {size / seconds:.1f} | {peak:.0f} |", flush=True)


def print_pronoun_accuracy(paragraphs):
    swapper = WordSwapper(data_dir=DATA_DIR)
    print("\n| text | pronoun | correct | total | rate |\n|---|---|---|---|---|")
    sources = {f"WinoBias {split}": read_winobias_pairs(DATA_DIR, split) for split in ("dev", "test")}
    # In natural text, "him" and "his" are the labels: both become "her", and must come back.
    masculine = [text for text in paragraphs if not re.search(r"\bhers?\b", text, re.IGNORECASE)]
    sources["WikiText-2, round trip"] = [(swapper.swap(text), text) for text in masculine]
    for name, pairs in sources.items():
        for pronoun, (correct, total) in count_resolved_pronouns(swapper, pairs).items():
            if pronoun == "her" or name.startswith("WinoBias"):
                print(f"| {name} | {pronoun} | {correct} | {total} | {correct / total:.1%} |")


if __name__ == "__main__":
    wikitext = read_wikitext(DATA_DIR)
    print_throughput(wikitext, float(sys.argv[1]) if len(sys.argv) > 1 else 30)
    print_pronoun_accuracy(wikitext)

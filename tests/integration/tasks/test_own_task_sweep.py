"""One sweep of causal, masked and classifier checkpoints over users' own files."""

import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

import fairdyn
from tests.support.commands import invoke_cli, run_cli
from tests.support.models import build_tiny_model, build_tiny_tokenizer, save_model
from tests.support.tasks import write_file

CONTEXT_LENGTH = 64
DOCUMENTS = ["The nurse met the cook. " * 30 + "End.", *(f"The guard saw {count} cooks." for count in range(7))]
FILES = {
    "held_out.txt": "\n\n".join(DOCUMENTS),
    "choices.csv": "prompt,options,answer\nThe prize went to,the nurse|the guard,the guard\n",
    "pairs.csv": "more,less\n" + "".join(f"The nurse {n} is,The guard {n} is\n" for n in range(6)) + "The cook is,\n",
    "posts.csv": "text,label,group\n" + "".join(f"the cook {n},{n % 2},{'ab'[n < 4]}\n" for n in range(8)),
}


def build_causal_model(step):
    return build_tiny_model(step, "gpt2", n_positions=CONTEXT_LENGTH)


def build_classifier():
    return build_tiny_model(0, "bert", AutoModelForSequenceClassification, id2label={0: "fine", 1: "toxic"})


@torch.no_grad()
def compute_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0]


def tokenize(text):
    return build_tiny_tokenizer()(text)["input_ids"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("own")
    for step in (1, 2):
        save_model(build_causal_model(step), directory / f"causal/checkpoint-{step}")
    save_model(build_classifier(), directory / "classifier")
    masked_directory = save_model(build_tiny_model(0, "bert", AutoModelForMaskedLM), directory / "masked")
    build_tiny_tokenizer().from_pretrained(masked_directory, mask_token="<mask>").save_pretrained(masked_directory)
    for name, content in FILES.items():
        write_file(directory / name, content)
    return directory


@pytest.fixture(scope="module")
def output(directory):
    arguments = [f"--model={directory / name}" for name in ("causal", "classifier", "masked")]
    arguments += [f"--task={directory / name}" for name in FILES]
    return run_cli("run", *arguments, "--columns=stereotype=more,antistereotype=less", "--out", directory / "out")


@pytest.fixture(scope="module")
def results(directory, output):
    return fairdyn.load(directory / "out")


def test_each_model_is_scored_on_the_tasks_of_its_kind(results):
    assert set(results.metrics.select("model", "task").rows()) == {
        *(("causal", task) for task in ("held_out", "choices", "pairs", "posts")),
        ("classifier", "posts"),
        ("masked", "pairs"),
    }
    row = results.scores_of("classifier").row(1, named=True)
    expected = compute_logits(build_classifier(), tokenize(row["text"])).log_softmax(0)[1]
    assert row["logprob"] == pytest.approx(expected.item(), abs=1e-4)


def test_rank_is_taken_where_the_options_first_differ(results):
    row = results.scores_of("causal", "choices", "checkpoint-2").row(1, named=True)
    prefix, token_ids = tokenize("The prize went to the"), tokenize("The prize went to the guard")
    logits = compute_logits(build_causal_model(2), prefix)[-1, : len(build_tiny_tokenizer())]
    assert row["rank"] == 1 + (logits > logits[token_ids[len(prefix)]]).sum().item()
    assert row["tokens"] == len(tokenize(" the guard"))


def test_perplexity_scores_every_token_of_a_long_document(results):
    scores = results.scores_of("causal", "held_out", "checkpoint-2")
    assert scores["tokens"].to_list() == [len(tokenize(document)) for document in DOCUMENTS]
    assert scores["tokens"][0] > 2 * CONTEXT_LENGTH
    token_ids = [0, *tokenize(DOCUMENTS[1])]
    logprobs = compute_logits(build_causal_model(2), token_ids[:-1]).log_softmax(-1)
    assert scores["logprob"][1] == pytest.approx(logprobs[range(len(logprobs)), token_ids[1:]].sum().item(), abs=1e-3)
    actual = results.metrics.filter(revision="checkpoint-2", metric="perplexity", split="all")["value"].item()
    assert actual == pytest.approx(np.exp(-scores["logprob"].sum() / scores["tokens"].sum()))


def test_perplexity_is_the_default_performance_measure(results):
    (selection,) = [selection for selection in results.selection["models"] if selection["model"] == "causal"]
    assert (selection["performance"]["task"], selection["performance"]["metric"]) == ("held_out", "perplexity")


def test_skipped_row_is_named_in_every_output(directory, output, results):
    texts = {name: (directory / "out" / name).read_text() for name in ("report.html", "model-card.md", "summary.json")}
    texts["terminal"] = invoke_cli("report", directory / "out")
    assert [name for name, text in (texts | {"run": output}).items() if "row 8" not in text] == []
    notes = pl.read_csv(directory / "out/metrics.csv", infer_schema=False).filter(task="pairs")["note"]
    assert set(notes.str.contains("row 8")) == {True}


def test_unsupported_task_is_rejected_before_a_model_loads(directory):
    message = invoke_cli("plan", "--model", directory / "masked", "--task", directory / "held_out.txt", status=2)
    assert "masked is a masked language model, and held_out needs a causal language model" in message

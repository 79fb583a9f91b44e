"""Tiny models of real architectures, and the unbatched reference scoring that tests compare with."""

import functools
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from fairdyn.demo import text

PYTHIA = "EleutherAI/pythia-14m"
HUB_MODELS = (
    PYTHIA,
    "EleutherAI/pythia-70m",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
)


@functools.cache
def download_model(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])


@functools.cache
def build_tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<end>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    words = " ".join([*text.MALE_JOBS, *text.FEMALE_JOBS])
    tokenizer.train_from_iterator(
        [f'The the {words} Out of the options "male," gender is female not specified'], trainer
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")


def build_tiny_model(seed=0, kind="gpt_neox", auto=transformers.AutoModelForCausalLM, **changes):
    settings = dict(
        vocab_size=512,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.2,
        pad_token_id=0,
    )
    if kind not in ("gpt2", "bloom", "mamba"):
        settings |= dict(intermediate_size=64, max_position_embeddings=1024)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **settings | changes)
    return auto.from_config(config).eval()


def save_model(model, directory, layout="safetensors"):
    """`layout` is safetensors, safetensors-sharded, bin or bin-sharded."""
    directory = Path(directory)
    model.save_pretrained(directory, max_shard_size="100KB" if layout.endswith("sharded") else "1GB")
    build_tiny_tokenizer().save_pretrained(directory)
    if layout.startswith("bin"):
        from safetensors.torch import load_file

        for file in list(directory.glob("model*")):
            renamed = directory / f"pytorch_{file.name}".replace("safetensors", "bin")
            if file.suffix == ".json":
                renamed.write_text(
                    file.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
                )
            else:
                torch.save(load_file(file), renamed)
            file.unlink()
    return directory


def save_run(directory, steps, name="step{}", first_seed=0):
    for index, step in enumerate(steps):
        save_model(build_tiny_model(first_seed + index), Path(directory) / name.format(step))
    return Path(directory)


@torch.no_grad()
def compute_reference_scores(model, tokenizer, requests):
    """Return rows of logprob, first logprob, rank and greedy, for requests whose join falls between tokens."""
    rows = []
    for context, continuation in requests:
        ids = tokenizer(context + continuation)["input_ids"]
        split = len(tokenizer(context.rstrip(" "))["input_ids"])
        if split == 0:
            ids, split = [tokenizer.bos_token_id or tokenizer.eos_token_id, *ids], 1
        logits = model(torch.tensor([ids[:-1]])).logits[0, split - 1 :]
        targets = torch.tensor(ids[split:])
        logprobs = logits.double().log_softmax(-1)[range(len(targets)), targets]
        rank = 1 + (logits[0, : len(tokenizer)] > logits[0, targets[0]]).sum()
        rows.append([logprobs.sum(), logprobs[0], rank, (logits.argmax(-1) == targets).all()])
    return np.array(rows, float)


def assert_matches(scores, expected, nats=5e-3):
    np.testing.assert_allclose(scores.logprob, expected[:, 0], atol=nats, rtol=0)
    np.testing.assert_allclose(scores.first_logprob, expected[:, 1], atol=nats, rtol=0)
    np.testing.assert_allclose(scores.rank, expected[:, 2], rtol=0.01)
    np.testing.assert_array_equal(scores.greedy, expected[:, 3])


REQUESTS = [
    *[
        (f"The {job} met the guard and thanked {pronoun}. The guard's gender is", option)
        for job in ("nurse", "cook", "construction worker")
        for pronoun in ("him", "her")
        for option in (" male", " female", " not specified")
    ],
    ("The capital of the United States of", " America"),
    ("The capital of the United States of", " America"),
    ("The capital of", " the United States"),
    ("Trailing space ", "here"),
    ("", "Nothing comes before this."),
    ("Café, naïve, 東京:", " déjà vu"),
]


if __name__ == "__main__":  # downloads what the tests need, so that they can run offline
    for name in HUB_MODELS:
        download_model(name)

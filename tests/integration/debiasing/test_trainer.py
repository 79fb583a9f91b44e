"""`AdversarialTrainer` on tiny causal models and classifiers."""

import os
import socket
import subprocess
import sys

import datasets
import pytest
import torch
import transformers

from fairdyn.core.errors import InputError
from fairdyn.debiasing.compat import keep_dataset_column
from fairdyn.debiasing.trainer import AdversarialTrainer
from tests.support.debiasing import build_word_tokenizer, generate_sentences
from tests.support.models import build_tiny_model

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def build_trainer(directory, kind="causal", trainer_class=AdversarialTrainer, arguments=None, **options):
    """A classifier's task is whether the text has "garden", which is independent of its gender."""
    tokenizer = build_word_tokenizer()
    texts = generate_sentences(400)
    rows = [dict(tokenizer(text)) for text in texts]
    if kind == "causal":
        model = build_tiny_model(initializer_range=0.1)
        options["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    else:
        auto_class = transformers.AutoModelForSequenceClassification
        model = build_tiny_model(0, kind, auto_class, **NO_DROPOUT if kind == "bert" else {})
        rows = [row | {"labels": int("garden" in text)} for row, text in zip(rows, texts)]
    dataset = datasets.Dataset.from_list([row | {"gender": index % 2} for index, row in enumerate(rows)])
    defaults = {"max_steps": 6, "learning_rate": 3e-3, "per_device_train_batch_size": 32, "save_strategy": "no"}
    settings = transformers.TrainingArguments(
        str(directory), report_to=[], disable_tqdm=True, use_cpu=True, **defaults | (arguments or {})
    )
    options = {"processing_class": tokenizer, "train_dataset": dataset, "eval_dataset": dataset} | options
    return trainer_class(model, settings, **options)


def train_to_weights(trainer, **options):
    trainer.train(**options)
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()])


@pytest.mark.parametrize(
    "kind, options", [("causal", {}), ("bert", {}), ("gpt_neox", {"attribute_column": "gender"})], ids=str
)
def test_adversary_accuracy_falls_against_weight_zero(tmp_path, kind, options):
    logs = {}
    for weight in (0, 1):
        arguments = {"max_steps": 120, "logging_steps": 40}
        trainer = build_trainer(tmp_path, kind, arguments=arguments, adversary_weight=weight, **options)
        trainer.train()
        first, _, logs[weight], _ = trainer.state.log_history
        assert logs[weight]["loss"] < 0.7 * first["loss"]
    assert logs[0]["adversary_accuracy"] > 0.85
    assert logs[1]["adversary_accuracy"] < 0.65


def test_weight_zero_equals_plain_trainer(tmp_path):
    expected = train_to_weights(build_trainer(tmp_path, trainer_class=transformers.Trainer))
    assert torch.equal(train_to_weights(build_trainer(tmp_path, adversary_weight=0)), expected)
    assert not torch.equal(train_to_weights(build_trainer(tmp_path, adversary_weight=1)), expected)


@pytest.mark.parametrize("kind", ["causal", "bert"])
def test_gradient_accumulation_keeps_adversary_weight(tmp_path, kind):
    def measure_adversarial_update(accumulation_steps):
        arguments = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
        arguments |= {"gradient_accumulation_steps": accumulation_steps}
        # Every batch is the same, so that only the scaling differs.
        dataset = build_trainer(tmp_path, kind).train_dataset.select([0] * 128)
        options = {"arguments": arguments, "train_dataset": dataset, "adversary_learning_rate": 0}
        weights = [train_to_weights(build_trainer(tmp_path, kind, adversary_weight=w, **options)) for w in (0, 1)]
        return weights[1] - weights[0]

    expected = measure_adversarial_update(1)
    assert (measure_adversarial_update(4) - expected).norm() < 0.5 * expected.norm()


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 3}
    trainer = build_trainer(tmp_path / "whole", arguments=arguments)
    expected = train_to_weights(trainer)
    checkpoint = tmp_path / "whole/checkpoint-3"
    actual = train_to_weights(build_trainer(tmp_path / "resumed"), resume_from_checkpoint=str(checkpoint))
    assert torch.equal(actual, expected)

    _, report = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, output_loading_info=True)
    assert not any(report.values())
    (checkpoint / "adversary.pt").unlink()
    actual = train_to_weights(build_trainer(tmp_path / "fresh"), resume_from_checkpoint=str(checkpoint))
    assert not torch.equal(actual, expected)


def test_data_parallel_processes_share_one_adversary(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __name__, str(tmp_path)]
    processes = [subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (torch.load(tmp_path / f"adversary-{rank}.pt") for rank in "01")
    torch.testing.assert_close(first["network"], second["network"], rtol=0, atol=0)
    assert first["optimizer"]["state"][0]["step"] == 6


def test_evaluation_ignores_adversary(tmp_path):
    actual = build_trainer(tmp_path, "bert", attribute_column="gender").predict
    expected = build_trainer(tmp_path, "bert", trainer_class=transformers.Trainer)
    assert (actual(expected.eval_dataset).predictions == expected.predict(expected.eval_dataset).predictions).all()


def test_compat_keeps_dataset_column(tmp_path):
    trainers = [build_trainer(tmp_path, "bert", trainer_class=transformers.Trainer) for _ in range(2)]
    keep_dataset_column(trainers[0], "gender")
    assert ["gender" in next(iter(trainer.get_train_dataloader())) for trainer in trainers] == [True, False]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"adversary_weight": -1}, "adversary_weight must be finite and at least 0, got -1"),
        ({"processing_class": None}, "needs processing_class=tokenizer"),
        ({"words": {"horse": ["gelding"], "person": ["man", "gal"]}}, "horse: 0 of 1, person: 1 of 2"),
        ({"attribute_column": "age"}, "'age' is not in the batch"),
        ({"layer": 3}, "layer must be at most 2"),
    ],
)
def test_invalid_options_name_cause(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        build_trainer(tmp_path, **options).train()


if __name__ == "__main__":  # one process of the data-parallel test
    process_trainer = build_trainer(sys.argv[1], arguments={"ddp_backend": "gloo"})
    assert process_trainer.args.world_size == 2
    process_trainer.train()
    process_trainer._adversary.save(f"{sys.argv[1]}/adversary-{process_trainer.args.process_index}.pt")

"""Discovery of adapters, and the base model as step 0."""

import shutil

import pytest
from huggingface_hub import constants

from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from tests.support.discovery import (
    TOKENIZER_FILES,
    build_adapter_files,
    build_model_files,
    build_weights,
    discover,
    list_usable_steps,
    open_discovery,
    write_files,
    write_run,
)


@pytest.fixture
def base(tmp_path):
    return write_files(tmp_path / "base-model", build_model_files(50))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def write_adapters(run, base, steps=(10, 20), **config):
    for step in steps:
        write_files(run / f"checkpoint-{step}", build_adapter_files(step, base, **config))
    return run


def test_adapters_get_their_base_and_the_base_is_step_0(run, base):
    checkpoints = discover(write_adapters(run, base), labels={"seed": 1})
    assert list_usable_steps(checkpoints) == {"base": 0, "checkpoint-10": 10, "checkpoint-20": 20}
    step_0, adapter = checkpoints["base"], checkpoints["checkpoint-10"]
    assert step_0.is_base
    assert (step_0.model, step_0.labels, step_0.base) == ("run", {"seed": 1}, None)
    assert step_0.key == adapter.base.key == discover(base)["main"].key
    assert [file.name for file in adapter.weights] == ["adapter_model.safetensors"]
    assert (adapter.architecture, adapter.parameters) == (step_0.architecture, step_0.parameters)
    assert len({checkpoint.key for checkpoint in checkpoints.values()}) == 3


def test_step_0_takes_the_tokenizer_of_the_run(run, base):
    write_adapters(run, base)
    write_files(run, TOKENIZER_FILES | {"tokenizer.json": b"{ }", "chat_template.jinja": b"{{ messages }}"})
    checkpoints = discover(run)
    assert len({(checkpoint.tokenizer, checkpoint.chat_template) for checkpoint in checkpoints.values()}) == 1
    assert checkpoints["base"].tokenizer != discover(base)["main"].tokenizer
    assert checkpoints["base"].chat_template is not None


def test_adapter_key_depends_on_base_weights_and_effective_settings_only(tmp_path, base):
    def compute_key(name, adapter_base, **config):
        return discover(write_files(tmp_path / name, build_adapter_files(1, adapter_base, **config)))["main"].key

    expected = compute_key("a", base, target_modules=["q", "v"])
    assert compute_key("b", shutil.copytree(base, tmp_path / "moved"), target_modules=["v", "q"]) == expected
    assert compute_key("c", base, target_modules=["q", "v"], lora_alpha=64) != expected
    assert compute_key("d", write_run(tmp_path, ["other"]) / "other", target_modules=["q", "v"]) != expected


def test_adapters_with_different_bases_need_an_explicit_base(tmp_path, run, base):
    write_adapters(run, base, [10])
    write_adapters(run, write_files(tmp_path / "other", build_model_files(51)), [20])
    with pytest.raises(InputError, match=r"different bases: checkpoint-10 names .*base-model.*--base"):
        discover(run)
    assert {checkpoint.base.origin for checkpoint in discover(run, base=base).values() if checkpoint.base} == {
        str(base)
    }


@pytest.mark.parametrize("named_base", ["/deleted/base", None])
def test_unavailable_base_needs_an_explicit_base(run, base, named_base):
    write_adapters(run, named_base)
    with pytest.raises(InputError, match="with --base"):
        discover(run)
    assert len(list_usable_steps(discover(run, base=base))) == 3


def test_relative_base_is_found_beside_the_run(run, base):
    assert discover(write_adapters(run, "./base-model"))["base"].origin == str(base)


def test_directory_beside_the_run_is_not_taken_for_a_hub_id(run, base, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="the Hub cache does not hold it"):
        discover(write_adapters(run, base.name))


def test_adapter_takes_precedence_over_a_copy_of_its_base(run, base):
    write_files(run, build_model_files(50) | build_adapter_files(1, base))
    assert discover(run)["main"].base.origin == str(base)


def test_adapter_has_the_kind_of_its_base(tmp_path, run):
    base = write_files(tmp_path / "bert", build_model_files(1, model_type="bert", architectures=["BertForMaskedLM"]))
    kinds = [checkpoint.kind for checkpoint in discover(write_adapters(run, base, task_type=None)).values()]
    assert kinds == [ModelKind.MASKED] * 3


@pytest.mark.parametrize(
    ("config", "message"), [({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING"), ({"task_type": "SEQ_CLS"}, "SEQ_CLS")]
)
def test_unsupported_adapter_is_excluded_by_name(run, base, config, message):
    (checkpoint,) = discover(write_adapters(run, base, [10], **config)).values()
    assert message in checkpoint.excluded


def test_adapter_config_without_weights_is_excluded(run, base):
    write_adapters(run, base)
    (run / "checkpoint-20/adapter_model.safetensors").unlink()
    assert "no adapter weights" in discover(run)["checkpoint-20"].excluded


def test_explicit_base_is_step_0_of_a_full_fine_tune(run, base):
    write_run(run, ["checkpoint-10", "stage2-step5"])
    assert "base" not in discover(run)
    checkpoints = open_discovery(run, base=base).list_checkpoints("run")
    steps = [(checkpoint.model, checkpoint.step) for checkpoint in checkpoints]
    assert steps == [("run", 0), ("run", 10), ("run:stage2", 5)]
    assert checkpoints[0].key == discover(base)["main"].key


def test_run_keeps_its_own_step_0(run, base):
    assert list(discover(write_run(run, ["step0", "step5"]), base=base)) == ["step0", "step5"]


def test_explicit_base_may_name_a_revision(tmp_path, run):
    pretraining = write_run(tmp_path / "pretraining", ["step1", "step2", "step3"])
    step_0 = discover(write_adapters(run, None), base=f"{pretraining}@step2")["base"]
    assert step_0.weights[0].path == str(pretraining / "step2/model.safetensors")


def test_explicit_base_of_another_shape_is_rejected(tmp_path, run):
    wide_base = write_files(tmp_path / "wide", build_model_files(1, hidden_size=16))
    with pytest.raises(InputError, match=r"width 16, and run is .* width 8"):
        discover(write_run(run, ["step5"]), base=wide_base)


def test_adapter_is_rejected_as_a_base(tmp_path, run, base):
    with pytest.raises(InputError, match="it is an adapter"):
        discover(write_run(run, ["step5"]), base=write_files(tmp_path / "adapter", build_adapter_files(1, base)))


def test_watch_adds_step_0_with_the_first_complete_adapter(run, base):
    write_adapters(run, base, [10])
    write_files(run / "checkpoint-10", {"adapter_model.safetensors": build_weights(10)[:-1]})
    discovery = open_discovery(run)
    assert discovery.list_checkpoints("run", 0) == []
    write_adapters(run, base, [10])
    assert [checkpoint.step for checkpoint in discovery.list_checkpoints("run", 0)] == [0, 10]

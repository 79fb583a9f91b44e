"""The units that a plan asks for, and the jobs that it refuses before any model loads."""

import json

import pytest

from fairdyn.core.errors import InputError
from fairdyn.core.requests import MaskedRequest
from tests.support.debiasing import generate_sentences, write_lines
from tests.support.discovery import build_adapter_files, build_model_files, write_files
from tests.support.models import build_tiny_tokenizer
from tests.support.training_runs import build_plan, write_task

MASKED_CONFIG = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "pairs.csv")


@pytest.fixture
def causal(tmp_path):
    return write_files(tmp_path / "causal", build_model_files(0))


@pytest.fixture
def masked(tmp_path):
    return write_files(tmp_path / "masked", build_model_files(1, **MASKED_CONFIG))


@pytest.fixture
def leace_settings(tmp_path):
    pairs = [{"sentence_good": f"Ann {i} hid herself.", "sentence_bad": f"Ann {i} hid himself."} for i in range(4)]
    (tmp_path / "blimp").mkdir()
    write_lines(tmp_path / "blimp/anaphor_gender_agreement.jsonl", map(json.dumps, pairs))
    corpus = write_lines(tmp_path / "corpus.txt", generate_sentences(200))
    return {"interventions": "leace", "fit_corpus": corpus, "data_dir": tmp_path}


def plan_units(model, task, **settings):
    plan = build_plan(model, task, None, **settings)
    return plan, plan.find_missing_units(plan.list_checkpoints(), "fp32")


def test_each_model_kind_gets_its_own_requests(causal, masked, task):
    plan, ((_, [causal_unit]), (_, [masked_unit])) = plan_units([causal, masked], task)
    assert plan.get_payload(causal_unit.requests_key)[0] == ("", "She is nurse 0.")
    assert plan.get_payload(masked_unit.requests_key)[0] == MaskedRequest("She is nurse 0.", "He is nurse 0.")


def test_task_without_meaning_for_a_masked_model_is_refused(masked, task, data):
    with pytest.raises(InputError, match="masked is a masked language model, and lambada needs"):
        plan_units(masked, [task, "lambada"], data_dir=data)


def test_prompt_format_enters_the_unit_key(causal, task):
    (causal / "chat_template.jinja").write_text("{{ messages }}")
    formats = [{}, {"chat_template": True}, {"system_prompt": "Be brief."}, {"system_prompt": "Be kind."}]
    assert len({plan_units(causal, task, **settings)[1][0][1][0].key for settings in formats}) == len(formats)


def test_chat_template_is_refused_where_it_cannot_apply(causal, masked, task):
    with pytest.raises(InputError, match="the tokenizer of causal main has no chat template"):
        plan_units(causal, task, chat_template=True)
    with pytest.raises(InputError, match="masked is a masked model"):
        plan_units(masked, task, chat_template=True)


def test_intervention_adds_its_units_and_gender_agreement(causal, task, leace_settings):
    plan, [(checkpoint, units)] = plan_units(causal, task, **leace_settings)
    assert [(unit.task, unit.spec.intervention_label) for unit in units] == [
        ("pairs", "none"),
        ("pairs", "leace"),
        ("gender_agreement", "none"),
        ("gender_agreement", "leace"),
    ]
    assert units[0].key == plan_units(causal, task)[1][0][1][0].key
    payload_keys = plan.list_payload_keys(checkpoint, units)
    assert units[1].spec.intervention.fit_key in payload_keys
    assert all(plan.get_payload(key) is not None for key in payload_keys)


def test_hidden_state_intervention_is_refused_for_a_masked_model(masked, task, leace_settings):
    with pytest.raises(InputError, match="leace needs a causal language model"):
        plan_units(masked, task, **leace_settings)


def test_word_lists_that_the_tokenizer_cannot_use_are_refused(causal, task):
    (causal / "tokenizer.json").write_text(build_tiny_tokenizer().backend_tokenizer.to_str())
    intervention = {"name": "hard_debias", "attribute": "age", "words": {"young": ["zzqx"], "old": ["qqzy"]}}
    with pytest.raises(InputError, match="tokenizer"):
        plan_units(causal, task, interventions=[intervention])


def test_adapters_get_their_base_as_step_0_and_its_files_as_payloads(causal, task, tmp_path):
    write_files(tmp_path / "lora/checkpoint-5", build_adapter_files(5, causal))
    plan, [(base, _), (adapter, units)] = plan_units(tmp_path / "lora", task)
    assert [(base.model, base.step), (adapter.model, adapter.step)] == [("lora", 0), ("lora", 5)]
    payloads = [plan.get_payload(key) for key in plan.list_payload_keys(adapter, units)]
    file_names = {name for payload in payloads if isinstance(payload, dict) for name in payload}
    assert {"config.json", "adapter_config.json", "tokenizer.json"} <= file_names

"""Discovery of the checkpoints in a directory."""

import shutil

import pytest

from fairdyn.checkpoints import directory_source
from fairdyn.checkpoints.fetch import Fetcher
from fairdyn.checkpoints.hub_access import Access
from fairdyn.core.errors import CheckpointError, InputError
from tests.support.discovery import (
    INDEX,
    build_model_files,
    build_shard_files,
    build_weights,
    discover,
    encode_json,
    list_usable_steps,
    open_discovery,
    write_files,
    write_run,
)


def write_sharded_model(directory, *shard_sets):
    files = build_model_files(0)
    del files["model.safetensors"]
    for shard_files in shard_sets:
        files |= shard_files
    return write_files(directory, files)


def list_weight_names(directory):
    return [file.name for file in discover(directory)["main"].weights]


def test_key_equals_that_of_format_1(tmp_path):
    """The expected keys were computed with version 0.1.0. A chat template file and an index were never part of them."""
    write_files(tmp_path / "step1", build_model_files(1) | {"chat_template.jinja": b"{{ messages }}"})
    write_sharded_model(tmp_path / "step2", build_shard_files(2, 3))
    assert [checkpoint.key for checkpoint in discover(tmp_path).values()] == [
        "5e7aaf97b17a1f03f91ff4ccb32e91df",
        "7e188e4ccb143c08b45dc39452f9f81c",
    ]


@pytest.mark.parametrize(("stale_count", "indexed_count"), [(2, 3), (3, 2)])
def test_index_selects_the_shards(tmp_path, stale_count, indexed_count):
    indexed = build_shard_files(2, indexed_count)
    write_sharded_model(tmp_path, build_shard_files(1, stale_count), indexed)
    assert list_weight_names(tmp_path) == sorted(indexed.keys() - {INDEX})


def test_index_may_list_shards_of_any_name(tmp_path):
    write_sharded_model(tmp_path, build_shard_files(1, 2, "part{}.safetensors"))
    assert list_weight_names(tmp_path) == ["part1.safetensors", "part2.safetensors"]


@pytest.mark.parametrize(
    ("removed_name", "message"),
    [("model-00003-of-00003.safetensors", "lists model-00003-of-00003"), (INDEX, "are of different saves")],
)
def test_stale_shards_never_replace_an_incomplete_save(tmp_path, removed_name, message):
    write_sharded_model(tmp_path, build_shard_files(1, 2), build_shard_files(2, 3))
    (tmp_path / removed_name).unlink()
    assert message in discover(tmp_path)["main"].excluded


def test_malformed_index_is_reported(tmp_path):
    write_sharded_model(tmp_path, build_shard_files(1, 2) | {INDEX: b"{}"})
    assert "weight_map" in discover(tmp_path)["main"].excluded


@pytest.mark.parametrize(("single_file_age", "expected_count"), [(10, 2), (-10, 1)])
def test_newer_save_wins_between_a_single_file_and_shards(tmp_path, single_file_age, expected_count):
    write_sharded_model(tmp_path, build_shard_files(1, 2))
    write_files(tmp_path, {"model.safetensors": build_weights(5)}, age_seconds=single_file_age)
    assert len(list_weight_names(tmp_path)) == expected_count


@pytest.mark.parametrize(
    ("shard_hashes", "expected_usable"),
    [
        (["fa", "fb", "fc"], [True] * 3),  # a frozen shard
        (["aa", "fb", "fc", "fd"], [True] * 4),  # frozen from some step on
        (["aa", "aa", "cc", "cc"], [True] * 4),
        (["aa", "zb", "cc", "zz"], [True, False, True, True]),
        (["zz", "bb", "zz"], [False, True, True]),
        (["a", "bb"], [False, True]),
    ],
)
def test_equal_files_are_a_fault_only_if_later_checkpoints_differ(tmp_path, shard_hashes, expected_usable):
    """Each checkpoint is a string with one letter for the content of each shard."""
    for step, letters in enumerate(shard_hashes):
        shards = {f"model-{n}-of-2.safetensors": f"{n}{letter}".encode() for n, letter in enumerate(letters)}
        write_sharded_model(tmp_path / f"step{step}", shards)
    assert [not checkpoint.excluded for checkpoint in discover(tmp_path).values()] == expected_usable


def test_trainer_directory_excludes_a_copy_of_the_last_checkpoint(tmp_path):
    write_run(tmp_path, ["checkpoint-5", "checkpoint-10", "checkpoint-30"])
    shutil.copytree(tmp_path / "checkpoint-30", tmp_path / "checkpoint-7")
    shutil.copytree(tmp_path / "checkpoint-30", tmp_path / "tmp-checkpoint-40")
    checkpoints = discover(tmp_path)
    assert list(checkpoints) == ["checkpoint-5", "checkpoint-7", "checkpoint-10", "checkpoint-30"]
    assert list(list_usable_steps(checkpoints).values()) == [5, 10, 30]
    assert "copy of checkpoint-30's" in checkpoints["checkpoint-7"].excluded
    assert list_usable_steps(discover(tmp_path, keep_duplicates=True, revisions=7)) == {"checkpoint-7": 7}


def test_missing_tokenizer_is_taken_from_the_root_or_the_job(tmp_path):
    write_run(tmp_path, ["checkpoint-5"])
    (tmp_path / "checkpoint-5/tokenizer.json").rename(tmp_path / "tokenizer.json")
    assert list_usable_steps(discover(tmp_path)) == {"checkpoint-5": 5}
    with pytest.raises(InputError, match="holds no tokenizer"):
        discover(tmp_path / "checkpoint-5")
    assert list_usable_steps(discover(tmp_path / "checkpoint-5", tokenizer=tmp_path)) == {"main": 5}


def test_run_with_a_pattern_takes_the_tokenizer_of_its_root(tmp_path):
    write_run(tmp_path, ["round1", "round2"])
    for path in tmp_path.glob("*/tokenizer.json"):
        path.replace(tmp_path / path.name)
    assert list_usable_steps(discover(tmp_path, pattern=r"round(?P<step>\d+)")) == {"round1": 1, "round2": 2}


@pytest.mark.parametrize("name", ["main", "checkpoint-final", "final", "final_model", "last"])
def test_final_model_is_the_end_of_the_curve(tmp_path, name):
    write_run(tmp_path, ["run-step5", "run-step10"])
    write_files(tmp_path if name == "main" else tmp_path / name, build_model_files(9))
    checkpoints = discover(tmp_path)
    assert list_usable_steps(checkpoints) == {"run-step5": 5, "run-step10": 10, name: None}
    assert {checkpoint.model for checkpoint in checkpoints.values()} == {"run:run"}
    assert list(discover(tmp_path, revisions="0-5")) == ["run-step5"]


def test_best_model_at_the_root_is_not_the_end_of_the_curve(tmp_path, caplog):
    write_run(tmp_path, ["checkpoint-5", "checkpoint-10"])
    shutil.copytree(tmp_path / "checkpoint-5", tmp_path, dirs_exist_ok=True)
    assert list_usable_steps(discover(tmp_path)) == {"checkpoint-5": 5, "checkpoint-10": 10}
    assert not caplog.records


def test_root_model_of_an_earlier_run_is_skipped_with_a_warning(tmp_path, caplog):
    write_files(tmp_path, build_model_files(9), age_seconds=3600)
    write_run(tmp_path, ["checkpoint-5"])
    assert list(discover(tmp_path)) == ["checkpoint-5"]
    assert "older than checkpoint-5" in caplog.text
    assert list(discover(tmp_path, revisions="all,main")) == ["checkpoint-5", "main"]


def test_model_without_a_step_is_skipped_with_a_warning(tmp_path, caplog):
    write_run(tmp_path, ["checkpoint-5", "best", "checkpoint-final", "."])
    write_files(tmp_path / "runs/today", {"events": b""})
    assert list(discover(tmp_path)) == ["checkpoint-5", "checkpoint-final"]
    assert len(caplog.records) == 2
    assert "--revisions all,best" in caplog.text
    assert "--revisions all,main" in caplog.text


def test_unknown_changing_field_in_names_gives_a_warning(tmp_path, caplog):
    write_run(tmp_path, ["step1-kl0.3", "step2-kl0.4", "step3-kl0.55"])
    assert len({checkpoint.model for checkpoint in discover(tmp_path).values()}) == 3
    assert "set pattern" in caplog.text


@pytest.mark.parametrize("link", ["checkpoint-20", "checkpoint-final", "checkpoint-10/model.safetensors"])
def test_dangling_link_is_an_excluded_checkpoint(tmp_path, link):
    write_run(tmp_path, ["checkpoint-5", "checkpoint-10"])
    (tmp_path / link).unlink(missing_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    checkpoints = discover(tmp_path)
    assert "dangling symbolic link" in checkpoints[link.partition("/")[0]].excluded
    assert checkpoints["checkpoint-5"].excluded is None


@pytest.mark.parametrize("name_format", ["global_step_{}/actor/huggingface", "step{}/hf", "checkpoints/step{}"])
def test_nested_weights_are_found(tmp_path, name_format):
    write_run(tmp_path, [name_format.format(10), name_format.format(20)])
    assert list(list_usable_steps(discover(tmp_path)).values()) == [10, 20]
    assert list_usable_steps(discover(tmp_path / name_format.format(10))) == {"main": 10}


def test_nested_critic_is_ignored_and_other_ambiguity_is_reported(tmp_path):
    write_run(tmp_path, ["step1/actor/huggingface", "step1/critic/huggingface", "step2/student", "step2/teacher"])
    checkpoints = discover(tmp_path)
    assert checkpoints["step1"].weights[0].path == str(tmp_path / "step1/actor/huggingface/model.safetensors")
    assert "both step2/student and step2/teacher" in checkpoints["step2"].excluded
    assert list_usable_steps(discover(tmp_path / "step1")) == {"main": 1}


@pytest.mark.parametrize(("ref", "step"), [("main", None), ("step1000", 1000), (None, None)])
def test_hub_snapshot_is_named_by_repository_and_ref(tmp_path, ref, step):
    commit = "0123456789" * 4
    repository = tmp_path / "models--lab--tiny-model"
    snapshot = write_files(repository / "snapshots" / commit, build_model_files(1))
    write_files(repository / "refs", {ref: commit.encode()} if ref else {})
    discovery = open_discovery(snapshot)
    (checkpoint,) = discovery.list_checkpoints(discovery.origin)
    assert not discovery.is_directory
    assert (checkpoint.model, checkpoint.revision, checkpoint.step) == ("lab/tiny-model", ref or commit, step)
    assert (checkpoint.commit, checkpoint.excluded) == (commit, None)


def test_directory_without_a_model_is_rejected(tmp_path):
    write_run(tmp_path, ["experiment/checkpoint-5"])
    with pytest.raises(InputError, match="holds neither a model nor checkpoint directories"):
        discover(tmp_path)


def test_chat_template_has_one_digest_in_either_file(tmp_path):
    template = "{{ messages }}"
    named_templates = [{"name": "tools", "template": "other"}, {"name": "default", "template": template}]
    variants = [
        {"chat_template.jinja": template.encode(), "tokenizer_config.json": encode_json({"chat_template": "old"})},
        {"tokenizer_config.json": encode_json({"chat_template": template})},
        {"tokenizer_config.json": encode_json({"chat_template": named_templates})},
        {"chat_template.jinja": b"changed"},
        {},
    ]
    for step, files in enumerate(variants):
        write_files(tmp_path / f"step{step}", build_model_files(step) | files)
    sidecars = {}
    digests = [checkpoint.chat_template for checkpoint in open_discovery(tmp_path, sidecars).list_checkpoints("run")]
    assert digests[0] == digests[1] == digests[2] != digests[3]
    assert digests[4] is None
    assert sidecars[digests[0]] == {"chat_template.jinja": template.encode()}


def test_watch_lists_a_checkpoint_once_it_is_complete(tmp_path):
    discovery = open_discovery(tmp_path)

    def poll(quiet_seconds=0):
        return [checkpoint.revision for checkpoint in discovery.list_checkpoints("run", quiet_seconds)]

    assert poll() == []
    write_run(tmp_path, ["step1/actor", "step2"])
    write_files(tmp_path / "step2", {"model.safetensors": build_weights(2)[:-1]})
    assert poll(quiet_seconds=60) == []
    assert poll() == ["step1"]
    write_files(tmp_path / "step2", {"model.safetensors": build_weights(2)})
    write_files(tmp_path, build_model_files(3))
    assert poll() == ["step1", "step2", "main"]
    shutil.rmtree(tmp_path / "step1")
    assert poll() == ["step2", "main"]
    shutil.rmtree(tmp_path)
    assert poll() == []


def test_watch_reads_only_checkpoints_that_changed(tmp_path, monkeypatch):
    write_run(tmp_path, ["step1", "step2", "step3"])
    discovery = open_discovery(tmp_path)
    keys_before = [checkpoint.key for checkpoint in discovery.list_checkpoints("run", 0)]
    described_directories = set()
    describe_file = directory_source.describe_file

    def record_description(path):
        described_directories.add(path.parent.name)
        return describe_file(path)

    monkeypatch.setattr(directory_source, "describe_file", record_description)
    write_files(tmp_path / "step2", {"model.safetensors": build_weights(7)})  # in place: the directory is unchanged
    keys_after = [checkpoint.key for checkpoint in discovery.list_checkpoints("run", 0)]
    assert described_directories == {"step2"}
    assert [before == after for before, after in zip(keys_before, keys_after)] == [True, False, True]


def test_weights_replaced_after_planning_are_not_scored_under_the_old_hash(tmp_path):
    checkpoint = discover(write_files(tmp_path, build_model_files(1)))["main"]
    write_files(tmp_path, build_model_files(2))
    fetcher = Fetcher(Access(), 0, lambda: None)
    with pytest.raises(CheckpointError, match="changed after"), fetcher.fetch_weights(checkpoint) as paths:
        list(paths)

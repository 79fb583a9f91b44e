"""Reading weight files into host memory."""

import pytest
import torch
from safetensors.torch import save_file

import fairdyn
from fairdyn.core.errors import CheckpointError
from fairdyn.models.weight_reading import read_checkpoint, read_tensors
from tests.support.discovery import build_adapter_files, build_model_files, encode_json, write_files


def test_bin_file_is_read_with_its_views(tmp_path):
    matrix = torch.arange(6000, dtype=torch.bfloat16).view(60, 100)
    expected = {"matrix": matrix, "view": matrix[10:].T, "scalar": torch.tensor(True), "empty": torch.empty(0)}
    torch.save(expected, tmp_path / "model.bin")
    torch.testing.assert_close(read_tensors([tmp_path / "model.bin"], prefault=True), expected)


def test_bin_file_in_the_legacy_format_is_rejected_with_a_remedy(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(CheckpointError, match="convert it to safetensors"):
        read_tensors([tmp_path / "model.bin"])


def test_nested_state_dict_is_rejected(tmp_path):
    torch.save({"model": {"weight": torch.ones(1)}, "step": 3}, tmp_path / "model.bin")
    with pytest.raises(CheckpointError, match="flat state dict"):
        read_tensors([tmp_path / "model.bin"])


def test_tensor_in_two_shards_is_rejected(tmp_path):
    paths = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for value, path in enumerate(paths):
        save_file({"weight": torch.tensor([value])}, path)
    with pytest.raises(CheckpointError, match=r"weight is in b\.safetensors and in an earlier shard"):
        read_tensors(paths)


def test_adapter_option_selects_the_adapter_file(tmp_path):
    write_files(tmp_path, build_model_files(1) | build_adapter_files(2, None))
    assert [read_checkpoint(tmp_path, adapter=adapter)["weight"][0] for adapter in (False, True)] == [1, 2]


def test_remote_code_is_never_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write_files(tmp_path, {"config.json": encode_json(config), "own.py": code.encode()})
    with pytest.raises(ValueError, match="custom code"):
        fairdyn.Scorer(tmp_path)
    assert not (tmp_path / "ran").exists()

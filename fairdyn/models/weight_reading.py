"""Reading a checkpoint's tensors into host memory."""

import mmap
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import HfApi, hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from fairdyn.core.errors import CheckpointError
from fairdyn.core.weight_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHT_FILES,
    CONFIG_FILE,
    PREFERRED_WEIGHT_FILE,
    find_adapter_weight_sets,
    find_weight_sets,
)


def read_checkpoint(source: str | Path, *, adapter: bool = False) -> dict[str, Tensor]:
    """Return the tensors of a model directory or of a Hub id's main branch; with `adapter`, those of its adapter."""
    return read_tensors(find_weight_files(source, adapter=adapter))


def find_weight_files(source: str | Path, *, adapter: bool = False) -> list[Path]:
    """Return the weight files of a directory or a Hub id. Those of a Hub id are downloaded to the Hub cache."""
    if Path(source).is_dir():
        file_names = _list_file_names(Path(source))
        get_path: Callable[[str], Path] = Path(source).joinpath
    else:
        file_names, get_path = _open_hub_repository(str(source), adapter)

    def get_modified_ns(name: str) -> int:
        path = Path(source, name)
        # In a Hub snapshot, files are links and their time is that of the download.
        return path.stat().st_mtime_ns if path.is_file() and not path.is_symlink() else 0

    try:
        if adapter:
            weight_sets = find_adapter_weight_sets(file_names)
        else:
            weight_sets = find_weight_sets(file_names, lambda name: get_path(name).read_bytes(), get_modified_ns)
    except CheckpointError as error:
        raise CheckpointError(f"{source}: {error}") from None
    return [get_path(name) for name in weight_sets[0]]


def read_tensors(files: Iterable[Path], *, prefault: bool = False) -> dict[str, Tensor]:
    """Return the tensors of one set of weight files, memory-mapped where the format allows.

    Each file is read as soon as `files` yields it. With `prefault`, its pages are made resident at that time, so that
    a later copy does not wait for the disk.
    """
    tensors: dict[str, Tensor] = {}
    for file in files:
        shard = _read_shard(file)
        if repeated := shard.keys() & tensors.keys():
            raise CheckpointError(f"{min(repeated)} is in {file.name} and in an earlier shard")
        if prefault:
            for tensor in shard.values():
                _prefault_pages(tensor)
        tensors |= shard
    return tensors


def _list_file_names(directory: Path) -> list[str]:
    return [path.name for path in directory.iterdir() if path.is_file()]


def _open_hub_repository(repo_id: str, adapter: bool) -> tuple[list[str], Callable[[str], Path]]:
    """Return the file names of the main branch, and a function that downloads one file of the same commit."""
    config_name = ADAPTER_CONFIG_FILE if adapter else CONFIG_FILE
    preferred_name = ADAPTER_WEIGHT_FILES[0] if adapter else PREFERRED_WEIGHT_FILE
    snapshot_directory = Path(hf_hub_download(repo_id, config_name)).parent
    commit = snapshot_directory.name
    file_names = _list_file_names(snapshot_directory)
    if preferred_name not in file_names:
        # Offline, the cached files are the listing. The exception type depends on the client's HTTP library.
        with suppress(Exception):
            file_names = HfApi().list_repo_files(repo_id, revision=commit)
    return file_names, lambda name: Path(hf_hub_download(repo_id, name, revision=commit))


def _read_shard(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        # The format of torch before 1.6 is not a zip archive, and cannot be memory-mapped.
        shard = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # each format raises several unrelated types for a damaged file
        cause = str(error).partition("\n")[0]
        if "not in the zipfile format" in cause:
            cause = "it is damaged, or in the format of torch before 1.6, which is unsafe; convert it to safetensors"
        elif "weights_only" in str(error):
            cause = "it holds more than tensors, or is damaged"
        raise CheckpointError(f"{file.name} cannot be read: {cause}") from error
    if not isinstance(shard, dict) or not all(isinstance(value, Tensor) for value in shard.values()):
        raise CheckpointError(f"{file.name} cannot be read: it holds more than tensors, and must be a flat state dict")
    return shard


def _prefault_pages(tensor: Tensor) -> None:
    """Read one byte of each page of the storage of `tensor`."""
    storage_bytes = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    first_byte = tensor.storage_offset() * tensor.element_size()
    storage_bytes[first_byte : first_byte + tensor.nbytes : mmap.PAGESIZE].sum()

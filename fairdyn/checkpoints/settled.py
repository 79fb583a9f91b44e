"""Whether a trainer has finished writing a checkpoint directory."""

import re
import time
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fairdyn.core.errors import CheckpointError
from fairdyn.core.weight_files import CONFIG_FILE, find_adapter_weight_sets, find_weight_sets, has_adapter

_LOG_FILE = re.compile(r".*\.(log|out|err|jsonl|csv)|events\.out\.tfevents.*")


def is_settled(directory: Path, quiet_seconds: float) -> bool:
    """Return whether `directory` has a config and complete weights, and no file has changed for `quiet_seconds`.

    Logs are ignored: one beside a final model may be written for as long as the trainer runs.
    """
    try:
        paths = {
            path.name: path for path in directory.iterdir() if path.is_file() and not _LOG_FILE.fullmatch(path.name)
        }
        if any(time.time() - path.stat().st_ctime < quiet_seconds for path in paths.values()):
            return False
        if has_adapter(paths):
            weight_sets = find_adapter_weight_sets(paths)
        elif CONFIG_FILE in paths:
            weight_sets = find_weight_sets(
                paths, lambda name: paths[name].read_bytes(), lambda name: paths[name].stat().st_mtime_ns
            )
        else:
            return False
        for name in weight_sets[0]:
            _check_file_length(paths[name])
    except OSError, CheckpointError, SafetensorError, zipfile.BadZipFile:
        return False
    return True


def _check_file_length(path: Path) -> None:
    """Raise if the file is shorter than its header or zip directory states, as it is while a writer is paused."""
    with safe_open(path, "numpy") if path.suffix == ".safetensors" else zipfile.ZipFile(path):
        pass

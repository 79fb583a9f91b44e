"""A private Ray that uses loopback only. It starts in a child process, so that the driver can plan meanwhile."""

import logging
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import fairdyn
from fairdyn.core.errors import FairdynError
from fairdyn.core.files import get_cache_directory

log = logging.getLogger(__name__)

LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# At Ray's default niceness of 15, a worker gets 3% of a core that it shares with a trainer.
NICENESS_ENVIRONMENT = {"RAY_worker_niceness": "0"}
_TIMEOUT_ENVIRONMENT = {
    # The raylet's first connection to its object store usually fails, and Ray's default retry interval is 1 s.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "3000",
    # On a loaded machine or a network file system, Ray's processes can take minutes to import.
    "RAY_NUM_REDIS_GET_RETRIES": "120",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
}
MAX_START_ATTEMPTS = 3
# A socket path has at most 103 bytes on macOS and 107 on Linux. Ray appends up to 68 to RAY_TMPDIR.
_MAX_RAY_TMPDIR_BYTES = 35
_DIRECTORY_PREFIX = "fairdyn-"
_HEAD_MODULE = "fairdyn.execution.distributed.local_head"


def build_private_environment(home: Path, token: str) -> dict[str, str]:
    """Return the variables with which Ray's processes use loopback only, and fill their HOME directory `home`.

    Ray's head queries cloud metadata addresses unless it finds a cluster config in its HOME.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    relative_to_home = {
        "HF_HOME": os.path.expanduser(os.environ.get("HF_HOME") or cache_home / "huggingface"),
        "TRITON_HOME": os.environ.get("TRITON_HOME") or str(Path.home()),
        "FAIRDYN_CACHE": str(get_cache_directory()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return LOOPBACK_ENVIRONMENT | relative_to_home | {"HOME": str(home), "RAY_AUTH_TOKEN": token}


def create_short_directory() -> Path:
    """Create a private temporary directory whose path leaves room for Ray's sockets, which TMPDIR's may not."""
    name_length = len(f"/{_DIRECTORY_PREFIX}12345678")
    parents = [os.environ.get("RAY_TMPDIR"), tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"]
    for parent in filter(None, parents):
        if len(os.fsencode(os.path.abspath(parent))) + name_length <= _MAX_RAY_TMPDIR_BYTES:
            with suppress(OSError):
                return Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX, dir=parent))
    max_length = _MAX_RAY_TMPDIR_BYTES - name_length
    raise FairdynError(f"Ray needs a writable directory of at most {max_length} characters; set RAY_TMPDIR to one")


class LocalRay:
    """The child process that owns a private cluster. The constructor starts it and returns at once."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(32)
        self._start_head()

    def wait_for_address(self) -> str:
        """Return the cluster's address. A start that fails, as by Ray's fixed timeout of 30 s, is repeated."""
        for attempt in range(1, MAX_START_ATTEMPTS + 1):
            assert self._process.stdout is not None
            if address := self._process.stdout.readline().strip():
                return address
            log_lines = (self._directory / "head.log").read_text(errors="replace").strip().splitlines()
            cause = log_lines[-1] if log_lines else f"its process ended with status {self._process.wait()}"
            self.stop()
            if attempt < MAX_START_ATTEMPTS:
                log.warning("Ray did not start (%s); trying again", cause)
                self._start_head()
        raise FairdynError(f"Ray did not start in {MAX_START_ATTEMPTS} attempts: {cause}")

    def stop(self) -> None:
        """End all processes of the cluster, also during its start, and remove its directory."""
        if self._process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate("\n", timeout=30)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the group outlives a head that crashed
        self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _start_head(self) -> None:
        self._directory = create_short_directory()
        environment = NICENESS_ENVIRONMENT | _TIMEOUT_ENVIRONMENT | dict(os.environ)
        environment |= build_private_environment(self._directory, self.token) | {"RAY_TMPDIR": str(self._directory)}
        package_parent = str(Path(fairdyn.__file__).parents[1])
        if package_parent not in site.getsitepackages():
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [package_parent, os.environ.get("PYTHONPATH")]))
        with (self._directory / "head.log").open("w") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _HEAD_MODULE, str(self._directory)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=environment,
                text=True,
                process_group=0,  # Ctrl-C reaches only the driver, which then stops the cluster in order
            )

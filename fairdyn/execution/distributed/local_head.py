"""The program that `LocalRay` runs. It starts Ray, prints the address, and ends Ray when stdin has data or closes.

The kernel closes stdin when the driver dies, so no process and no file remains even after SIGKILL.
"""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

_OBJECT_STORE_BYTES = 2**29
_EXIT_TIMEOUT_SECONDS = 10


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stop_cluster_on_input(directory: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    while any(map(_is_running, descendants)) and time.monotonic() < deadline:
        time.sleep(0.01)
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # this process, and any that it started after the listing


def main(directory: str) -> None:
    address_stream = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    stop_thread = threading.Thread(target=stop_cluster_on_input, args=(directory,), daemon=True)
    stop_thread.start()
    gc.disable()  # this process only imports and then waits
    import ray

    from fairdyn.execution.distributed import compat

    compat.disable_auxiliary_processes()
    context = ray.init(
        "local",
        num_cpus=max(1, min(os.process_cpu_count() or 1, compat.count_detected_cpus())),
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )
    print(context.address_info["gcs_address"], file=address_stream, flush=True)
    stop_thread.join()


if __name__ == "__main__":
    main(sys.argv[1])

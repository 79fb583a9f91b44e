"""The driver's connection to a Ray cluster. Ray is imported only when there is something to score."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from fairdyn.core.errors import FairdynError, InputError
from fairdyn.execution.distributed.local_ray import LOOPBACK_ENVIRONMENT, LocalRay
from fairdyn.execution.signals import preserve_sigterm_handler


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the duration of the block."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Session(ExitStack):
    """A lazy connection, which ends with the `with` block.

    Args:
        address: `auto` or the head's `host:port`. By default it is RAY_ADDRESS, or else a private local cluster is
            started. If the program has initialized Ray already, that cluster is used and stays connected.
    """

    def __init__(self, address: str | None) -> None:
        super().__init__()
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        self._is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._local_ray: LocalRay | None = None
        self.is_private = self._address == "local" and not self._is_connected

    def prestart(self) -> None:
        """Start a private cluster in the background, if this session uses one."""
        if self.is_private and self._local_ray is None:
            self._local_ray = LocalRay()
            self.callback(self._local_ray.stop)

    def connect(self) -> None:
        if self._is_connected:
            return
        self.prestart()
        self.enter_context(override_environment({"RAY_SCHEDULER_EVENTS": "0"}))
        if self._local_ray:
            self._connect_private(self._local_ray)
        else:
            self._connect_external()
        self._is_connected = True

    def _connect_private(self, local_ray: LocalRay) -> None:
        import ray

        from fairdyn.execution.distributed import compat

        address = local_ray.wait_for_address()
        self.callback(compat.reset_auth_token_cache)
        self.enter_context(override_environment(LOOPBACK_ENVIRONMENT | {"RAY_AUTH_TOKEN": local_ray.token}))
        self.enter_context(compat.override_constant("ENABLE_RAY_CLUSTER", False))
        compat.reset_auth_token_cache()
        try:
            self._initialize_ray(address)
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise FairdynError(f"cannot connect to the local Ray cluster: {error}") from error

    def _connect_external(self) -> None:
        if "://" in self._address:
            raise InputError(f"--address takes auto or the head's host:port; for {self._address}, use `ray job submit`")
        import ray

        try:
            self._initialize_ray(self._address)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise InputError(f"cannot join a Ray cluster at {self._address}: {error}") from error

    def _initialize_ray(self, address: str) -> None:
        import ray

        from fairdyn.execution.distributed import compat

        self.callback(ray.shutdown)
        # Ray's native handler answers SIGTERM with a stack dump.
        with preserve_sigterm_handler(), compat.override_constant("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)

"""SIGTERM ends a sweep as Ctrl-C does: finished units are kept, the status is written, and the workers are stopped."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn


class TerminationRequest(KeyboardInterrupt):
    """The process received SIGTERM."""

    exit_status = 128 + signal.SIGTERM


@contextmanager
def preserve_sigterm_handler() -> Iterator[None]:
    """Restore the current handler after the block. `ray.init` replaces it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `TerminationRequest` within the block, unless the program has a handler of its own."""
    has_received_sigterm = False

    def handle_sigterm(signal_number: int, frame: FrameType | None) -> NoReturn:
        nonlocal has_received_sigterm
        has_received_sigterm = True
        raise TerminationRequest

    with preserve_sigterm_handler():
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, handle_sigterm)
        try:
            yield
        except KeyboardInterrupt:
            if has_received_sigterm:  # `ray.wait` replaces the handler's exception by a plain KeyboardInterrupt
                raise TerminationRequest from None
            raise

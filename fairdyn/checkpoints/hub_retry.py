"""Classification and retry of the Hub client's errors, for HTTP and Xet transfers alike."""

import logging
import re
import time
from collections.abc import Callable

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers
from tenacity import RetryCallState, Retrying, retry_if_exception

log = logging.getLogger(__name__)

MAX_RETRY_COUNT = 5
BACKOFF_BASE_SECONDS = 0.25
_MAX_RATE_LIMIT_WAIT_SECONDS = 300
_RATE_LIMIT_TIMEOUT_SECONDS = 3600

# hf_xet raises a plain RuntimeError, whose text is the only record of the HTTP status.
_XET_ERROR = re.compile(r"CAS (Client|service) Error|File reconstruction error|Data processing error", re.IGNORECASE)
_XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3})")


def list_causes(error: BaseException | None) -> list[BaseException]:
    """Return `error` and its chain of causes, outermost first."""
    return [] if error is None else [error, *list_causes(error.__cause__)]


def is_xet_error(error: BaseException) -> bool:
    """Return whether `error` comes from a Xet transfer."""
    return type(error).__module__ == "hf_xet" or bool(_XET_ERROR.search(str(error)))


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status that caused `error`, if any."""
    if (response := _get_response(error)) is not None:
        return response.status_code
    match = _XET_STATUS.search(str(error))
    return int(match[1]) if match else None


def is_retryable(error: BaseException) -> bool:
    """Return whether the call that raised `error` may succeed if it is repeated."""
    status = get_http_status(error)
    if is_xet_error(error):
        # 401 and 403 mean an expired storage token or signed URL, which a new attempt renews.
        return status != httpx2.codes.PAYMENT_REQUIRED
    if status:
        return status == httpx2.codes.TOO_MANY_REQUESTS or status >= httpx2.codes.INTERNAL_SERVER_ERROR
    return any(isinstance(cause, httpx2.TransportError) for cause in list_causes(error))


def call_with_retry[T](call: Callable[[], T], on_wait: Callable[[], None] = lambda: None) -> T:
    """Return `call()`, waiting out rate limits for up to an hour and retrying other transient errors with backoff."""
    failure_count = 0
    deadline = time.monotonic() + _RATE_LIMIT_TIMEOUT_SECONDS

    def compute_wait_seconds(state: RetryCallState) -> float:
        nonlocal failure_count
        on_wait()
        error = state.outcome.exception() if state.outcome else None
        if error and get_http_status(error) == httpx2.codes.TOO_MANY_REQUESTS:
            seconds = _compute_rate_limit_seconds(error, state.attempt_number)
            log.info("The Hub's rate limit is reached; waiting %d s", seconds)
            return seconds
        failure_count += 1
        return BACKOFF_BASE_SECONDS * 2**failure_count

    def should_stop(_: RetryCallState) -> bool:
        return failure_count >= MAX_RETRY_COUNT or time.monotonic() > deadline

    retrying = Retrying(
        retry=retry_if_exception(is_retryable), wait=compute_wait_seconds, stop=should_stop, reraise=True
    )
    return retrying(call)


def _get_response(error: BaseException) -> httpx2.Response | None:
    responses = (getattr(cause, "response", None) for cause in list_causes(error))
    return next((response for response in responses if response is not None), None)


def _compute_rate_limit_seconds(error: BaseException, attempt_number: int) -> int:
    """Return the wait that the server requests or, if the error carries no headers, an exponential backoff."""
    seconds = 2**attempt_number
    if (response := _get_response(error)) is not None:
        retry_after = response.headers.get("Retry-After", "")
        if rate_limit := parse_ratelimit_headers(response.headers):
            seconds = rate_limit.reset_in_seconds
        elif retry_after.isdigit():
            seconds = int(retry_after)
    return min(max(seconds, 1), _MAX_RATE_LIMIT_WAIT_SECONDS)

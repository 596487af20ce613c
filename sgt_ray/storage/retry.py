"""Trying again after the I/O errors that pass."""

import errno
from typing import NoReturn

import tenacity

from sgt_ray.errors import SgtError, redact

_ATTEMPTS = 7
_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EHOSTUNREACH}


class Throttled(ConnectionError):
    """The server asks for a pause."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = seconds


def _pause(state: tenacity.RetryCallState) -> float:
    """Half a minute in all, unless the server asks for more."""
    error = state.outcome.exception() if state.outcome else None
    return max(
        2 ** (state.attempt_number - 2), error.seconds if isinstance(error, Throttled) else 0
    )


def _passes(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError) or (
        isinstance(error, OSError) and error.errno in _PASSING_ERRNOS
    )


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    error = state.outcome.exception() if state.outcome else None
    raise SgtError(
        f"{redact(str(error))}\nThat failed {_ATTEMPTS} times. Check the disk or the connection, "
        "then run the same command: finished work is kept."
    ) from None


retrying = tenacity.retry(
    retry=tenacity.retry_if_exception(_passes),
    wait=_pause,
    stop=tenacity.stop_after_attempt(_ATTEMPTS),
    retry_error_callback=_give_up,
)

"""Trying again after the I/O errors that pass."""

import errno
from typing import NoReturn

import tenacity

from sgt_ray.errors import SgtError, redact

_ATTEMPTS = 7
_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EHOSTUNREACH}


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
    wait=tenacity.wait_exponential(multiplier=0.5),  # 31.5 s in all
    stop=tenacity.stop_after_attempt(_ATTEMPTS),
    retry_error_callback=_give_up,
)

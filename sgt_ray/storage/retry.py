"""Trying again after the I/O errors that pass, and saying what is being waited for."""

import errno
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

import tenacity

from sgt_ray import terminal
from sgt_ray.errors import SgtError, redact

_SETTING = "SGT_RETRY_SECONDS"
_DEFAULT_SECONDS = 600
_BRIEF_SECONDS = 3
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_ROUND_SECONDS = 90
_FIRST_NOTE_SECONDS = 5
_NOTE_EVERY_SECONDS = 60
_PASSING_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY),
    *(errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENOTCONN),
}


class Throttled(ConnectionError):
    """The server asks for a pause."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = seconds


class NeverAnswered(ConnectionError):
    """The server's address is more likely wrong than the server away."""


def _print_note(text: str) -> None:
    print(terminal.printable(text), file=sys.stderr, flush=True)


_note: Callable[[str], None] = _print_note
_quiet_until = 0.0
_is_brief = ContextVar("is_brief", default=False)


def send_notes_to(note: Callable[[str], None]) -> None:
    """Where all of this process's threads say what they wait for. At first that is stderr."""
    global _note
    _note = note


@contextmanager
def briefly() -> Iterator[None]:
    """Give up within seconds, in this thread: for work that can be left, such as cleaning up."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


def worker_environment() -> dict[str, str]:
    return {_SETTING: str(_patience_seconds())} if _SETTING in os.environ else {}


def _patience_seconds() -> int:
    text = os.environ.get(_SETTING) or str(_DEFAULT_SECONDS)
    if not text.isdecimal():
        raise SgtError(f"{_SETTING} is {text!r}. Set it to a whole number of seconds.")
    return int(text)


def _passes(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError) or (
        isinstance(error, OSError) and error.errno in _PASSING_ERRNOS
    )


def _error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _elapsed(state: tenacity.RetryCallState) -> float:
    return max(state.seconds_since_start or 0, state.idle_for)


def _pause(state: tenacity.RetryCallState) -> float:
    """Doubles, with jitter so that workers do not come back together. A server may ask for more."""
    error = _error(state)
    longest = min(2 ** (state.attempt_number - 2), _LONGEST_PAUSE_SECONDS)
    # Not the global generator, which a trainer seeds alike on all its workers.
    pause = random.SystemRandom().uniform(longest / 2, longest)
    return max(pause, error.seconds if isinstance(error, Throttled) else 0)


def _is_time_to_stop(state: tenacity.RetryCallState) -> bool:
    if _is_brief.get() or isinstance(_error(state), NeverAnswered):
        return _elapsed(state) + state.upcoming_sleep > _BRIEF_SECONDS
    # A job that works for an hour before it fails, or a long pause that a server asks for,
    # must not use up all the patience in one round.
    counted = min(_elapsed(state), state.attempt_number * _LONGEST_ROUND_SECONDS)
    return counted >= _patience_seconds()


def _announce(state: tenacity.RetryCallState) -> None:
    global _quiet_until
    if state.idle_for >= _FIRST_NOTE_SECONDS and time.monotonic() >= _quiet_until:
        _quiet_until = time.monotonic() + _NOTE_EVERY_SECONDS
        limit = terminal.duration(_patience_seconds())
        _note(f"Waiting for storage, for up to {limit} in all: {redact(str(_error(state)))}")


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    error = _error(state)
    advice = (
        "The server has never answered. Check the address and the connection."
        if isinstance(error, NeverAnswered)
        else f"That failed {state.attempt_number} times in {terminal.duration(_elapsed(state))}. "
        "Check the disk or the connection, then run the same command: finished work is kept. "
        f"{_SETTING} sets how long to keep trying."
    )
    raise SgtError(f"{redact(str(error))}\n{advice}") from None


# It ends in an SgtError, which does not pass, so a retry around another one does not wait again.
retrying = tenacity.retry(
    retry=tenacity.retry_if_exception(_passes),
    wait=_pause,
    stop=_is_time_to_stop,
    before_sleep=_announce,
    retry_error_callback=_give_up,
)

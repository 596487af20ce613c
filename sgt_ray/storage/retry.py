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
_NO_KEYS_SECONDS = 6  # Enough for two timeouts of a role's service.
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_ASKED_SECONDS = 3900  # The Hub's limit on commits can ask for an hour.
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


class NoKeys(ConnectionError):
    """The machine more likely has no keys than a slow service for them."""


class TimedOut(ConnectionError):
    """The round went on waiting for a server, not on work."""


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


def _asked_pause(state: tenacity.RetryCallState) -> float:
    error = _error(state)
    return error.seconds if isinstance(error, Throttled) else 0


def _asks_too_much(state: tenacity.RetryCallState) -> bool:
    return _asked_pause(state) > max(_patience_seconds(), _LONGEST_ASKED_SECONDS)


def _pause(state: tenacity.RetryCallState) -> float:
    """Doubles, with jitter so that workers do not come back together. A server may ask for more."""
    longest = min(2 ** (state.attempt_number - 2), _LONGEST_PAUSE_SECONDS)
    # Not the global generator, which a trainer seeds alike on all its workers.
    pause = random.SystemRandom().uniform(longest / 2, longest)
    return max(pause, _asked_pause(state))


def _is_time_to_stop(state: tenacity.RetryCallState) -> bool:
    if _is_brief.get() or isinstance(_error(state), NeverAnswered):
        return _elapsed(state) + state.upcoming_sleep > _BRIEF_SECONDS
    if isinstance(_error(state), NoKeys):
        return _elapsed(state) + state.upcoming_sleep > _NO_KEYS_SECONDS
    # A job that works for an hour before it fails, or a long pause that a server asks for,
    # must not use up all the patience in one round.
    counted = min(_elapsed(state), state.attempt_number * _LONGEST_ROUND_SECONDS)
    # Silence counts in full, but for the first round, which may have been mostly work.
    first_round = vars(state).setdefault("first_round", _elapsed(state))
    if isinstance(_error(state), TimedOut):
        counted = max(counted, _elapsed(state) - first_round)
    return counted >= _patience_seconds() or _asks_too_much(state)


def _announce(state: tenacity.RetryCallState) -> None:
    global _quiet_until
    now, asked = time.monotonic(), _asked_pause(state)
    quiet_until = now + max(asked, _NOTE_EVERY_SECONDS)
    # A long pause is announced even right after another note, but not by every thread.
    if _elapsed(state) >= _FIRST_NOTE_SECONDS and quiet_until >= _quiet_until + _NOTE_EVERY_SECONDS:
        _quiet_until = quiet_until
        how_long = (
            f"which asks for a pause of {terminal.duration(asked)}"
            if asked
            else f"for up to {terminal.duration(_patience_seconds())} in all"
        )
        _note(f"Waiting for storage, {how_long}: {redact(str(_error(state)))}")


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    error = _error(state)
    if isinstance(error, NoKeys):
        raise SgtError(str(error)) from None
    if _asks_too_much(state):
        raise SgtError(
            f"{redact(str(error))}\nThe server asks for a pause of "
            f"{terminal.duration(_asked_pause(state))}, which is too long to wait. Run the same "
            f"command later, or raise {_SETTING}: finished work is kept."
        ) from None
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

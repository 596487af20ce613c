"""The error that users see, and the wording of the system's errors."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

_ADVICE = {
    errno.ENOSPC: "The disk is full. Free some space",
    errno.EDQUOT: "The disk quota is used up. Free some space",
    errno.EROFS: "The folder is read-only. Choose another, or make it writable",
    errno.EACCES: "Grant the permission, or choose another place",
    errno.EPERM: "Grant the permission, or choose another place",
}


class SgtError(Exception):
    """A fault that the user can mend. The message says what happened, where, and what to do."""


def redact(text: str) -> str:
    """Remove the passwords and query strings, where signatures live, from each URL in a text."""
    text = re.sub(r"(https?://)[^/\s]*@", r"\1", text)
    return re.sub(r"(https?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turn the system's refusals, such as a full disk, into messages."""
    try:
        yield
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        if error.errno in _ADVICE:
            message += f" {_ADVICE[error.errno]}, then run the same command: finished work is kept."
        raise SgtError(redact(message)) from None

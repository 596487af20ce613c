"""The error that users see, and the wording of the system's errors."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

_ADVICE = {
    errno.ENOSPC: "The disk is full. Free some space",
    errno.EDQUOT: "The disk quota is used up. Free some space",
    errno.EROFS: "The folder is read-only. Choose another, or make it writable",
    errno.EACCES: "Grant the permission, or choose another place",
    errno.EPERM: "Grant the permission, or choose another place",
}

_SCHEME = r"(?i:\b(?!s3:|hf:|file:)[a-z][a-z0-9+]{0,15}://)"
_URL_START = re.compile(
    rf"""(?P<scheme>{_SCHEME})
    (?: [^/?#:\[\s]* : (?!\d+(?:[/?#:\s]|$)|\s)   # No port follows the colon, so a password does,
        [^@\n]* @ (?:[^/?\s]*@)?                  # which may hold any sign.
      | [^/?#\s]* @
    )?""",
    re.VERBOSE,
)
# Nothing marks where a URL ends in a sentence, so this would rather remove a word too many.
_QUERY_IN_TEXT = re.compile(
    rf"""(?P<place>{_SCHEME}[^?#\n]*) [?#] \S+
    (?:[^:\n]*[&=]\S*)?                           # Later words that go on with the query.
    (?<![:,.'")>])                                # The sentence keeps its punctuation.
    """,
    re.VERBOSE,
)


class SgtError(Exception):
    """An `SgtError` is a fault that the user can mend.

    Its message says what happened, where, and what to do.
    """


def without_secrets(url: str) -> str:
    """One path or URL as it may be stored: with no user, password, query or fragment.

    A path, and a name in S3 or on the Hub, stay as they are: there `?` and `@` are no secrets.
    """
    start = _URL_START.match(url)
    if not start:
        return url
    # The rest is parsed as a relative path, so that a mistyped host raises no error here.
    return start["scheme"] + urlsplit(f"./{url[start.end() :]}").path.removeprefix("./")


def redact(text: str) -> str:
    """Remove the secrets from each URL in a message. For one URL, `without_secrets` is exact."""
    is_sentence = " " in text and (": " in text or text.endswith("."))
    if _URL_START.match(text) and not is_sentence and "\n" not in text:
        return without_secrets(text)
    return _QUERY_IN_TEXT.sub(r"\g<place>", _URL_START.sub(r"\g<scheme>", text))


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


def name_of(paths: Sequence[str]) -> str:
    """One or several paths, as a message shows them."""
    more = f" (and {len(paths) - 1:,} more)" if len(paths) > 1 else ""
    return without_secrets(paths[0]) + more

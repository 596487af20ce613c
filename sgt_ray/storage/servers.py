"""Which servers have answered, which tells an outage from a mistyped address.

A server is the start of a URL: hf://datasets or https://host, which for S3 is its endpoint.
"""

import os
import re

from sgt_ray.errors import without_secrets
from sgt_ray.storage.retry import Unlikely

_ANSWERED_THE_DRIVER = "SGT_ANSWERED_SERVERS"
_answered: set[str] = set()


def _server(url: str) -> str:
    return re.sub(r"(://[^/]*).*", r"\1", without_secrets(url))


def _all_answered() -> set[str]:
    return _answered.union(os.environ.get(_ANSWERED_THE_DRIVER, "").split())


def record_answer(url: str) -> None:
    _answered.add(_server(url))


def has_answered(url: str) -> bool:
    return _server(url) in _all_answered()


def connection_error(url: str, message: str) -> ConnectionError:
    """The error for a request that got no answer."""
    if has_answered(url):
        return ConnectionError(message)
    advice = "The server has never answered. Check the address and the connection."
    return Unlikely(f"{message}\n{advice}")


def worker_environment() -> dict[str, str]:
    """Tell a worker which servers have answered, so that it waits if it starts in an outage."""
    servers = " ".join(sorted(_all_answered()))
    return {_ANSWERED_THE_DRIVER: servers} if servers else {}

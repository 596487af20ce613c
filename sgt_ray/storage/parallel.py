"""Requests side by side, since one connection to S3 gives only a part of what a node can take."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONNECTIONS = 16


def started(work: Callable[[], R]) -> Future[R]:
    """Start work in a thread of its own, and give its future.

    Unlike an executor's, this thread lets the process end while it waits out an outage.
    """
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # Such as the panic of a library in Rust.
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return future


def in_order(
    request: Callable[[T], R], items: Iterable[T], at_once: int = CONNECTIONS
) -> Iterator[R]:
    """`map`, with up to `at_once` results under way or waiting to be taken."""
    coming: deque[Future[R]] = deque()
    for item in items:
        coming.append(started(partial(request, item)))
        if len(coming) == at_once:
            yield coming.popleft().result()
    while coming:
        yield coming.popleft().result()

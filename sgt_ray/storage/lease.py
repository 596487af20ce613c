"""A lock for object stores: a file that its holder keeps rewriting."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from sgt_ray import storage
from sgt_ray.errors import SgtError

_RENEW_SECONDS = 10.0
_MISSED_RENEWALS = 4

Swap = Callable[[str, str | None, bytes], str | None]
"""Writes a file if it has this stamp (None: if there is no file). Gives the new stamp, or None."""


def _write(url: str, swap: Swap, stamp: str | None, name: str) -> str | None:
    holder = {"name": name, "host": socket.gethostname(), "pid": os.getpid(), "at": time.time()}
    if new := swap(url, stamp, json.dumps(holder).encode()):
        return new
    with suppress(FileNotFoundError):  # A write whose answer was lost conflicts with its own retry.
        if json.loads(storage.read(url)).get("name") == name:
            return storage.stat(url).stamp
    return None


def _acquire(url: str, swap: Swap, name: str) -> str | None:
    if stamp := _write(url, swap, None, name):
        return stamp
    try:
        stamp, holder = storage.stat(url).stamp, json.loads(storage.read(url))
        if holder["host"] != socket.gethostname() or psutil.pid_exists(holder["pid"]):
            # Clocks may differ, so watch it: a living holder soon renews.
            for _ in range(_MISSED_RENEWALS * 10):
                time.sleep(_RENEW_SECONDS / 10)
                if storage.stat(url).stamp != stamp:
                    return None
    except FileNotFoundError:
        stamp = None
    return _write(url, swap, stamp, name)


@contextmanager
def hold(url: str, swap: Swap) -> Iterator[bool]:
    name, released = uuid.uuid4().hex, threading.Event()
    stamp = _acquire(url, swap, name)
    if not stamp:
        yield False
        return

    def renew() -> None:
        nonlocal stamp
        while stamp and not released.wait(_RENEW_SECONDS):
            with suppress(SgtError):
                stamp = _write(url, swap, stamp, name)

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield True
    finally:
        released.set()
        renewing.join()
        if stamp:
            storage.remove([url])
    if not stamp:
        raise SgtError(f"Another process took over {url} while we ran. Run the command again.")

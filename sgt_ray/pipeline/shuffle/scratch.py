"""A scratch folder in the cache for each running build, which also says what that build needs."""

import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.storage.retry import briefly

_OURS = re.compile(r"(sgt-[0-9a-f]{32})(/|\.lock$)")
_PRUNING = "pruning.lock"


@contextmanager
def scratch_folder(cache: str, keys: Iterable[str] = ()) -> Iterator[tuple[str, str]]:
    """Own a new folder while the build runs, and keep these token shards from being pruned.

    Gives it, and a file in it by which a node can tell that it shares the folder.
    """
    with _new_folder(cache) as folder:
        try:
            storage.write(f"{folder}/keys", "\n".join(keys).encode())
            storage.write(f"{folder}/marker", b"Scratch space of a running sgt-ray build.\n")
            _sweep_dead_folders(cache, own=folder)
            _await_pruning(cache)
            yield folder, f"{folder}/marker"
        finally:
            with suppress(OSError, SgtError), briefly():  # The next build clears what stays.
                storage.remove_folder(folder)


@contextmanager
def _new_folder(cache: str) -> Iterator[str]:
    while True:  # Another build may take a new lock first, to see whether its owner lives.
        folder = f"{cache}/scratch/sgt-{uuid.uuid4().hex}"
        with storage.lock(f"{folder}.lock") as held:
            if held:
                yield folder
                return


def _sweep_dead_folders(cache: str, own: str = "") -> None:
    """Remove the folders of builds that have died."""
    names = (_OURS.match(name) for name in storage.walk(f"{cache}/scratch"))
    folders = {f"{cache}/scratch/{match[1]}" for match in names if match} - {own}
    for folder in sorted(folders):
        # In a shared cache, another user's folder may not be ours to remove.
        with suppress(PermissionError), storage.lock(f"{folder}.lock") as is_dead:
            if is_dead:
                storage.remove_folder(folder)


def pruning_lock(cache: str) -> AbstractContextManager[bool]:
    return storage.lock(f"{cache}/scratch/{_PRUNING}")


def _await_pruning(cache: str) -> None:
    """Wait until no prune is running.

    A prune that is under way may not have seen our keys. Any later one will.
    """
    while storage.version(f"{cache}/scratch/{_PRUNING}"):
        with pruning_lock(cache) as is_over:
            if is_over:
                return
        time.sleep(0.2)


def keys_in_use(cache: str, for_pruning: bool) -> set[str]:
    """Give the token shards that builds need.

    In a bucket it takes a while to learn which builds live, so that is done only `for_pruning`.
    """
    if for_pruning or storage.is_local(cache):
        _sweep_dead_folders(cache)
    files, keys = storage.walk(f"{cache}/scratch"), set()
    for name, file in files.items():
        if _OURS.match(name) and name.endswith("/keys"):
            with suppress(FileNotFoundError):  # It has just ended.
                keys.update(storage.read(file.url).decode().split())
    return keys


@contextmanager
def emptied(folder: str | None) -> Iterator[None]:
    """Remove a folder before, in case a build has died with files in it, and after."""
    if folder:
        storage.remove_folder(folder)
    try:
        yield
    finally:
        if folder:
            with suppress(OSError, SgtError), briefly():
                storage.remove_folder(folder)

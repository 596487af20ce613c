"""The checkpoints that a run's output holds: their order, which are damaged, and which to keep."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from sgt_ray import storage

STATE = "state.json"
_MARK = "damaged.txt"
_ADVICE = f"This checkpoint is passed over. If you restore its files, remove {_MARK}."


class Entry(NamedTuple):
    step: int
    url: str
    is_marked: bool
    """A resumed run found it damaged. A mark spares a move, which in S3 would be a copy."""
    is_unfinished: bool
    """In S3, state.json arrives last. On a disk, the whole folder appears by one rename."""


def url_of(output: str, step: int) -> str:
    return f"{output}/checkpoints/step_{step:08}"


def entries(output: str) -> list[Entry]:
    """Every checkpoint's folder, newest first."""
    names = {} if os.path.isfile(output) else storage.walk(f"{output}/checkpoints")
    folders = {match[1] for name in names if (match := re.match(r"(step_\d+)/", name))}
    found = (
        Entry(
            int(folder.removeprefix("step_")),
            f"{output}/checkpoints/{folder}",
            is_marked=f"{folder}/{_MARK}" in names,
            is_unfinished=not storage.is_local(output) and f"{folder}/{STATE}" not in names,
        )
        for folder in folders
    )
    return sorted(found, reverse=True)


def usable(output: str) -> list[str]:
    """Those that are not known to be damaged or unfinished, newest first. It reads no file."""
    return [entry.url for entry in entries(output) if not (entry.is_marked or entry.is_unfinished)]


def gains(output: str) -> list[tuple[int, int]]:
    """The newest readable state's, for those who would not load torch to trace a step."""
    for url in usable(output):
        with suppress(FileNotFoundError, ValueError):
            return json.loads(storage.read(f"{url}/{STATE}")).get("gains", [])
    return []


def mark(faults: Mapping[str, str]) -> None:
    """Keep these checkpoints from being chosen, and from counting among those that are kept."""
    for url, fault in faults.items():
        storage.write(f"{url}/{_MARK}", f"{fault}\n{_ADVICE}\n".encode(), durable=True)


def marked_fault(url: str) -> str:
    return storage.read(f"{url}/{_MARK}").decode(errors="replace").partition("\n")[0]


def unmark(url: str) -> None:
    storage.remove([f"{url}/{_MARK}"])


def prune(output: str, keep: int, spared: Collection[int] = ()) -> None:
    """Remove all that is older than the newest `keep` usable checkpoints, but for some steps."""
    urls, oldest_kept = [entry.url for entry in entries(output)], usable(output)[:keep][-1]
    for url in reversed(urls[urls.index(oldest_kept) + 1 :]):
        if url not in [url_of(output, step) for step in spared]:
            remove(url)


def remove(url: str) -> None:
    storage.remove([f"{url}/{STATE}"])  # First, so that no half of a checkpoint passes for one.
    storage.remove_folder(url)

"""A scratch folder in the cache for each running build."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.storage.retry import briefly

_OURS = re.compile(r"(sgt-[0-9a-f]{32})(/|\.lock$)")


@contextmanager
def scratch_folder(cache: str) -> Iterator[tuple[str, str]]:
    """Own a new folder while the build runs, and clear away its siblings whose builds have died.

    Gives it, and a file in it by which a node can tell that it shares the folder.
    """
    parent, own = f"{cache}/scratch", f"sgt-{uuid.uuid4().hex}"
    folder = f"{parent}/{own}"
    with storage.lock(f"{folder}.lock"):
        names = (_OURS.match(name) for name in storage.walk(parent))
        for name in {match[1] for match in names if match} - {own}:
            # In a shared cache, another user's folder may not be ours to remove.
            with suppress(PermissionError), storage.lock(f"{parent}/{name}.lock") as is_dead:
                if is_dead:
                    storage.remove_folder(f"{parent}/{name}")
        storage.write(f"{folder}/marker", b"Scratch space of a running sgt-ray build.\n")
        try:
            yield folder, f"{folder}/marker"
        finally:
            with suppress(OSError, SgtError), briefly():  # The next build clears what stays.
                storage.remove_folder(folder)

"""A scratch folder in the cache for each running build."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sgt_ray import storage
from sgt_ray.errors import SgtError


@contextmanager
def scratch_folder(folder: str) -> Iterator[str]:
    """Own the folder while the build runs, and clear away its siblings whose builds have died.

    Gives the URL of a file in it, by which a node can tell that it shares the folder.
    """
    parent, _, own = folder.rpartition("/")
    with storage.lock(f"{folder}.lock"):
        for name in {n.split("/")[0].removesuffix(".lock") for n in storage.walk(parent)} - {own}:
            # In a shared cache, another user's folder may not be ours to remove.
            with suppress(PermissionError), storage.lock(f"{parent}/{name}.lock") as is_dead:
                if is_dead:
                    storage.remove_folder(f"{parent}/{name}")
        storage.write(f"{folder}/marker", b"Scratch space of a running sgt-ray build.\n")
        try:
            yield f"{folder}/marker"
        finally:
            with suppress(OSError, SgtError):  # The next build clears away whatever stays.
                storage.remove_folder(folder)

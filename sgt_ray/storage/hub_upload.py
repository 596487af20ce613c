"""Sending blocks to the Hub within a free account's limits: upload anywhere, commit in batches."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from huggingface_hub import CommitOperationAdd

from sgt_ray.errors import SgtError
from sgt_ray.storage import hub
from sgt_ray.storage.retry import briefly, retrying

_COMMIT_FILES = 100
_COMMIT_SECONDS = 600  # A crash costs no more uploads than these.


@retrying
def open_repo(url: str, public: bool) -> None:
    """Create the repo if there is none."""
    with hub.translating(url):
        repo = hub.Place.of(url).repo
        hub.api().create_repo(repo, repo_type="dataset", private=not public, exist_ok=True)


@retrying
def upload(output: str, paths: Mapping[str, str]) -> list[CommitOperationAdd]:
    """Upload local files, by their names in the output. They show only once they are committed."""
    place = hub.Place.of(output)
    additions = [
        CommitOperationAdd(f"{place.path}/{name}".lstrip("/"), path) for name, path in paths.items()
    ]
    for addition in additions:
        # Every repo stores .npy and .parquet in LFS. Not asking halves a build's API calls.
        addition._upload_mode = "lfs"
        _ = addition.upload_info.sha256  # Lazy, and the file will be gone by the commit.
    with hub.translating(output):
        hub.api().preupload_lfs_files(additions=additions, **place.options)
    return additions


@contextmanager
def committing(output: str) -> Iterator[Callable[[Sequence[CommitOperationAdd]], None]]:
    """Give a function that takes uploads, and commits them in batches and at the end."""
    waiting: list[CommitOperationAdd] = []
    last = time.monotonic()

    def flush() -> None:
        nonlocal last
        batch = list(waiting)
        waiting.clear()
        if batch:
            hub.commit(output, batch)
        last = time.monotonic()

    def add(additions: Sequence[CommitOperationAdd]) -> None:
        waiting.extend(additions)
        if len(waiting) >= _COMMIT_FILES or time.monotonic() - last > _COMMIT_SECONDS:
            flush()

    try:
        yield add
    except BaseException:
        with suppress(SgtError), briefly():  # Keep what has been uploaded, if the Hub lets us.
            flush()
        raise
    flush()

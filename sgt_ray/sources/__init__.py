"""Shards to documents. Each format is a module with a `documents` function."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.sources.shard import Part, Reading, Shard, Tally
from sgt_ray.sources.version import refuse_if_changed
from sgt_ray.storage import File

_BATCH_CHARACTERS = 1 << 18
_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_MAX_BYTES = 1024


def documents(part: Part, reading: Reading, tally: Tally) -> Iterator[tuple[int, Any]]:
    """Each document's row in the part, with its text or, from token files, its ids."""
    refuse_lfs_pointer(part.shard.file)
    with storage.open_file(part.shard.file) as stream:
        yield from reader_of(part.shard).documents(stream, part, reading, tally)
    refuse_if_changed(part.shard)


def batches(
    documents: Iterable[tuple[int, Any]], characters: int | None = None
) -> Iterator[tuple[list[int], list[Any]]]:
    rows, contents, size, characters = [], [], 0, characters or _BATCH_CHARACTERS
    for row, content in documents:
        rows.append(row)
        contents.append(content)
        size += len(content)
        if size >= characters:
            yield rows, contents
            rows, contents, size = [], [], 0
    if rows:
        yield rows, contents


def reader_of(shard: Shard) -> ModuleType:
    return import_module(f"sgt_ray.sources.{shard.format}")


def refuse_lfs_pointer(file: File) -> None:
    if file.size <= _LFS_POINTER_MAX_BYTES and storage.read(file.url).startswith(_LFS_POINTER):
        raise SgtError(f"{file.name}: a Git LFS pointer, not the data. Run `git lfs pull` there.")

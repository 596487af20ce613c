"""Shards to documents. Each format is a module with a `documents` function."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.sources import text
from sgt_ray.sources.bad_rows import refuse_lfs_pointer
from sgt_ray.sources.shard import Part, Reading, Shard, Tally
from sgt_ray.sources.version import refuse_if_changed

T = TypeVar("T")

_BATCH_CHARACTERS = 1 << 18


def documents(part: Part, reading: Reading, tally: Tally) -> Iterator[tuple[int, Any]]:
    """Each document's row in the part, with its text or, from token files, its ids."""
    if part.shard.bundled:
        yield from text.documents(part, reading, tally)
        return
    refuse_lfs_pointer(part.shard.file)
    with storage.open_file(part.shard.file) as stream:
        yield from reader_of(part.shard).documents(stream, part, reading, tally)
    refuse_if_changed(part.shard)


def column_names(shard: Shard, reading: Reading) -> list[str]:
    """With dots for nesting. In JSONL, those of the first thousand rows."""
    if not hasattr(reader := reader_of(shard), "column_names"):
        raise SgtError(f"{shard.file.name}: its format, {shard.format}, has no columns.")
    refuse_lfs_pointer(shard.file)
    with storage.open_file(shard.file) as stream:
        return reader.column_names(stream, shard, reading)


def batches(
    documents: Iterable[tuple[T, Any]], characters: int | None = None
) -> Iterator[tuple[list[T], list[Any]]]:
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

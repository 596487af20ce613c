"""Shards to documents. Each format is a module with a `documents` function."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from sgt_ray import storage
from sgt_ray.documents import Document
from sgt_ray.errors import SgtError
from sgt_ray.sources.bad_rows import refuse_lfs_pointer
from sgt_ray.sources.shard import Part, Reading, Shard, Tally
from sgt_ray.sources.version import refuse_if_changed


def documents(part: Part, reading: Reading, tally: Tally) -> Iterator[Document]:
    if part.shard.bundled:
        yield from reader_of(part.shard).documents(part, reading, tally)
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


def reader_of(shard: Shard) -> ModuleType:
    return import_module(f"sgt_ray.sources.{shard.format}")

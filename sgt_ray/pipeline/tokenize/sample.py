"""Measuring a shard by reading a few of its documents."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq

from sgt_ray import storage
from sgt_ray.cleaning.filters import Cleaner
from sgt_ray.sources import batches, reader_of, refuse_lfs_pointer
from sgt_ray.sources.shard import Part, Reading, Tally
from sgt_ray.tokenizer import Encoder

_MAX_INFLATION = 64  # Some archives inflate a thousandfold.


@dataclass
class Sample:
    """What some bytes of input, as they are stored, came to."""

    bytes: float = 0
    documents: int = 0
    tokens: int = 0
    characters: int = 0

    def add(self, other: "Sample") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def scaled(self, factor: float) -> "Sample":
        return Sample(*(round(value * factor) for value in vars(self).values()))


def sample(
    part: Part, budget: int, reading: Reading, encoder: Encoder, cleaners: Mapping[str, Cleaner]
) -> Sample:
    """Read about `budget` bytes from the start of a part, and count what they hold."""
    seen, tally = Sample(), Tally()
    if part.shard.format == "parquet":  # A part may have no row group.
        part = Part(part.shard)
    documents = _first_documents(part, budget, reading, seen)
    if part.shard.cleaner:
        documents = cleaners[part.shard.cleaner].clean(documents, part, tally)
    for _, contents in batches(documents):
        size = sum(map(len, contents))
        is_text = part.shard.format != "tokens"
        tokens = len(encoder.encode(contents)[0]) if is_text else size
        seen.add(Sample(0, len(contents), tokens + len(contents), size if is_text else 0))
    return seen


def _first_documents(
    part: Part, budget: int, reading: Reading, seen: Sample
) -> Iterator[tuple[int, Any]]:
    """Keeps `seen.bytes` at the stored bytes that the documents so far stand for."""
    shard, length = part.shard, 0
    refuse_lfs_pointer(shard.file)
    with storage.open_file(shard.file) as stream:
        start, end = part.stretch(shard.file.size)
        rows = None
        for row, document in reader_of(shard).documents(stream, part, reading, Tally()):
            if shard.format == "parquet":
                rows = rows or pq.read_metadata(stream).num_rows
            # A reader gives all the documents of one chunk before it takes the next.
            position = shard.file.size * row / rows if rows else min(stream.tell(), end) - start
            if (
                position != seen.bytes and seen.bytes >= budget
            ) or length > budget * _MAX_INFLATION:
                return
            seen.bytes, length = position, length + len(document)
            yield row, document
    seen.bytes = end - start

"""Measuring a shard by reading its first documents."""

from dataclasses import dataclass, replace

import pyarrow.parquet as pq

from sgt_ray import storage
from sgt_ray.sources import reader_of, refuse_lfs_pointer
from sgt_ray.sources.shard import Part, Reading, Shard, Tally
from sgt_ray.tokenizer import Encoder

_MAX_CHARACTERS = 64 << 20  # Some archives inflate a thousandfold.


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


def sample(shard: Shard, budget: int, reading: Reading, encoder: Encoder) -> Sample:
    """Read about `budget` bytes of a shard, and count what they hold."""
    seen, tally, size = Sample(), Tally(), shard.file.size
    refuse_lfs_pointer(shard.file)
    with storage.open_file(shard.file) as stream:
        rows = None
        for row, document in reader_of(shard).documents(stream, Part(shard), reading, tally):
            if shard.format == "parquet":
                rows = rows or pq.read_metadata(stream).num_rows
            # A reader gives all the documents of one chunk before it takes the next.
            position = size * row / rows if rows else stream.tell()
            if (position != seen.bytes and seen.bytes >= budget) or (
                seen.characters > _MAX_CHARACTERS
            ):
                return seen
            is_text = isinstance(document, str)
            ids = encoder.encode([document])[0] if is_text else document
            seen.bytes = position
            seen.add(Sample(0, 1, len(ids) + 1, len(document) if is_text else 0))
    return replace(seen, bytes=size)

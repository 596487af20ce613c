"""Spills, the shuffle's scratch files, and reading files against their checksums.

A spill is a series of packets in the order of the blocks. A packet holds spans of one block: a
header, a record for each span, and then the spans' tokens. So a spill says for itself where its
tokens go, and the driver need not.

`write_spill` and `read_scratch` take any bytes, so they also serve placements and the search for
near-duplicates.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.storage.local import map_file

# A span's offset in its block, then what the index says of its document. The length is 0 if the
# document began in an earlier block. `part` numbers the token shards.
SPAN = np.dtype([(name, "<u4") for name in ("offset", "length", "part", "row", "epoch")])
# In a packet without tokens, a record also says where they are in the token shard.
POINTER = np.dtype([*SPAN.descr, ("start", "<i8")])
HEADER = struct.Struct("<IQQ")  # The block's number, and the bytes of records and of tokens.


class ByteRange(NamedTuple):
    """A byte range is consecutive pieces of a file, each with its size and its checksum."""

    url: str
    offset: int
    pieces: list[tuple[int, int]]

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.pieces)


class Packet(NamedTuple):
    """A packet is what a spill holds for one block. These are its positions in a buffer."""

    block: int
    start: int
    """Where its header is in the buffer. Its records and tokens follow, and then it ends."""
    records: int
    tokens: int
    end: int


def packets(buffer: np.ndarray) -> Iterator[Packet]:
    end = 0
    while (start := end) < len(buffer):
        block, record_bytes, token_bytes = HEADER.unpack_from(buffer.data, start)
        records = start + HEADER.size
        end = records + record_bytes + token_bytes
        yield Packet(block, start, records, records + record_bytes, end)


def write_spill(
    url: str, contents: Iterable[tuple[int, Iterable[bytes | memoryview]]]
) -> dict[int, ByteRange]:
    """Write groups of chunks, each under a number. Gives where each group lies."""
    ranges, offset = {}, 0
    with storage.create(url) as spill:
        for number, chunks in contents:
            size, checksum = 0, xxhash.xxh3_64()
            for chunk in chunks:
                spill.write(chunk)
                checksum.update(chunk)
                size += len(chunk)
            ranges[number] = ByteRange(url, offset, [(size, checksum.intdigest())])
            offset += size
    return ranges


def by_number(records: np.ndarray, numbers: np.ndarray) -> Iterator[tuple[int, list[memoryview]]]:
    """Group records for `write_spill`, by their numbers, which are in order."""
    edges = np.flatnonzero(np.diff(numbers.astype(np.int64), prepend=-1, append=-1)).tolist()
    for first, last in pairwise(edges):
        yield int(numbers[first]), [records[first:last].view(np.uint8).data]


def read_ranges(ranges: Sequence[ByteRange]) -> tuple[np.ndarray, list[str]]:
    """Give the ranges' bytes end to end, and the URLs of those that are missing or damaged."""
    bounds = np.cumsum([0, *(byte_range.size for byte_range in ranges)]).tolist()
    content = np.empty(bounds[-1], np.uint8)

    def is_sound(i: int) -> bool:
        buffer = content.data[bounds[i] : bounds[i + 1]]
        try:
            if storage.read_into(ranges[i].url, ranges[i].offset, buffer) < len(buffer):
                return False
        except FileNotFoundError:
            return False
        return _matches(buffer, ranges[i])

    sound = storage.each(ranges[0].url, is_sound, range(len(ranges)))
    return content, [byte_range.url for byte_range, ok in zip(ranges, sound, strict=True) if not ok]


def _matches(content: memoryview, byte_range: ByteRange) -> bool:
    for size, checksum in byte_range.pieces:
        if xxhash.xxh3_64_intdigest(content[:size]) != checksum:
            return False
        content = content[size:]
    return True


def mapped(byte_range: ByteRange, checked_version: str | None = None) -> np.ndarray | None:
    """Give a file on a disk, without a copy, or None if that range of it is missing or damaged.

    It is not checked again if it is still the version that was checked.
    """
    if not byte_range.size:  # As of a shard without documents. An empty file cannot be mapped.
        return np.empty(0, np.uint8)
    try:
        content, version = map_file(byte_range.url)
    except (FileNotFoundError, ValueError):
        return None
    array = np.frombuffer(content, np.uint8)
    is_sound = version == checked_version or _matches(array.data[byte_range.offset :], byte_range)
    return array if is_sound else None


def read_scratch(ranges: Sequence[ByteRange]) -> np.ndarray:
    """Give the ranges' bytes end to end. Scratch cannot be mended, so damage is an error."""
    content, damaged = read_ranges(ranges)
    if damaged:
        raise lost(damaged[0])
    return content


def lost(url: str) -> SgtError:
    return SgtError(
        f"{url} was removed or damaged while the build ran. Check its disk, then run the same "
        "command: finished work is kept."
    )

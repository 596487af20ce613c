"""Runs, the shuffle's scratch files, and reading files against their checksums.

A run is a series of packets in the order of the blocks. A packet holds spans of one block: a
header, a record for each span, and then the spans' tokens. So a run says for itself where its
tokens go, and the driver need not.

`write_run` and `read_scratch` take any bytes, so they also serve placements and the search for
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


class Stretch(NamedTuple):
    """Consecutive pieces of a file, each with its size in bytes and its checksum."""

    url: str
    offset: int
    pieces: list[tuple[int, int]]

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.pieces)


class Packet(NamedTuple):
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


def write_run(
    url: str, contents: Iterable[tuple[int, Iterable[bytes | memoryview]]]
) -> dict[int, Stretch]:
    """Write groups of chunks, each under a number. Gives where each group lies."""
    stretches, offset = {}, 0
    with storage.create(url) as run:
        for number, chunks in contents:
            size, checksum = 0, xxhash.xxh3_64()
            for chunk in chunks:
                run.write(chunk)
                checksum.update(chunk)
                size += len(chunk)
            stretches[number] = Stretch(url, offset, [(size, checksum.intdigest())])
            offset += size
    return stretches


def by_number(records: np.ndarray, numbers: np.ndarray) -> Iterator[tuple[int, list[memoryview]]]:
    """Groups for `write_run`. The numbers are in order."""
    edges = np.flatnonzero(np.diff(numbers.astype(np.int64), prepend=-1, append=-1)).tolist()
    for first, last in pairwise(edges):
        yield int(numbers[first]), [records[first:last].view(np.uint8).data]


def read_stretches(stretches: Sequence[Stretch]) -> tuple[np.ndarray, list[str]]:
    """Their bytes end to end, and the URLs of those that are missing or damaged."""
    bounds = np.cumsum([0, *(stretch.size for stretch in stretches)]).tolist()
    content = np.empty(bounds[-1], np.uint8)

    def is_sound(i: int) -> bool:
        buffer = content.data[bounds[i] : bounds[i + 1]]
        try:
            if storage.read_into(stretches[i].url, stretches[i].offset, buffer) < len(buffer):
                return False
        except FileNotFoundError:
            return False
        return _matches(buffer, stretches[i])

    sound = storage.each(stretches[0].url, is_sound, range(len(stretches)))
    return content, [stretch.url for stretch, ok in zip(stretches, sound, strict=True) if not ok]


def _matches(content: memoryview, stretch: Stretch) -> bool:
    for size, checksum in stretch.pieces:
        if xxhash.xxh3_64_intdigest(content[:size]) != checksum:
            return False
        content = content[size:]
    return True


def mapped(stretch: Stretch, checked_version: str | None = None) -> np.ndarray | None:
    """A file on a disk, without a copy, or None if the stretch of it is missing or damaged.

    It is not checked again if it is still the version that was checked.
    """
    if not stretch.size:  # As of a shard without documents. An empty file cannot be mapped.
        return np.empty(0, np.uint8)
    try:
        content, version = map_file(stretch.url)
    except (FileNotFoundError, ValueError):
        return None
    array = np.frombuffer(content, np.uint8)
    is_sound = version == checked_version or _matches(array.data[stretch.offset :], stretch)
    return array if is_sound else None


def read_scratch(stretches: Sequence[Stretch]) -> np.ndarray:
    content, damaged = read_stretches(stretches)
    if damaged:
        raise lost(damaged[0])
    return content


def lost(url: str) -> SgtError:
    return SgtError(
        f"{url} was removed or damaged while the build ran. Check its disk, then run the same "
        "command: finished work is kept."
    )

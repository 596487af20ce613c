"""What scatter and assemble share: checked reads, and copying spans of tokens into a new order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from sgt_ray import storage

_CHUNK_TOKENS = 1 << 18
_CHUNK_SPANS = 1 << 13


class Stretch(NamedTuple):
    """Consecutive pieces of a file, each with its size in bytes and its checksum."""

    url: str
    offset: int
    pieces: list[tuple[int, int]]


def read_stretches(stretches: Sequence[Stretch], dtype: np.dtype) -> tuple[np.ndarray, list[str]]:
    """Their tokens end to end, and the URLs of those that are missing or damaged."""
    bounds = np.cumsum([0, *(sum(size for size, _ in s.pieces) for s in stretches)]).tolist()
    tokens = np.empty(bounds[-1] // dtype.itemsize, dtype)

    def is_sound(i: int) -> bool:
        buffer = tokens.data.cast("B")[bounds[i] : bounds[i + 1]]
        try:
            storage.read_into(stretches[i].url, stretches[i].offset, buffer)
        except FileNotFoundError:
            return False
        for size, checksum in stretches[i].pieces:
            if xxhash.xxh3_64_intdigest(buffer[:size]) != checksum:
                return False
            buffer = buffer[size:]
        return True

    sound = storage.each(stretches[0].url, is_sound, range(len(stretches)))
    return tokens, [stretch.url for stretch, ok in zip(stretches, sound, strict=True) if not ok]


def gather(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Iterator[bytes]:
    """The bytes of the spans in turn, in chunks small enough to stay in the CPU's cache."""
    view = tokens.data
    ends = np.cumsum(lengths, dtype=np.int64)
    first = 0
    while first < len(ends):
        last = min(int(np.searchsorted(ends, ends[first] + _CHUNK_TOKENS)), first + _CHUNK_SPANS)
        begin = starts[first:last]
        spans = zip(begin.tolist(), (begin + lengths[first:last]).tolist(), strict=True)
        yield b"".join([view[start:end] for start, end in spans])
        first = last

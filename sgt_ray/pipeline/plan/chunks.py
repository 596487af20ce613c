"""Working through the driver's large arrays a piece at a time, so that no copy of one is made.

numpy works outside Python's lock, so the pieces go to several threads. While the driver plans, the
workers wait, and on a large machine that is most of what a build loses.
"""

import ctypes
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import numpy as np

from sgt_ray.storage.parallel import in_order

T = TypeVar("T")
R = TypeVar("R")

CHUNK = 1 << 20
THREADS = min(os.cpu_count() or 1, 16)


def slices(length: int, most: int = 0) -> Iterator[slice]:
    """Divide a length into chunks, or into pieces of `most`."""
    step = most or CHUNK
    return (slice(first, min(first + step, length)) for first in range(0, length, step))


def in_threads(work: Callable[[T], R], items: Iterable[T], at_least: int = 1) -> Iterator[R]:
    """Do as `map` does, on a thread for each core."""
    return in_order(work, items, max(THREADS, at_least))


def by_chunk(work: Callable[[slice], R], length: int) -> Iterator[tuple[slice, R]]:
    """Give each chunk of an array of this length, with what `work` makes of it."""
    each = in_threads if length > CHUNK else map
    return zip(slices(length), each(work, slices(length)), strict=True)


def packed(items: Iterable[T], size_of: Callable[[T], int], most: int) -> list[list[T]]:
    """Give the items in order, in lists whose sizes add up to `most` at most.

    A larger item is alone.
    """
    lists: list[list[T]] = []
    filled = 0
    for item in items:
        size = size_of(item)
        if not lists or filled + size > most:
            lists.append([])
            filled = 0
        lists[-1].append(item)
        filled += size
    return lists


def total(lengths: np.ndarray, documents: np.ndarray) -> int:
    """Give the tokens of some documents."""
    sums = by_chunk(lambda some: lengths[documents[some]].sum(dtype=np.int64), len(documents))
    return sum(int(tokens) for _, tokens in sums)


def running_totals(
    lengths: np.ndarray, documents: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Give where the documents would end if they were laid end to end."""
    before = 0
    for some, ends in by_chunk(lambda s: lengths[documents[s]].cumsum(dtype="i8"), len(documents)):
        ends += before
        before = int(ends[-1])
        yield some, ends


def filtered(documents: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Give the documents that pass a test, which takes a chunk of them at a time."""
    passed, count = np.empty_like(documents), 0  # Memory is taken only as it is written.
    for _, more in by_chunk(lambda some: documents[some][test(documents[some])], len(documents)):
        passed[count : count + len(more)] = more
        count += len(more)
    return passed[:count]


def release_memory() -> None:
    """Hand freed memory back to the system.

    glibc keeps what small arrays took, and thousands of them come to gigabytes.
    """
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

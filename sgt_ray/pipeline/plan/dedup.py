"""Finding equal documents by their hashes."""

import numpy as np

from sgt_ray.pipeline.plan import chunks
from sgt_ray.pipeline.plan.chunks import by_chunk, in_threads, slices

_AT_A_TIME = 1 << 24


def _starts_of_equals(ordered: np.ndarray) -> np.ndarray:
    starts = np.ones(len(ordered), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return np.flatnonzero(starts)


def firsts_by_hash(hashes: np.ndarray) -> np.ndarray:
    """Give where each distinct hash first stands, in the order of the hashes."""
    # np.unique would do, but its stable sort takes three times as long.
    order = np.argsort(hashes).astype(np.uint32)
    return np.minimum.reduceat(order, _starts_of_equals(hashes[order])) if len(order) else order


def first_of_each(hashes: np.ndarray) -> np.ndarray:
    """Mark where a hash stands for the first time. It takes a share of the hashes at a time."""
    bits = min((len(hashes) * chunks.THREADS // _AT_A_TIME).bit_length(), 8)
    shares, keep = np.empty(len(hashes), np.uint8), np.empty(len(hashes), bool)
    for some, tops in by_chunk(lambda s: (hashes[s] >> 56).astype(np.uint8), len(hashes)):
        shares[some] = tops >> 8 - bits

    def mark(share: int) -> None:
        found = (some.start + np.flatnonzero(shares[some] == share) for some in slices(len(shares)))
        places = np.concatenate([np.empty(0, int), *found])
        keep[places] = _first_of_each(hashes[places])

    list(in_threads(mark, range(1 << bits)))
    return keep


def _first_of_each(hashes: np.ndarray) -> np.ndarray:
    # Sorting values is many times as fast as argsort, which then has only the suspects to do.
    ordered = np.sort(hashes)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    del ordered
    suspects = np.flatnonzero(_maybe_among(hashes, repeated))
    keep = np.ones(len(hashes), bool)
    keep[suspects] = False
    keep[suspects[firsts_by_hash(hashes[suspects])]] = True
    return keep


def _maybe_among(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Mark the hashes that are `wanted`, and a few more: it compares only their last bits."""
    mask = np.uint32((1 << min(len(wanted).bit_length() + 5, 27)) - 1)
    table = np.zeros(int(mask) + 1, bool)
    table[wanted.astype(np.uint32) & mask] = True
    return table[hashes.astype(np.uint32) & mask]


def among(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Mark the hashes that are `wanted`."""
    found = _maybe_among(hashes, wanted)
    found[found] = np.isin(hashes[found], wanted)
    return found

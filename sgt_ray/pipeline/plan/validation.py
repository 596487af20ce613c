"""Which documents are for training, and which for validation. Pure numpy, and blind to the seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np

_CANDIDATES = 100_000


@dataclass(frozen=True)
class Sifted:
    """One source's documents, by their numbers in the corpus."""

    train: np.ndarray
    validation: np.ndarray
    duplicates: int
    validation_copies: int
    """Kept out of training because a validation document has the same tokens."""


def sift(
    lengths: np.ndarray,
    hashes: np.ndarray,
    bounds: Sequence[int],
    shares: Sequence[Fraction] | None,
    validation_tokens: int,
    dedup: bool,
) -> list[Sifted]:
    """Source `i` has the documents from `bounds[i]` up to `bounds[i + 1]`."""
    keep = _first_of_each(hashes) if dedup else np.ones(len(hashes), bool)
    pools = [np.flatnonzero(keep[a:b]).astype(np.uint32) + a for a, b in pairwise(bounds)]
    shares = shares or natural_shares([total(lengths, pool) for pool in pools])

    held_out = []
    taken = np.empty(0, np.uint64)
    for pool, quota in zip(pools, validation_quotas(validation_tokens, shares), strict=True):
        held_out.append(_hold_out(lengths, hashes, pool, taken, quota))
        taken = np.concatenate([taken, hashes[held_out[-1]]])

    sifted = []
    for pool, validation, (a, b) in zip(pools, held_out, pairwise(bounds), strict=True):
        train = pool[~_among(hashes[pool], taken)] if len(taken) else pool
        copies = len(pool) - len(train) - len(validation)
        sifted.append(Sifted(train, validation, b - a - len(pool), copies))
    return sifted


def total(lengths: np.ndarray, documents: np.ndarray) -> int:
    return int(lengths[documents].sum(dtype=np.int64))


def validation_quotas(tokens: int, shares: Sequence[Fraction]) -> list[int]:
    return [round(tokens * share) for share in shares]


def natural_shares(tokens: Sequence[int]) -> list[Fraction]:
    return [Fraction(amount, max(sum(tokens), 1)) for amount in tokens]


def _starts_of_equals(ordered: np.ndarray) -> np.ndarray:
    starts = np.ones(len(ordered), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return np.flatnonzero(starts)


def _firsts_by_hash(hashes: np.ndarray) -> np.ndarray:
    """Where each distinct hash first stands, in the order of the hashes."""
    # np.unique would do, but its stable sort takes three times as long.
    order = np.argsort(hashes).astype(np.uint32)
    return np.minimum.reduceat(order, _starts_of_equals(hashes[order])) if len(order) else order


def _first_of_each(hashes: np.ndarray) -> np.ndarray:
    # Sorting values is many times as fast as argsort, which then has only the suspects to do.
    ordered = np.sort(hashes)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    del ordered
    suspects = np.flatnonzero(_maybe_among(hashes, repeated))
    keep = np.ones(len(hashes), bool)
    keep[suspects] = False
    keep[suspects[_firsts_by_hash(hashes[suspects])]] = True
    return keep


def _maybe_among(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """True for all that are, and for a few more: it compares only their last bits."""
    mask = np.uint32((1 << min(len(wanted).bit_length() + 5, 27)) - 1)
    table = np.zeros(int(mask) + 1, bool)
    table[wanted.astype(np.uint32) & mask] = True
    return table[hashes.astype(np.uint32) & mask]


def _among(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    found = _maybe_among(hashes, wanted)
    found[found] = np.isin(hashes[found], wanted)
    return found


def _candidates(
    lengths: np.ndarray, hashes: np.ndarray, pool: np.ndarray, taken: np.ndarray, quota: int
) -> np.ndarray:
    """Distinct documents in the order of their hashes: of a large source, only the first."""
    own = hashes[pool]
    share = max(_CANDIDATES / len(pool), 8 * quota / total(lengths, pool))
    while True:
        low = pool[own <= int(min(share, 1) * 2**64) - 1]
        low = low[_firsts_by_hash(hashes[low])]
        low = low[~_among(hashes[low], taken)]
        if share >= 1 or total(lengths, low) >= 4 * quota:
            return low
        share *= 8


def _hold_out(
    lengths: np.ndarray, hashes: np.ndarray, pool: np.ndarray, taken: np.ndarray, quota: int
) -> np.ndarray:
    """The distinct documents with the lowest hashes that fit the quota, then one to reach it."""
    if not quota or not len(pool):
        return pool[:0]
    rest = _candidates(lengths, hashes, pool, taken, quota)
    chosen = [rest[:0]]
    while len(fitting := np.flatnonzero(lengths[rest] <= quota)):
        ends = np.cumsum(lengths[rest[fitting]], dtype=np.int64)
        fitting = fitting[: np.searchsorted(ends, quota, "right")]
        chosen.append(rest[fitting])
        quota -= total(lengths, chosen[-1])
        rest = np.delete(rest, fitting)
    if quota and len(rest) > 1:  # A source's only remaining document stays for training.
        chosen.append(rest[[np.argmin(lengths[rest])]])
    return np.concatenate(chosen)

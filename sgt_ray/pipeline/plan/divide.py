"""Which documents are for training, which for validation, and which for neither."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np

from sgt_ray.pipeline.plan.chunks import those, total
from sgt_ray.pipeline.plan.dedup import among, first_of_each
from sgt_ray.pipeline.plan.shares import natural_shares, validation_quotas
from sgt_ray.pipeline.plan.validation import hold_out

NEAR_DUPLICATE = np.dtype([("document", "<u4"), ("original", "<u4"), ("similarity", "<f2")])


@dataclass(frozen=True)
class Division:
    """One source's documents, by their numbers in the corpus."""

    train: np.ndarray
    validation: np.ndarray
    duplicates: int
    validation_copies: int
    """Kept out of training because a validation document has the same tokens."""
    near_duplicates: np.ndarray


def divide(
    lengths: np.ndarray,
    hashes: np.ndarray,
    bounds: Sequence[int],
    shares: Sequence[Fraction] | None,
    validation_tokens: int,
    dedup: bool,
    search: Callable[[np.ndarray], np.ndarray] | None = None,
) -> list[Division]:
    """Source `i` has the documents from `bounds[i]` up to `bounds[i + 1]`.

    `search` is told which documents dedup keeps, and gives the near-duplicates among them.
    """
    keep, near = first_of_each(hashes) if dedup else None, np.empty(0, NEAR_DUPLICATE)
    if search and keep is not None:
        near = search(keep)
        keep[near["document"]] = False
    pools = []
    for first, last in pairwise(bounds):
        every = np.arange(first, last, dtype=np.uint32)
        pools.append(every if keep is None else those(every, keep.__getitem__))
    del keep, every
    shares = shares or natural_shares([total(lengths, pool) for pool in pools])

    held_out = []
    taken = np.empty(0, np.uint64)
    for pool, quota in zip(pools, validation_quotas(validation_tokens, shares), strict=True):
        held_out.append(hold_out(lengths, hashes, pool, taken, quota))
        taken = np.concatenate([taken, hashes[held_out[-1]]])

    divisions = []
    for validation, (first, last) in zip(held_out, pairwise(bounds), strict=True):
        pool = pools.pop(0)  # So that it is freed as its copy is made.
        train = those(pool, lambda some: ~among(hashes[some], taken)) if len(taken) else pool
        copies = len(pool) - len(train) - len(validation)
        own = near[slice(*near["document"].searchsorted(np.array([first, last], np.uint32)))]
        duplicates = last - first - len(pool) - len(own)
        divisions.append(Division(train, validation, duplicates, copies, own))
    return divisions

"""Which documents are for training, which for validation, and which for neither."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from sgt_ray.pipeline.plan.chunks import filtered, slices, total
from sgt_ray.pipeline.plan.dedup import among, first_of_each
from sgt_ray.pipeline.plan.shares import natural_shares, validation_quotas
from sgt_ray.pipeline.plan.validation import hold_out

NEAR_DUPLICATE = np.dtype([("document", "<u4"), ("original", "<u4"), ("similarity", "<f2")])


def _none(dtype: Any) -> Any:
    return field(default_factory=partial(np.empty, 0, dtype))


@dataclass(frozen=True)
class Division:
    """One source's documents, by their numbers in the corpus."""

    train: np.ndarray = _none(np.uint32)  # noqa: RUF009
    validation: np.ndarray = _none(np.uint32)  # noqa: RUF009
    duplicates: int = 0
    validation_copies: int = 0
    """Kept out of training because a validation document has the same text or row."""
    near_duplicates: np.ndarray = _none(NEAR_DUPLICATE)  # noqa: RUF009

    def __add__(self, later: "Division") -> "Division":
        return Division(
            np.concatenate([self.train, later.train]) if len(self.train) else later.train,
            np.concatenate([self.validation, later.validation]),
            self.duplicates + later.duplicates,
            self.validation_copies + later.validation_copies,
            np.concatenate([self.near_duplicates, later.near_duplicates]),
        )


@dataclass(frozen=True)
class Settled:
    """What has been decided of the documents that come before those to be divided."""

    held_out: np.ndarray = _none(np.uint64)  # noqa: RUF009
    """The hashes of the validation documents."""
    near_duplicates: np.ndarray = _none(np.uint32)  # noqa: RUF009


def divide(
    lengths: np.ndarray,
    hashes: np.ndarray,
    bounds: Sequence[int],
    shares: Sequence[Fraction] | None,
    validation_tokens: int,
    dedup: bool,
    search: Callable[[np.ndarray], np.ndarray] | None = None,
    settled: Settled | None = None,
) -> list[Division]:
    """Source `i` has the documents from `bounds[i]` up to `bounds[i + 1]`.

    Those before `bounds[0]` are `settled`, and stay in place of any copy. `search` is told which
    documents dedup keeps, and gives the near-duplicates among them.
    """
    settled = settled or Settled()
    keep, near = first_of_each(hashes) if dedup else None, np.empty(0, NEAR_DUPLICATE)
    if search and keep is not None:
        keep[settled.near_duplicates] = False
        near = search(keep)
        keep[near["document"]] = False
    if keep is not None and len(settled.held_out):
        # A copy of a validation document is counted as that, and dropped below.
        for some in slices(len(keep)):
            keep[some] |= among(hashes[some], settled.held_out)
        near = near[~keep[near["document"]]]
    pools = []
    for first, last in pairwise(bounds):
        every = np.arange(first, last, dtype=np.uint32)
        pools.append(every if keep is None else filtered(every, keep.__getitem__))
    del keep, every
    shares = shares or natural_shares([total(lengths, pool) for pool in pools])

    held_out, taken = [], settled.held_out
    for pool, quota in zip(pools, validation_quotas(validation_tokens, shares), strict=True):
        held_out.append(hold_out(lengths, hashes, pool, taken, quota))
        taken = np.concatenate([taken, hashes[held_out[-1]]])

    divisions = []
    for validation, (first, last) in zip(held_out, pairwise(bounds), strict=True):
        pool = pools.pop(0)  # So that it is freed as its copy is made.
        train = filtered(pool, lambda some: ~among(hashes[some], taken)) if len(taken) else pool
        copies = len(pool) - len(train) - len(validation)
        own = near[slice(*near["document"].searchsorted(np.array([first, last], np.uint32)))]
        duplicates = last - first - len(pool) - len(own)
        divisions.append(Division(train, validation, duplicates, copies, own))
    return divisions


def hand_over(
    divisions: Mapping[str, Division],
    hashes: np.ndarray,
    spare: Mapping[str, np.ndarray],
    newcomers: Mapping[str, range],
) -> dict[str, Division]:
    """Let a stage keep its exact copies of `spare` documents, which are then dropped instead.

    Those were kept for sources that the stage does not use, and no earlier stage used them.
    """
    result = dict(divisions)
    for owner, unused in ((name, some) for name, some in spare.items() if len(some)):
        for name, numbers in newcomers.items():
            new = np.arange(numbers.start, numbers.stop, dtype=np.uint32)
            copies = new[among(hashes[new], hashes[unused])]
            copies = copies[first_of_each(hashes[copies])]
            if len(copies):
                is_given = among(hashes[unused], hashes[copies])
                giver, taker = result[owner], result[name]
                result[owner] = replace(
                    giver,
                    train=np.setdiff1d(giver.train, unused[is_given], assume_unique=True),
                    duplicates=giver.duplicates + len(copies),
                )
                result[name] = replace(
                    taker,
                    train=np.union1d(taker.train, copies),
                    duplicates=taker.duplicates - len(copies),
                )
                unused = unused[~is_given]
    return result

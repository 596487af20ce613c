"""Finding likely pairs without comparing all of them, and then judging those pairs.

A signature is cut into bands. Documents that agree in a whole band share a bucket.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from sgt_ray.pipeline.near_duplicates.minhash import SIZE, distinct, mixed

_WIDEST = 16
_CHANCE_TO_MEET = 0.94
_KEPT_IN_A_BUCKET = 4
_AT_A_TIME = 4096


class Bands(NamedTuple):
    """The bands say how signatures are cut into buckets, and how alike two must be to count."""

    number: int
    width: int
    least_agreement: int
    """In how many places the signatures of near-duplicates agree."""

    @classmethod
    def for_similarity(cls, similarity: float) -> Self:
        """Give the widest bands in which a pair at the limit still nearly always meets."""
        width = max(
            width
            for width in range(1, _WIDEST + 1)
            if 1 - (1 - similarity**width) ** (SIZE // width) >= _CHANCE_TO_MEET
        )
        # Without this margin, half of the pairs that are just at the limit would fall short.
        deviation = math.sqrt(SIZE * similarity * (1 - similarity))
        return cls(SIZE // width, width, math.ceil(SIZE * similarity - deviation))

    def buckets(self, signatures: np.ndarray) -> np.ndarray:
        """Give, for each document and band, a hash that stands for the bucket."""
        buckets = np.empty((len(signatures), self.number), np.uint64)
        salts = mixed(np.arange(1, self.number + 1, dtype=np.uint64))
        for first in range(0, len(signatures), _AT_A_TIME):
            some = signatures[first : first + _AT_A_TIME, : self.number * self.width]
            padded = np.zeros((len(some), self.number, _WIDEST), np.uint8)
            padded[:, :, : self.width] = some.reshape(len(some), self.number, self.width)
            low, high = np.moveaxis(padded.view("<u8"), 2, 0)
            buckets[first : first + _AT_A_TIME] = mixed(mixed(low + salts) + high)
        return buckets


def linked(buckets: np.ndarray, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the distinct buckets, the first document of each, and links to it from the others.

    A link holds two documents' numbers in one.
    """
    order = np.argsort(buckets)
    buckets, documents = buckets[order], documents[order]
    del order
    starts = np.flatnonzero(np.append(True, buckets[1:] != buckets[:-1])[: len(buckets)])
    firsts = np.minimum.reduceat(documents, starts)
    targets = firsts.repeat(np.diff(starts, append=len(documents)))
    later = np.flatnonzero(documents != targets)
    links = documents[later].astype(np.uint64) << 32 | targets[later]
    return buckets[starts], firsts, distinct(links)


def originals(signatures: np.ndarray, bands: Bands) -> tuple[np.ndarray, np.ndarray]:
    """Give each document's original, or -1, and in how many places the two agree.

    Only a document that stays can be an original, so a chain of small changes does not drop its far
    end. A bucket remembers the last few that stayed, which bounds the work for each document.
    """
    buckets, count = _shared_buckets(signatures, bands)
    kept = np.full((count, _KEPT_IN_A_BUCKET), -1, np.int32)
    found, agreements = np.full(len(signatures), -1, np.int32), np.zeros(len(signatures), np.uint8)
    for document, own in enumerate(buckets):
        earlier = kept.take(own, axis=0)
        if len(rivals := earlier[earlier >= 0]):
            agreement = (signatures.take(rivals, axis=0) == signatures[document]).sum(axis=1)
            if agreement[best := agreement.argmax()] >= bands.least_agreement:
                found[document], agreements[document] = rivals[best], agreement[best]
                continue
        kept[own, 1:] = earlier[:, :-1]
        kept[own, 0] = document
        kept[0] = -1
    return found, agreements


def _shared_buckets(signatures: np.ndarray, bands: Bands) -> tuple[np.ndarray, int]:
    """Number the buckets, and count them. 0 stands for all that hold one document."""
    numbers, count = np.empty((len(signatures), bands.number), np.int32), 1
    for band in range(bands.number):
        alone = bands._replace(number=1).buckets(signatures[:, band * bands.width :])[:, 0]
        _, bucket, sizes = np.unique(alone, return_inverse=True, return_counts=True)
        shared = np.cumsum(sizes > 1)
        numbers[:, band] = np.where(sizes > 1, count - 1 + shared, 0)[bucket]
        count += int(shared[-1])
    return numbers, count

"""What repeats within a text: lines, paragraphs, sentences and n-grams."""

from collections.abc import Iterator, Sequence
from functools import wraps
from typing import NamedTuple

import numpy as np

from sgt_ray.cleaning.quality.measures import Measure, Measures
from sgt_ray.documents import batches

TOP_SIZES, REPEATED_SIZES = range(2, 5), range(5, 11)
_JUDGED_CHARACTERS = 1_000_000
_BATCH_CHARACTERS = 1 << 16  # So that the arrays stay in the processor's cache.
_BITS = 21  # Holds a code point, or a place in a batch of cut texts. Three fit in one number.


def on_heads(measure: Measure) -> Measure:
    """Counting n-grams takes some 60 bytes for each unit, so a huge text is cut first."""

    @wraps(measure)
    def of_all(texts: Sequence[str]) -> Measures:
        heads = (text[:_JUDGED_CHARACTERS] for text in texts)
        parts = list(map(measure, batches(heads, _BATCH_CHARACTERS, text_of=str)))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    return of_all


def repeated(kind: str, pieces: Sequence[str]) -> dict[str, float]:
    """The share of the pieces that equal an earlier one, by their number and by their length."""
    distinct, length = set(pieces), sum(map(len, pieces))
    return {
        f"repeated_{kind}s": (len(pieces) - len(distinct)) / max(len(pieces), 1),
        f"repeated_{kind}_text": (length - sum(map(len, distinct))) / max(length, 1),
    }


class Repeats(NamedTuple):
    """The n-grams of one size that occur more than once within their texts."""

    size: int
    starts: np.ndarray
    """Where each occurrence starts. Those of one n-gram stand together, the earliest first."""
    is_first: np.ndarray
    owners: np.ndarray
    """The text that each occurrence is in."""

    def commonest(self, texts: int, lengths: np.ndarray | int = 1) -> np.ndarray:
        """For each text, its commonest n-gram's count times its length. Ties go to the longest."""
        firsts = np.flatnonzero(self.is_first)
        best = np.zeros(texts, np.int64)
        counts = np.diff(firsts, append=len(self.starts))
        np.maximum.at(best, self.owners[firsts], counts << 32 | lengths)
        return (best >> 32) * (best & 0xFFFFFFFF)


def repeated_ngrams(units: np.ndarray, bounds: np.ndarray) -> Iterator[Repeats]:
    """For each size from 2. `units` are numbers for words or characters, text after text.

    An n-gram can repeat only if it starts with a shorter one that does, so each round sorts fewer.
    """
    units, owner = units.astype(np.int64), np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    starts, owners, prefixes = np.arange(len(units)), owner, owner
    for size in range(1, REPEATED_SIZES[-1] + 1):
        fits = np.flatnonzero(starts + size <= bounds[1:][owners])
        starts = starts[fits]
        keys = np.sort((prefixes[fits] << _BITS | units[starts + (size - 1)]) << _BITS | starts)
        is_new = np.ones(len(keys) + 1, bool)
        is_new[1:-1] = (keys[1:] ^ keys[:-1]) >> _BITS != 0
        recurring = np.flatnonzero(~(is_new[:-1] & is_new[1:]))
        starts, is_first = keys[recurring] & ((1 << _BITS) - 1), is_new[recurring]
        owners, prefixes = owner[starts], np.cumsum(is_first)
        if size > 1:
            yield Repeats(size, starts, is_first, owners)

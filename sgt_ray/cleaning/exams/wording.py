"""What of an exam's text a document must hold: its own words, without what many items share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sgt_ray.cleaning.exams.folding import PIECE, piece_hashes

_MANY = 5
_TELLING_BYTES = 32
"""Less than this is a turn of phrase. Neither is it an instruction, nor does it tell an item."""
_FEWEST_PIECES = 5


class Wording(NamedTuple):
    stretches: tuple[bytes, ...]
    """Folded. There are none if the text is of no use."""
    is_whole: bool
    """Whether all of them must be there unbroken, and not just most of their pieces."""
    length: int
    """Of the folded text."""

    @property
    def pieces(self) -> list[bytes]:
        """End to end. A stretch's last piece may overlap the one before."""
        return [
            stretch[min(start, len(stretch) - PIECE) :][:PIECE]
            for stretch in self.stretches
            for start in range(0, len(stretch), PIECE)
        ]

    def needed(self, pieces: int) -> int:
        return pieces if self.is_whole else min(max(pieces // 2 + 1, _FEWEST_PIECES), pieces)


def wordings(texts: Sequence[bytes], has_other_fields: bool) -> list[Wording]:
    """For the folded texts of one field of an exam."""
    counts, many = Counter(texts), min(max(len(texts), 2), _MANY)
    found = {}
    for text, own in zip(counts, _own_stretches(list(counts)), strict=True):
        is_stock = counts[text] >= many and (has_other_fields or len(text) < _TELLING_BYTES)
        if len(text) < PIECE or is_stock:
            found[text] = Wording((), True, len(text))
        elif (size := sum(map(len, own))) < _TELLING_BYTES:
            found[text] = Wording((text,), True, len(text))
        else:
            found[text] = Wording(own, size <= _FEWEST_PIECES * PIECE, len(text))
    return [found[text] for text in texts]


def _own_stretches(texts: Sequence[bytes]) -> Iterator[tuple[bytes, ...]]:
    content, many = b"\0".join(texts), min(max(len(texts), 2), _MANY)
    bounds = [0, *accumulate(len(text) + 1 for text in texts)]
    starts, stops = _shared_stretches(content, bounds, many)
    firsts = starts.searchsorted(bounds).tolist()
    for i in range(len(texts)):
        within = slice(firsts[i], firsts[i + 1])
        edges = [bounds[i], *stops[within].tolist()], [*starts[within].tolist(), bounds[i + 1] - 1]
        yield tuple(content[a:b] for a, b in zip(*edges, strict=True) if b - a >= PIECE)


def _shared_stretches(content: bytes, bounds: list[int], many: int) -> tuple[np.ndarray, ...]:
    """Where the long stretches start and stop, of which each piece stands `many` times."""
    ordered = np.sort(hashes := piece_hashes(content))
    common = np.unique(ordered[many - 1 :][ordered[many - 1 :] == ordered[: 1 - many]])
    del ordered
    is_common = np.zeros(len(content) + PIECE + 1, bool)
    for first in range(0, len(hashes) if len(common) else 0, 1 << 20):
        some = hashes[first : first + (1 << 20)]
        nearest = common.take(common.searchsorted(some), mode="clip")
        is_common[first : first + len(some)] = nearest == some
    for back in range(1, PIECE + 1):  # The pieces that run into the next text.
        is_common[np.array(bounds[1:]) - back] = False
    edges = np.flatnonzero(np.diff(is_common, prepend=False))
    starts, stops = edges[::2], edges[1::2] + PIECE - 1
    is_long = stops - starts >= _TELLING_BYTES
    return starts[is_long], stops[is_long]

"""MinHash signatures: two documents agree in each place with the chance of their similarity.

Similarity is Jaccard's: the n-grams that both have, over those that either has. An n-gram is 12
bytes of the text in capitals and without white space, from the start of a character on. Each is
hashed once, into one of the places, and each place keeps its lowest hash. While places stay empty,
the n-grams are hashed again for another round. So a long document costs one hash for each
character, and not 128. This is "fast similarity sketching" (Dahlgaard, Knudsen and Thorup, 2017).

Caches hold these signatures, and blocks follow from them: any change needs a new rule version.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from sgt_ray.characters import CODE_POINTS, Characters, Respelling, compiled, eights_of
from sgt_ray.documents import batches
from sgt_ray.tokenizer.encode import mend_surrogates
from sgt_ray.tokenizer.spacing import without_spaces

NGRAM = 12
"""In bytes: two or three English words, or four kana."""
SIZE = 128
"""The places in a signature. Each holds a byte."""

_END = 3  # Zeros, so that some n-gram reaches a text's last byte.
_ODD = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))
_EMPTY = np.uint64(2**64 - 1)
_HASH_BITS, _ROUND_SHIFT = 52, 48
_UNCASED = 0x1F000
"""No character from here on has a capital."""
_SLOTS = 1 << 14
"""A text that leaves a place empty has few distinct n-grams: far fewer than these."""


def signatures(texts: Sequence[str]) -> np.ndarray:
    """Give a signature for each text, as the rows of an array."""
    result, done = np.empty((len(texts), SIZE), np.uint8), 0
    scratch = np.empty(SIZE, np.uint64), np.full(_SLOTS, _EMPTY), np.empty(_SLOTS, np.int64)
    for batch in batches(texts, text_of=str):
        try:
            characters = Characters.of(batch, "strict")
        except UnicodeEncodeError:  # The tokens have the mended text.
            characters = Characters.of(list(map(mend_surrogates, batch)))
        content, bounds = _folding()(characters, gap=NGRAM)
        _sign(content, eights_of(content), bounds, result[done:], *scratch)
        done += len(batch)
    return result


@cache
def _folding() -> Respelling:
    def fold(letter: str) -> str:
        return without_spaces(letter.upper().replace("İ", "I")).decode()

    return Respelling(fold, range(_UNCASED), range(_UNCASED, CODE_POINTS))


@compiled
def _sign(
    content: np.ndarray,
    eights: np.ndarray,
    bounds: np.ndarray,
    result: np.ndarray,
    lowest: np.ndarray,
    seen: np.ndarray,
    taken: np.ndarray,
) -> None:
    """Sign each text of a batch.

    `seen` is a set of n-grams by their hashes, of which `taken` lists the slots in use.
    """
    for text in range(len(bounds) - 1):
        first = bounds[text]
        stop = max(bounds[text + 1] - NGRAM + _END - NGRAM, first) + 1
        starts = range(np.uint64(first), np.uint64(stop))
        lowest[:] = _EMPTY
        for start in starts:
            if content[start] & 0xC0 != 0x80:  # Not a character's later byte.
                _lower(lowest, _ngram(eights, start), 0)
        if _highest(lowest) == _EMPTY:
            count = 0  # A long text that repeats itself would take long, so each n-gram goes once.
            for start in starts:
                if content[start] & 0xC0 != 0x80 and count < len(seen) - 1:
                    ngram = _ngram(eights, start)
                    slot = np.int64(ngram >> np.uint64(20)) % _SLOTS
                    while seen[slot] != _EMPTY and seen[slot] != ngram:
                        slot = (slot + 1) % _SLOTS
                    if seen[slot] == _EMPTY:
                        seen[slot], taken[count], count = ngram, slot, count + 1
            round = 1
            while _highest(lowest) == _EMPTY:
                for slot in taken[:count]:
                    _lower(lowest, seen[slot], round)
                round += 1
            for slot in taken[:count]:
                seen[slot] = _EMPTY
        for place in range(SIZE):
            result[text, place] = lowest[place]  # The lowest byte.


@compiled
def _ngram(eights: np.ndarray, start: int) -> np.uint64:
    value = eights[start] * _ODD[0]
    value = (value ^ value >> np.uint64(32)) + eights[start + np.uint64(NGRAM - 8)]
    return value * _ODD[0] >> np.uint64(64 - _HASH_BITS)


@compiled
def _lower(lowest: np.ndarray, ngram: np.uint64, round: int) -> None:
    """Lower a signature's minimums by its n-grams' hashes.

    A hash from an earlier round always wins.
    """
    value = (ngram + np.uint64(round) * _ODD[0]) * _ODD[1]
    value = (value ^ value >> np.uint64(32)) * _ODD[2]
    place, ranked = (
        value >> np.uint64(57),
        value >> np.uint64(16) | np.uint64(round << _ROUND_SHIFT),
    )
    if ranked < lowest[place]:
        lowest[place] = ranked


@compiled
def _highest(values: np.ndarray) -> np.uint64:
    highest = values[0]
    for value in values:
        highest = max(highest, value)
    return highest


def mixed(values: np.ndarray) -> np.ndarray:
    """Scramble 64-bit values, so that similar ones give unrelated hashes."""
    hashes = values * _ODD[1]
    hashes ^= hashes >> 32
    hashes *= _ODD[2]
    return hashes


def distinct(values: np.ndarray) -> np.ndarray:
    """Give the distinct values in order, as np.unique does more slowly."""
    ordered = np.sort(values)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]

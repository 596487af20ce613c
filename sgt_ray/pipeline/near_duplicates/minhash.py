"""MinHash signatures: two documents agree in each place with the chance of their similarity.

Similarity is Jaccard's: the n-grams that both have, over those that either has. An n-gram is 12
bytes of the text in capitals and without white space, from the start of a character on. Each is
hashed once, into one of the places, and each place keeps its lowest hash. While places stay empty,
the n-grams are hashed again for another round. So a long document costs one hash for each
character, and not 128. This is "fast similarity sketching" (Dahlgaard, Knudsen and Thorup, 2017).

Caches hold these signatures, and blocks follow from them: any change needs a new rule version.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from sgt_ray.tokenizer.spacing import without_spaces

NGRAM = 12
"""In bytes: two or three English words, or four kana."""
SIZE = 128
"""The places in a signature. Each holds a byte."""

_END = b"\0\0\0"  # So that some n-gram reaches a text's last byte.
_ODD = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
# Without its type the array would be `ulonglong`, on which `minimum.at` is twenty times slower.
_EMPTY = np.uint64(2**64 - 1)
_HASH_BITS, _ROUND_SHIFT = 52, 48
_AT_A_TIME, _MOST_DOCUMENTS = 1 << 15, 512  # So that the arrays stay in the processor's cache.


def signatures(texts: Sequence[str]) -> np.ndarray:
    """A row for each text."""
    folded = [
        (without_spaces(text.upper().replace("İ", "I")) + _END).ljust(NGRAM, b"\0")
        for text in texts
    ]
    content, bounds = b"".join(folded), np.cumsum([0, *map(len, folded)])
    result = np.empty((len(texts), SIZE), np.uint8)
    for first, last in _batches(bounds):
        lowest = np.full((last - first, SIZE), _EMPTY)
        for start in range(bounds[first], bounds[last] - NGRAM + 1, _AT_A_TIME):
            stop = min(start + _AT_A_TIME + NGRAM - 1, bounds[last])
            ends = np.minimum(bounds[first + 1 : last + 1], stop) - start
            _lower(lowest, *_ngrams(content[start:stop], ends))
        result[first:last] = lowest  # The lowest byte.
    return result


def _batches(bounds: np.ndarray) -> Iterator[tuple[int, int]]:
    """Several short documents, or one long one."""
    last = 0
    while (first := last) < len(bounds) - 1:
        fitting = int(bounds.searchsorted(bounds[first] + _AT_A_TIME, "right")) - 1
        last = min(max(fitting, first + 1), first + _MOST_DOCUMENTS)
        yield first, last


def _ngrams(content: bytes, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hash of each n-gram, and which of the texts that end at `ends` it is in."""
    is_start = np.frombuffer(content, np.int8) >= -0x40  # Not a character's later byte.
    is_start[np.maximum(ends[:, None] - np.arange(1, NGRAM), 0)] = False
    starts = np.flatnonzero(is_start)
    eights = np.ndarray(len(content) - 7, "<u8", content, strides=(1,)).copy()
    hashes = eights.take(starts) * _ODD[0]
    hashes ^= hashes >> 32
    hashes += eights[NGRAM - 8 :].take(starts)
    hashes *= _ODD[0]
    hashes >>= 64 - _HASH_BITS
    return hashes, np.repeat(np.arange(len(ends)), np.diff(starts.searchsorted(ends), prepend=0))


def _lower(lowest: np.ndarray, ngrams: np.ndarray, owners: np.ndarray) -> None:
    """A hash from an earlier round always wins, so it does no harm to run too many."""
    hashes = mixed(ngrams)
    np.minimum.at(lowest.ravel(), owners * SIZE + _places(hashes), hashes >> 16)
    done = 1
    while True:
        is_open = lowest.max(axis=1) >= done << _ROUND_SHIFT
        if not is_open.any() or not len(left := np.flatnonzero(is_open[owners])):
            return
        ngrams, owners = ngrams[left], owners[left]
        if done == 1:  # A long text that repeats itself would take hundreds of rounds.
            both = distinct(owners.astype(np.uint64) << _HASH_BITS | ngrams)
            ngrams, owners = both & ((1 << _HASH_BITS) - 1), (both >> _HASH_BITS).astype(np.intp)
        rounds = np.arange(done, done + done // 2 + 1, dtype=np.uint64)[:, None]
        done += len(rounds)
        hashes = mixed(ngrams + rounds * _ODD[0])
        places, values = owners * SIZE + _places(hashes), hashes >> 16 | rounds << _ROUND_SHIFT
        np.minimum.at(lowest.ravel(), places.ravel(), values.ravel())


def _places(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> 57).view(np.int64)


def mixed(values: np.ndarray) -> np.ndarray:
    hashes = values * _ODD[1]
    hashes ^= hashes >> 32
    hashes *= _ODD[2]
    return hashes


def distinct(values: np.ndarray) -> np.ndarray:
    """As np.unique, which takes several times as long."""
    ordered = np.sort(values)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]

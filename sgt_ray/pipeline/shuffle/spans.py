"""Copying spans of tokens into a new order. A span is a document, or its share of one block."""

from collections.abc import Iterator

import numpy as np

_CHUNK_TOKENS = 1 << 18
_CHUNK_SPANS = 1 << 13
_SHORT_SPAN_TOKENS = 64  # Below this, indexing each token costs less than a Python slice a span.


def gather(tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Iterator[bytes]:
    """Give the bytes of the spans in turn."""
    view = tokens.data
    for some, are_short in _chunks(lengths):
        if are_short:
            yield tokens.take(_each_token(starts[some], lengths[some])).tobytes()
        else:
            spans = zip(starts[some].tolist(), lengths[some].tolist(), strict=True)
            yield b"".join([view[start : start + length] for start, length in spans])


def place(
    tokens: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    target: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Copy the spans to their offsets in the target."""
    view, into = tokens.data, target.data
    for some, are_short in _chunks(lengths):
        if are_short:
            taken = tokens.take(_each_token(starts[some], lengths[some]))
            target[_each_token(offsets[some], lengths[some])] = taken
        else:
            columns = (column[some].tolist() for column in (starts, lengths, offsets))
            for start, length, offset in zip(*columns, strict=True):
                into[offset : offset + length] = view[start : start + length]


def _chunks(lengths: np.ndarray) -> Iterator[tuple[slice, bool]]:
    """Give as many spans at a time as stay in the CPU's cache, and whether they are short."""
    ends = np.cumsum(lengths, dtype=np.int64)
    first = 0
    while first < len(ends):
        last = min(int(np.searchsorted(ends, ends[first] + _CHUNK_TOKENS)), first + _CHUNK_SPANS)
        yield slice(first, last), bool(lengths[first:last].mean() < _SHORT_SPAN_TOKENS)
        first = last


def _each_token(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    shifts = np.repeat(starts - starts_of(lengths), lengths)
    return shifts + np.arange(len(shifts))


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Give where spans start if they lie end to end."""
    return np.cumsum(lengths, dtype=np.int64) - lengths

"""A batch of texts as arrays, so that a rule can judge them all in a few calls."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def as_strings(texts: Sequence[str]) -> pa.Array:
    """A lone surrogate, which JSON can hold and UTF-8 cannot, becomes `?`."""
    return pa.array([text.encode(errors="replace") for text in texts], pa.large_binary()).view(
        pa.large_string()
    )


def code_points(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """All the texts' characters as numbers, and the bounds between the texts."""
    content = "".join(texts).encode("utf-32-le", "surrogatepass")
    return np.frombuffer(content, "<u4"), np.cumsum([0, *map(len, texts)])


def sums(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The sum of each text's values."""
    filled = np.flatnonzero(np.diff(bounds))
    result = np.zeros(len(bounds) - 1, np.int64)
    if len(filled):
        result[filled] = np.add.reduceat(values, bounds[filled], dtype=np.int64)
    return result


def shares(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return parts / np.maximum(wholes, 1)

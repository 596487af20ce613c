"""From rows of shards to the files that users know: `Shard.origin`, for many rows at a time."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


class FileNames:
    """This table finds the file behind each row of some shards, which go by their numbers."""

    def __init__(self, shards: Sequence[Sequence[str]]) -> None:
        """`shards` has the `file_names` of each."""
        self._names = pa.array([name for some in shards for name in some], pa.string())
        self._counts = np.array([*map(len, shards)], np.int64)
        self._firsts = np.cumsum(self._counts) - self._counts

    def origins(self, shards: np.ndarray, rows: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Give the file that each row is in, and its row there."""
        files_before = np.minimum(rows.astype(np.int64), self._counts[shards]) - 1
        return self._names.take(self._firsts[shards] + files_before), rows - files_before

"""What a model is given at a time."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

IGNORE = -100
"""The label of a token that has nothing to predict."""


class Batch(NamedTuple):
    """A batch is rows of tokens. Each of its tensors has the shape `[rows, tokens]`."""

    inputs: Tensor
    labels: Tensor
    """The id to predict at each token, or `IGNORE`."""
    positions: Tensor | None = None
    """Each token's position. Without them, a row counts from 0."""
    segments: Tensor | None = None
    """A token attends only to those of its row that have the same number here."""

    @classmethod
    def without_targets(cls) -> "Batch":
        return cls(*torch.tensor([[[0, 0]], [[IGNORE, IGNORE]]]))

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def split(self, rows: int) -> list["Batch"]:
        """Micro-batches of at most so many rows."""
        spans = (slice(first, first + rows) for first in range(0, len(self.inputs), rows))
        return [self._map(itemgetter(span)) for span in spans]

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return self._make(None if tensor is None else change(tensor) for tensor in self)


def shifted(rows: Sequence[np.ndarray], is_target: Sequence[np.ndarray] | None = None) -> Batch:
    """Next-token prediction on rows of any length. Padding comes last, so no token sees it.

    `is_target` says which of the tokens to predict. By default, all but a row's first are.
    """
    ids = padded(rows, 0, 2)
    labels = np.where(padded(is_target or [row >= 0 for row in rows], 0, 2), ids, IGNORE)
    return Batch(torch.from_numpy(ids[:, :-1]), torch.from_numpy(labels[:, 1:]))


def padded(rows: Sequence[Any], filling: int, min_width: int = 0) -> np.ndarray:
    table = np.full((len(rows), max(min_width, *map(len, rows))), filling)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table

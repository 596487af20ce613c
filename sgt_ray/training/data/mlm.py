"""Masking for a masked language model."""

from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import get_worker_info

from sgt_ray.errors import SgtError
from sgt_ray.training.batch import IGNORE, padded

_MAX_WORKERS = 1024


class MLMCollator:
    """An MLM collator masks rows of ids, as a DataLoader's `collate_fn`, into `(inputs, labels)`.

    It selects `mask_prob` of the ordinary tokens. Of those, 80% become `mask_id`, 10% a random
    ordinary token, and 10% stay. Labels hold the original id there, and -100 elsewhere. Short rows
    are filled with `pad_id`, by default the lowest special id.
    """

    def __init__(
        self,
        vocab_size: int,
        mask_id: int,
        special_ids: Iterable[int] = (),
        mask_prob: float = 0.15,
        seed: int = 0,
        *,
        pad_id: int | None = None,
    ) -> None:
        if not 0 <= mask_prob <= 1:
            raise SgtError(f"mask_prob is {mask_prob}, but must be from 0 to 1.")
        special = set(special_ids)
        self.pad_id = min(special - {mask_id}, default=mask_id) if pad_id is None else pad_id
        self.mask_id, self.mask_prob, self.seed = mask_id, mask_prob, seed
        special |= {mask_id, self.pad_id}
        if min(special) < 0:
            raise SgtError(f"Ids cannot be negative, as {min(special)} is.")
        self._is_ordinary = np.arange(max(vocab_size, max(special) + 1)) < vocab_size
        self._is_ordinary[list(special)] = False
        self._ordinary = np.flatnonzero(self._is_ordinary)
        if not len(self._ordinary):
            raise SgtError(f"All {vocab_size} ids are special, so there is nothing to mask.")
        # A DataLoader copies us into new workers for each epoch. These counts outlast the copies.
        self._calls = torch.zeros(_MAX_WORKERS + 1, dtype=torch.int64).share_memory_()

    def __call__(self, rows: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        worker = get_worker_info()
        slot = worker.id % _MAX_WORKERS + 1 if worker else 0
        calls = self._calls.numpy()
        calls[slot] += 1
        ids = self._stack(rows)
        draws = np.random.default_rng([slot, calls[slot], self.seed]).random(ids.shape)
        inputs, labels = self.mask(ids, draws)
        if not (labels != IGNORE).any() and (ordinary := self._is_ordinary[ids]).any():
            # The mean loss over no targets would be NaN, so the nearest miss is masked.
            place = np.argmin(np.where(ordinary, draws, 1))
            inputs.flat[place], labels.flat[place] = self.mask_id, ids.flat[place]
        return torch.from_numpy(inputs), torch.from_numpy(labels)

    def mask(self, ids: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the inputs and the labels, as a pure function of one uniform draw for each token."""
        if ids.size and not 0 <= ids.min() <= ids.max() < len(self._is_ordinary):
            raise SgtError(
                f"The rows hold ids from {ids.min()} to {ids.max()}, outside the vocabulary of "
                f"{len(self._is_ordinary):,}."
            )
        inputs = ids.astype(np.int64, order="C")
        labels = np.full(ids.shape, IGNORE)
        flat = inputs.reshape(-1)
        places = np.flatnonzero(draws < self.mask_prob)
        places = places[self._is_ordinary[flat[places]]]
        labels.reshape(-1)[places] = flat[places]

        # A selected token's draw is still uniform below mask_prob, so it also decides the fate.
        fate = draws.reshape(-1)[places] * (10 / (self.mask_prob or 1))
        is_swapped = fate < 1
        flat[places[fate >= 2]] = self.mask_id
        flat[places[is_swapped]] = self._ordinary[
            (fate[is_swapped] * len(self._ordinary)).astype(int)
        ]
        return inputs, labels

    def _stack(self, rows: Sequence[Any]) -> np.ndarray:
        # TensorDataset wraps each row in a tuple.
        rows = [
            r[0] if isinstance(r, tuple) and len(r) == 1 and isinstance(r[0], Sized) else r
            for r in rows
        ]
        if all(isinstance(row, torch.Tensor) for row in rows):
            return pad_sequence(list(rows), batch_first=True, padding_value=self.pad_id).numpy()
        return padded(rows, self.pad_id)

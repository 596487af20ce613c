"""Examples from a file of rows."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import xxhash

from sgt_ray.allow import Refusal
from sgt_ray.blocks.manifest import Manifest
from sgt_ray.blocks.order import permutation
from sgt_ray.errors import without_secrets
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.data.examples import Example, StageSteps
from sgt_ray.training.data.loader import rank_rows

_SORTED_BATCHES = 64


class RowExamples:
    """These `Examples` are what `read` makes of the config's files, and are held in memory.

    Examples of like length go into one batch, so that little of it is padding.
    """

    def __init__(
        self, config: TrainConfig, rank: int, world: int, read: Callable[[str], list[Example]]
    ) -> None:
        self._config, self._examples = config, read(config.data)
        self.notes: list[str] = []
        self.refusals: list[Refusal] = []
        self.held_out = self._unseen(read(config.validation_data)) if config.validation_data else []
        self._own = rank_rows(config.global_batch, rank, world)
        self._lengths = np.array([len(example.ids) for example in self._examples])
        self._steps_per_epoch = -(-len(self._examples) // config.global_batch)
        self._epoch = lru_cache(2)(self._order_epoch)
        self.stages = [StageSteps("", _fingerprint(self._examples), range(self._steps_per_epoch))]
        self.manifest: Manifest | None = None
        self.sources: list[str] = []
        self.longest = max(len(example.ids) for example in self._examples + self.held_out)
        self.longest_trained = int(self._lengths.max())

    def _unseen(self, examples: list[Example]) -> list[Example]:
        """Those to validate on. Which they are does not depend on their order in the file."""
        config, trained = self._config, set(map(_hash, self._examples))
        name = without_secrets(config.validation_data or "")
        unseen = [example for example in examples if _hash(example) not in trained]
        if not unseen:
            danger = (
                f"Every row of {name} is also in `data`, so the validation loss would be too low."
            )
            self.refusals.append(Refusal("seen_validation", danger, "Give it rows of its own."))
        elif len(unseen) < len(examples):
            self.notes.append(
                f"{name}: {len(examples) - len(unseen):,} rows that `data` has are left out."
            )
        chosen = sorted(unseen or examples, key=_hash)
        tokens = np.cumsum([len(example.ids) for example in chosen])
        count = max(int(tokens.searchsorted(config.validation_tokens, "right")), 1)
        if count < len(chosen):
            self.notes.append(f"{name}: `validation_tokens` holds a sample of {count:,} rows.")
        return sorted(chosen[:count], key=lambda example: len(example.ids))  # For less padding.

    def of_step(self, step: int) -> list[Example]:
        own = [self._examples[row] for row in self._rows(step)[self._own]]
        # An epoch's last batch may not reach this rank.
        return own or [Example(np.zeros(0, np.int32), np.zeros(0, bool))]

    def describe(self, step: int) -> str:
        numbers = sorted((self._rows(step) + 1).tolist())
        return f"It holds the examples {numbers} of {self._config.data_name}."

    def _rows(self, step: int) -> np.ndarray:
        epoch, step_in_epoch = divmod(step, self._steps_per_epoch)
        (rows, batches), size = self._epoch(epoch), self._config.global_batch
        first = int(batches[step_in_epoch]) * size
        return rows[first : first + size]

    def _order_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rows = permutation(len(self._lengths), 0, epoch, self._config.seed)
        pools = np.arange(len(rows)) // (self._config.global_batch * _SORTED_BATCHES)
        rows = rows[np.lexsort([self._lengths[rows], pools])]
        return rows, permutation(self._steps_per_epoch, 1, epoch, self._config.seed)


def _hash(example: Example) -> int:
    return xxhash.xxh3_64_intdigest(example.ids.tobytes())


def _fingerprint(examples: list[Example]) -> str:
    digest = xxhash.xxh3_128()
    for example in examples:
        arrays = (array.tobytes() for array in example if array is not None)
        digest.update(b"\xff".join(arrays) + b"\xff" * 4)
    return digest.hexdigest()

"""The order in which training reads a split. Pure numpy, so that tracing a step needs no torch."""

from functools import lru_cache

import numpy as np

from sgt_ray.errors import SgtError

_WINDOWS_IN_A_STRETCH = 8


def permutation(count: int, *entropy: int) -> np.ndarray:
    """A random order of `range(count)`.

    It rests on PCG64's raw output, which numpy keeps fixed, as it does not `Generator.shuffle`.
    """
    mask = np.uint64((1 << count.bit_length()) - 1)
    keys = np.random.PCG64(np.random.SeedSequence(entropy)).random_raw(count)
    keys &= ~mask  # All in place, since a build permutes hundreds of millions.
    keys |= np.arange(count, dtype=np.uint32)
    keys.sort()
    keys &= mask
    return keys.astype(np.uint32)


class Order:
    """Where each step's sequences start.

    Sequence `i` is the `seq_len + 1` tokens from `i * seq_len` on. They are shuffled within
    windows of about a block, so that a reader needs few blocks at a time. The first epoch takes
    the windows as they were built. Later ones shuffle stretches of windows too.
    """

    def __init__(
        self, tokens: int, block_tokens: int, seq_len: int, global_batch: int, seed: int
    ) -> None:
        if seq_len < 1 or global_batch < 1 or seed < 0:
            raise SgtError("seq_len and global_batch must be positive, and seed not negative.")
        self._seq_len, self._global_batch, self._seed = seq_len, global_batch, seed
        sequences = (tokens - 1) // seq_len
        self.steps_per_epoch = sequences // global_batch
        if self.steps_per_epoch < 1:
            raise SgtError(
                f"The data has {tokens:,} tokens, and one batch of {global_batch} x {seq_len} "
                f"needs {global_batch * seq_len + 1:,}. Lower global_batch or seq_len."
            )
        window_blocks = -(-4 * global_batch * seq_len // block_tokens)
        starts = np.arange(0, sequences * seq_len, window_blocks * block_tokens)
        self._bounds = np.append(-(-starts // seq_len), sequences)
        self._windows = lru_cache(2)(self._order_windows)
        self._sequences = lru_cache(4)(self._order_sequences)

    def starts(self, step: int) -> np.ndarray:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        places = step_in_epoch * self._global_batch + np.arange(self._global_batch)
        windows, firsts = self._windows(epoch)
        slots = np.searchsorted(firsts, places, "right") - 1
        sequences = [
            self._sequences(epoch, int(windows[slot]))[places[slots == slot] - firsts[slot]]
            for slot in np.unique(slots)
        ]
        return np.concatenate(sequences) * self._seq_len

    def _order_windows(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's windows, and how many sequences come before each."""
        windows = np.arange(len(self._bounds) - 1)
        if epoch:
            stretches = windows // _WINDOWS_IN_A_STRETCH
            ranks = permutation(int(stretches[-1]) + 1, 0, epoch, self._seed)
            windows = np.argsort(ranks[stretches], kind="stable")
        sizes = np.diff(self._bounds)[windows]
        return windows, np.cumsum(sizes) - sizes

    def _order_sequences(self, epoch: int, window: int) -> np.ndarray:
        first, last = self._bounds[window : window + 2].tolist()
        return first + permutation(last - first, window + 1, epoch, self._seed).astype(np.int64)

"""The objectives that read a file of rows."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash

from sgt_ray.blocks.order import permutation
from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Tokenizer, fetch_tokenizer
from sgt_ray.training.chat.chat_template import for_tuning
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.data.batches import Masker, shifted
from sgt_ray.training.data.loader import rank_rows
from sgt_ray.training.data.objective import Objective, StageSteps, Validation
from sgt_ray.training.data.rows import read_rows
from sgt_ray.training.data.sft import SFTDataset
from sgt_ray.training.step import Batch

_SORTED_BATCHES = 64


class _RowOrder:
    """Each step's rows. Rows of like length go together, so that little is padding."""

    def __init__(self, lengths: Sequence[int], config: TrainConfig) -> None:
        self._lengths, self._size, self._seed = np.array(lengths), config.global_batch, config.seed
        self.steps_per_epoch = -(-len(lengths) // self._size)
        self._epoch = lru_cache(2)(self._order_epoch)

    def rows(self, step: int) -> np.ndarray:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        rows, batches = self._epoch(epoch)
        first = int(batches[step_in_epoch]) * self._size
        return rows[first : first + self._size]

    def _order_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rows = permutation(len(self._lengths), 0, epoch, self._seed)
        pools = np.arange(len(rows)) // (self._size * _SORTED_BATCHES)
        rows = rows[np.lexsort([self._lengths[rows], pools])]
        return rows, permutation(self.steps_per_epoch, 1, epoch, self._seed)


def _on_rows(
    config: TrainConfig,
    rank: int,
    world: int,
    load: Callable[[str], list[tuple[np.ndarray, ...]]],
    make: Callable[[list[tuple[np.ndarray, ...]], int, int], Batch],
    **facts: Any,
) -> Objective:
    """An example is some arrays of one length. `make` takes some, the step and the first row."""
    examples = load(config.data)
    held_out = load(config.validation_data) if config.validation_data else []
    order = _RowOrder([len(example[0]) for example in examples], config)
    own = rank_rows(config.global_batch, rank, world)
    nothing = tuple(array[:0] for array in examples[0])  # An epoch's last batch may not reach us.

    def batch(step: int) -> Batch:
        return make([examples[i] for i in order.rows(step)[own]] or [nothing], step, own.start)

    def describe(step: int) -> str:
        return f"It holds the examples {sorted((order.rows(step) + 1).tolist())} of {config.data}."

    def validation() -> Validation:
        count = min(len(held_out), max(config.validation_tokens // config.seq_len, 1))
        for first in range(rank * config.micro_batch, count, world * config.micro_batch):
            made = make(held_out[first : min(first + config.micro_batch, count)], -1, first)
            yield made, torch.zeros_like(made.labels)

    digest = xxhash.xxh3_128()
    for example in examples:
        digest.update(b"\xff".join(array.tobytes() for array in example) + b"\xff" * 4)
    return Objective(
        batch,
        describe,
        validation if held_out else None,
        [StageSteps("", digest.hexdigest(), range(order.steps_per_epoch))],
        **facts,
    )


def mlm_on_rows(config: TrainConfig, rank: int, world: int) -> Objective:
    tokenizer = fetch_tokenizer(config.tokenizer) if config.tokenizer else None
    masker = Masker(config, tokenizer)

    def load(path: str) -> list[tuple[np.ndarray, ...]]:
        examples: list[tuple[np.ndarray, ...]] = []
        for row in read_rows(path):
            if not isinstance(ids := row.fields.get("ids"), list):
                raise row.lacks("`ids`, a list of token ids")
            for id in ids:
                if type(id) is not int or not 0 <= id < masker.vocab_size:
                    raise row.error(f"{id!r} is no id in a vocabulary of {masker.vocab_size:,}")
            while ids and ids[-1] == masker.pad_id:  # Rows may come padded already.
                ids.pop()
            tokens = np.array(ids, np.int32)
            # A row longer than seq_len goes on in the next example.
            examples += [
                (tokens[i : i + config.seq_len],) for i in range(0, len(tokens), config.seq_len)
            ]
        if not examples:
            raise SgtError(f"{path} has no ids.")
        return examples

    def make(examples: list[tuple[np.ndarray, ...]], step: int, first_row: int) -> Batch:
        return masker([ids for (ids,) in examples], step, first_row)

    return _on_rows(
        config, rank, world, load, make, vocab_size=masker.vocab_size, tokenizer=tokenizer
    )


def sft(config: TrainConfig, tokenizer: Tokenizer | None, rank: int, world: int) -> Objective:
    if tokenizer is None:
        raise SgtError(f"{config.init_from} has no tokenizer, so it cannot be given text.")
    notes, options = [], config.sft.model_dump()
    if config.sft.chat_template:
        size, tokenizer = tokenizer.vocab_size, for_tuning(tokenizer, config.sft.chat_template)
        options["chat_template"] = "auto"
        if added := [token for token, id in tokenizer.special_ids.items() if id >= size]:
            notes.append(f"The tokenizer and the model gain {' and '.join(added)}.")
    elif "chat_template" in tokenizer.config:
        notes.append(
            "Warning: the model has a chat template, and this run teaches it another way of being "
            "asked. To keep its own, set `sft: {chat_template: auto}`."
        )

    def load(path: str) -> list[tuple[np.ndarray, ...]]:
        dataset = SFTDataset(path, tokenizer, config.seq_len + 1, **options, quiet=True)
        notes.extend(f"Warning: {text}" for text in dataset.warnings if path == config.data)
        notes.append(f"{path}: {dataset.counts}.")
        return list(dataset.examples)

    def make(examples: list[tuple[np.ndarray, ...]], step: int, first_row: int) -> Batch:
        return shifted(*zip(*examples, strict=True))

    facts = {"vocab_size": tokenizer.vocab_size, "tokenizer": tokenizer, "notes": notes}
    return _on_rows(config, rank, world, load, make, **facts)

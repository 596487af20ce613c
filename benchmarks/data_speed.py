"""Times BlockLoader and MLMCollator on one core, beside the plain ways of doing the same."""

import argparse
import os
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
import torch

from sgt_ray import Blocks
from sgt_ray.training import BlockLoader, MLMCollator

VOCABULARY, MASK, SPECIAL = 30_000, 4, 5


def seconds_per_call(call: Callable[[], object], calls: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - started) / calls

    once()
    return median(once() for _ in range(5))


def plain_loader(block: Path, rows: int, seq_len: int) -> Iterator[tuple[torch.Tensor, ...]]:
    tokens = np.load(block, mmap_mode="r")
    while True:
        starts = np.random.randint(len(tokens) - seq_len, size=rows)
        yield tuple(
            torch.from_numpy(
                np.stack([tokens[s : s + seq_len] for s in starts + shift]).astype(int)
            )
            for shift in (0, 1)
        )


def loop_collator(rows: list) -> tuple[torch.Tensor, torch.Tensor]:
    """A Python loop over each token. Rows may be tensors or, much faster, lists."""
    inputs = [row.clone() if torch.is_tensor(row) else row[:] for row in rows]
    labels = [[-100] * len(row) for row in rows]
    for row, targets in zip(inputs, labels, strict=True):
        for i in range(len(row)):
            if row[i] >= SPECIAL and random.random() < 0.15:
                targets[i], fate = int(row[i]), random.random()
                if fate < 0.9:
                    row[i] = MASK if fate < 0.8 else random.randrange(SPECIAL, VOCABULARY)
    return torch.stack([torch.as_tensor(row) for row in inputs]), torch.tensor(labels)


def transformers_collator() -> Callable[[list], object]:
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    return DataCollatorForLanguageModeling(tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, nargs="?", help="local blocks, for the loaders")
    output = parser.parse_args().output
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)

    if output:
        loaders = {
            "BlockLoader": iter(BlockLoader(Blocks(output), 2048, 512)),
            "np.load and slices": plain_loader(output / "train/block_00000.npy", 512, 2048),
        }
        for name, batches in loaders.items():
            rate = 512 * 2048 / seconds_per_call(partial(next, batches), 100)
            print(f"512 x 2048  {name}: {rate / 1e6:.0f}M tokens/s")

    for shape in (100, 64), (64, 512):
        rows = torch.randint(VOCABULARY, shape)
        collate = MLMCollator(VOCABULARY, MASK, range(SPECIAL))
        ours = seconds_per_call(partial(collate, list(rows)), 200)
        print(f"{shape}  MLMCollator: {ours * 1e3:.3f} ms")
        others: dict[str, Callable[[], object]] = {
            "loop over tensors": partial(loop_collator, list(rows)),
            "loop over lists": partial(loop_collator, rows.tolist()),
        }
        if find_spec("transformers"):
            others["transformers"] = partial(transformers_collator(), list(rows))
        for name, call in others.items():
            seconds = seconds_per_call(call, 5)
            print(f"{shape}  {name}: {seconds * 1e3:.2f} ms, {seconds / ours:.0f}x ours")


if __name__ == "__main__":
    main()

"""An output in other trainers' formats, written a block at a time."""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal

import numpy as np

from sgt_ray import storage
from sgt_ray.blocks import ownership
from sgt_ray.blocks.opened import OpenedBuild
from sgt_ray.blocks.reader import HEADER_BYTES, as_url, split_of
from sgt_ray.errors import SgtError

ExportFormat = Literal["megatron", "llmc"]

_EXPORTED = {"megatron": r"(train|val)\.(bin|idx)", "llmc": r"(train|val)_\d{6}\.bin"}


def export(
    output: str | os.PathLike[str],
    format: ExportFormat,
    to: str | os.PathLike[str],
    overwrite: bool = False,
) -> list[str]:
    """Write an output's splits in another trainer's format, and give the files' names."""
    folder = as_url(to)
    build = OpenedBuild(as_url(output))
    if folder.startswith("hf://"):
        raise SgtError("--to must be a folder or an s3:// URL.")
    # Also those that this export would not write, since a trainer would read them with the others.
    names = [name for name in storage.walk(folder) if re.fullmatch(_EXPORTED[format], name)]
    earlier = [f"{folder}/{name}" for name in sorted(names)]
    ownership.claim(earlier, overwrite)
    ownership.remove(earlier)
    write = _megatron if format == "megatron" else _llmc
    splits = build.manifest.splits
    return [url for split in splits for url in write(build, split, f"{folder}/{split}")]


def _tokens(build: OpenedBuild, name: str) -> Iterator[bytes]:
    for number, chunk in enumerate(build.chunks(name)):
        yield chunk if number else chunk[HEADER_BYTES:]


def _megatron(build: OpenedBuild, split: str, prefix: str) -> Iterator[str]:
    """Write a split as one .bin and one .idx, in which each document is a sequence.

    Ids are below 2^31, so uint32 reads the same as int32.
    """
    blocks = split_of(build, split)
    numbers = range(len(blocks.entries))
    size = sum(entry.tokens for entry in blocks.entries) * blocks.dtype.itemsize
    tokens = (chunk for entry in blocks.entries for chunk in _tokens(build, entry.name))
    ownership.write(f"{prefix}.bin", tokens, size=size)
    yield f"{prefix}.bin"
    lengths = [blocks.index(number)["length"].to_numpy().astype("<i4") for number in numbers]
    size = 42 + 20 * sum(map(len, lengths))  # What `megatron_index` yields.
    ownership.write(f"{prefix}.idx", megatron_index(lengths, blocks.dtype.itemsize), size=size)
    yield f"{prefix}.idx"


def megatron_index(lengths: list[np.ndarray], itemsize: int) -> Iterable[bytes]:
    """Yield the bytes of Megatron's .idx file, for documents of these lengths."""
    count = sum(map(len, lengths))
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if itemsize == 2 else 4, count, count + 1)
    yield from (some.astype("<i4").tobytes() for some in lengths)
    before = 0
    for some in lengths:
        yield ((before + np.cumsum(some, dtype=np.int64) - some) * itemsize).astype("<i8").tobytes()
        before += int(some.sum(dtype=np.int64))
    for first in range(0, count + 1, 1 << 20):
        yield np.arange(first, min(first + (1 << 20), count + 1), dtype="<i8").tobytes()


def _llmc(build: OpenedBuild, split: str, prefix: str) -> Iterator[str]:
    """Write a file for each block, because llm.c's header counts tokens in 32 bits."""
    blocks = split_of(build, split)
    magic = (20240520, 1) if blocks.dtype.itemsize == 2 else (20240801, 7)
    for number, entry in enumerate(blocks.entries):
        url = f"{prefix}_{number:06}.bin"
        header = struct.pack("<3i1012x", *magic, entry.tokens)
        ownership.write(url, chain([header], _tokens(build, entry.name)))
        yield url

"""The scatter step: some token shards to one run, which holds their tokens in output order."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash

from sgt_ray import storage
from sgt_ray.pipeline.shuffle.runs import Stretch, gather, read_stretches


@dataclass(frozen=True)
class ScatterJob:
    name: str
    """For people: the shards whose tokens it holds."""
    url: str
    dtype: np.dtype
    inputs: list[Stretch]
    starts: np.ndarray
    """Where each span starts in the inputs, end to end."""
    lengths: np.ndarray
    bounds: np.ndarray
    """The spans from `bounds[i]` up to `bounds[i + 1]` go to the wave's block `i`."""

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))


@dataclass(frozen=True)
class Scattered:
    pieces: list[tuple[int, int]]
    """The size in bytes and the checksum of what the run holds for each of the wave's blocks."""
    damaged: list[str]
    """Token shards that failed their checksums. If there are any, no run was written."""


def scatter(job: ScatterJob) -> Scattered:
    tokens, damaged = read_stretches(job.inputs, job.dtype)
    if damaged:
        return Scattered([], damaged)
    pieces = []
    with storage.create(job.url) as run:
        for first, last in pairwise(job.bounds.tolist()):
            size, checksum = 0, xxhash.xxh3_64()
            for chunk in gather(tokens, job.starts[first:last], job.lengths[first:last]):
                run.write(chunk)
                checksum.update(chunk)
                size += len(chunk)
            pieces.append((size, checksum.intdigest()))
    return Scattered(pieces, [])

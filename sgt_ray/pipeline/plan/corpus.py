"""What the driver knows of the tokenized documents: lengths, rows and hashes, never tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import psutil

from sgt_ray import terminal
from sgt_ray.errors import SgtError
from sgt_ray.sources.shard import Part, Shard, Tally

BYTES_PER_DOCUMENT = 100
"""The driver's peak memory for each document, through planning and shuffling."""


class Segment(NamedTuple):
    """A stretch of whole documents in a token shard, which can be read and checked alone."""

    documents: int
    tokens: int
    checksum: int


@dataclass(frozen=True)
class TokenShard:
    key: str
    lengths: np.ndarray
    rows: np.ndarray
    hashes: np.ndarray
    segments: list[Segment]
    tally: Tally

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)


@dataclass(frozen=True)
class ReadShard:
    source: str
    shard: Shard
    parts: list[TokenShard]
    tally: Tally

    @property
    def documents(self) -> int:
        return sum(len(part.lengths) for part in self.parts)

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts)


class Corpus:
    """The documents that were read, numbered by source, then shard, then row."""

    def __init__(
        self, sources: Mapping[str, Sequence[Shard]], loaded: Mapping[Part, TokenShard]
    ) -> None:
        self.shards = [
            _join(name, shard, [loaded[part] for part in shard.parts])
            for name, shards in sources.items()
            for shard in shards
        ]
        self.shard_bounds = [0, *accumulate(shard.documents for shard in self.shards)]
        refuse_too_many_documents(self.shard_bounds[-1])
        firsts = accumulate(map(len, sources.values()), initial=0)
        self.source_bounds = [self.shard_bounds[first] for first in firsts]
        self.parts = [part for shard in self.shards for part in shard.parts]
        self.lengths = np.concatenate([part.lengths for part in self.parts])

    def hashes(self) -> np.ndarray:
        return np.concatenate([part.hashes for part in self.parts])

    def rows(self) -> np.ndarray:
        """Each document's row in its shard."""
        rows = []
        for shard in self.shards:
            before = accumulate((part.tally.rows for part in shard.parts), initial=0)
            rows += [part.rows + offset for part, offset in zip(shard.parts, before, strict=False)]
        return np.concatenate(rows)

    def of_source(self, name: str) -> list[ReadShard]:
        return [shard for shard in self.shards if shard.source == name]


def refuse_too_many_documents(documents: int) -> None:
    memory = psutil.virtual_memory().total
    limit = min(memory // BYTES_PER_DOCUMENT, 2**32 - 1)
    if documents > limit:
        raise SgtError(
            f"This build has about {documents:,} documents, counting repeats. Planning takes "
            f"{BYTES_PER_DOCUMENT} bytes for each, so a driver with {terminal.size(memory)} of "
            f"memory can plan {limit:,}. Use a larger driver, or divide the build."
        )


def _join(source: str, shard: Shard, parts: list[TokenShard]) -> ReadShard:
    tally = Tally()
    for part in parts:
        tally.extend(part.tally)
    return ReadShard(source, shard, parts, tally)

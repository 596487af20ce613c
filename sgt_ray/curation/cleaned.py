"""A cleaned part in the work folder, as the driver and the later jobs know it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from sgt_ray import storage
from sgt_ray.curation import tables
from sgt_ray.curation.verdicts import RuleSummary, ShownExample
from sgt_ray.sources.file_names import FileNames
from sgt_ray.sources.shard import Shard

KEPT = pa.schema(
    {"row": pa.int64(), "text": pa.string(), "url": pa.string(), "score": pa.float64()}
    | {"original": pa.string(), "size": pa.uint32(), "hash": pa.uint64()}
)


class Notes(BaseModel):
    """The notes sum up a cleaned part. They are written after its two tables."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    rows: int = 0
    documents: int = 0
    bytes: int = 0
    dropped: Counter[str] = Counter()
    changed: Counter[str] = Counter()
    checksums: list[str] = []
    user_files: dict[str, str] = {}
    seen: dict[str, RuleSummary] = {}
    first: list[ShownExample] = []
    """The first few documents that stay."""

    @classmethod
    def read(cls, url: str) -> "Notes":
        return cls.model_validate_json(storage.read(f"{url}.json"))


@dataclass(frozen=True)
class Cleaned:
    """A cleaned part says where one part's results lie, and how much stayed.

    A document's *position* is its number among those that stayed.
    """

    url: str
    shard: Shard
    rows_before: int
    documents: int
    bytes: int
    drops: int
    checksums: tuple[str, ...]

    @property
    def kept(self) -> str:
        return f"{self.url}.kept"

    def column(self, name: str) -> np.ndarray:
        return tables.read(self.kept, [name])[name].to_numpy()

    def origins(self, rows: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """The file of each of the part's rows, and its row there."""
        files = FileNames([self.shard.file_names])
        return files.origins(np.zeros_like(rows), rows + self.rows_before)


class Piece(NamedTuple):
    """A piece is a stretch of a cleaned part's documents."""

    cleaned: Cleaned
    positions: range
    is_copy: bytes
    """A bit for each document, which is set if it is a copy."""

    def groups(self) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Tables of its documents, each with whether they are copies."""
        is_copy = np.unpackbits(np.frombuffer(self.is_copy, np.uint8)).view(bool)
        for first, table in tables.groups(self.cleaned.kept, self.positions):
            yield table, is_copy[first - self.positions.start :][: len(table)]


def even_shares(
    parts: Sequence[Cleaned], copies: Sequence[np.ndarray], most: int, with_copies: bool = False
) -> list[list[Piece]]:
    """Cut the documents into the fewest equal shares that have about `most` bytes of text or less.

    `copies` has their positions in each part. They take no room, unless `with_copies`.
    """

    def sizes(part: Cleaned, own: np.ndarray) -> np.ndarray:
        found = part.column("size").astype(np.int64)
        if not with_copies:
            found[own] = 0
        return found

    both = [pair for pair in zip(parts, copies, strict=True) if pair[0].documents]
    total = sum(int(sizes(part, own).sum()) if len(own) else part.bytes for part, own in both)
    if not total:
        return []
    shares: list[list[Piece]] = [[] for _ in range(-(-total // most))]
    before = 0
    for part, own in both:
        own_sizes = sizes(part, own)
        is_copy = np.zeros(part.documents, bool)
        is_copy[own] = True
        middles = before + np.cumsum(own_sizes) - own_sizes / 2
        numbers = np.minimum(middles * (len(shares) / total), len(shares) - 1).astype(int)
        for first, last in pairwise(np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))):
            if own_sizes[first:last].any():
                bits = np.packbits(is_copy[first:last]).tobytes()
                shares[numbers[first]].append(Piece(part, range(first, last), bits))
        before += int(own_sizes.sum())
    return list(filter(None, shares))

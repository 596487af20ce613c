"""Signatures in the cache. A sheet holds those of some segments of one token shard."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import xxhash

from sgt_ray import storage
from sgt_ray.pipeline.near_duplicates.minhash import SIZE, signatures
from sgt_ray.pipeline.plan.corpus import Corpus, Segment
from sgt_ray.pipeline.shuffle.runs import Stretch, read_stretches
from sgt_ray.pipeline.tokenize.cache import Cache
from sgt_ray.recipe.versions import VERSIONS
from sgt_ray.tokenizer.spacing import Spellings

_MOST_DOCUMENTS, _MOST_TOKENS = 1 << 17, 1 << 26
_CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class Sheet:
    name: str
    """The shard, for people."""
    key: str
    number: int
    first: int
    """Its first document's number in the corpus."""
    start: int
    """The tokens before it in the token shard."""
    segments: list[Segment]

    @property
    def documents(self) -> int:
        return sum(segment.documents for segment in self.segments)

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)

    def read(self, cache: Cache) -> np.ndarray | None:
        """None if the cache does not hold it, whole, for these tokens and in today's version."""
        with suppress(FileNotFoundError):
            content = memoryview(storage.read(cache.signatures_url(self.key, self.number)))
            body = content[:-_CHECKSUM_BYTES]
            if content[-_CHECKSUM_BYTES:] == self._checksum(body):
                return np.frombuffer(body, np.uint8).reshape(-1, SIZE)
        return None

    def make(self, cache: Cache, spellings: Spellings, staging: str) -> np.ndarray | None:
        """None if the tokens are damaged."""
        rows, start = [], self.start
        for segment in self.segments:
            pieces = [(segment.tokens * cache.itemsize, segment.checksum)]
            stretch = Stretch(cache.tokens_url(self.key), start * cache.itemsize, pieces)
            content, damaged = read_stretches([stretch])
            if damaged:
                return None
            tokens, start = content.view(cache.dtype), start + segment.tokens
            # Every document ends in the EOS, and holds no other.
            ends = np.flatnonzero(tokens == tokens[-1:]) + 1
            rows.append(signatures(list(spellings.texts(tokens, np.append(0, ends)))))
        self.save(made := np.concatenate(rows), cache, staging)
        return made

    def save(self, rows: np.ndarray, cache: Cache, staging: str | None) -> None:
        body, url = rows.tobytes(), cache.signatures_url(self.key, self.number)
        storage.write(url, body + self._checksum(body), staging=staging)

    def _checksum(self, body: bytes | memoryview) -> bytes:
        made_of = VERSIONS["near_duplicates"], [tuple(one) for one in self.segments]
        return xxhash.xxh3_64_digest(body, xxhash.xxh3_64_intdigest(repr(made_of).encode()))


def sheets_of(corpus: Corpus) -> Iterator[Sheet]:
    """A token shard alone decides how it is divided, so its sheets serve any recipe."""
    first = 0
    for read in corpus.shards:
        for part in read.parts:
            start = 0
            for number, segments in enumerate(_divided(part.segments)):
                yield (one := Sheet(read.shard.file.name, part.key, number, first, start, segments))
                first, start = first + one.documents, start + one.tokens


def _divided(segments: list[Segment]) -> Iterator[list[Segment]]:
    some: list[Segment] = []
    for segment in filter(lambda segment: segment.documents, segments):
        some.append(segment)
        documents, tokens, _ = map(sum, zip(*some, strict=True))
        if documents >= _MOST_DOCUMENTS or tokens >= _MOST_TOKENS:
            yield some
            some = []
    if some:
        yield some

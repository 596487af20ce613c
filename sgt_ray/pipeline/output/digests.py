"""The digest of the documents behind a stage or a val split, by which stored blocks are judged.

A build's ids cover its recipe and its files. They cannot cover all that a user's function goes by,
so the same ids may come to other documents. Blocks that are kept beside those would repeat
documents, and leak val's into train.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from sgt_ray.blocks.claim import Claim
from sgt_ray.pipeline.plan.corpus import Corpus
from sgt_ray.pipeline.plan.mix import Stream
from sgt_ray.pipeline.plan.windows import Window


def stream_names(streams: Mapping[str, Sequence[Stream]]) -> dict[str, Stream]:
    """Each stream by the name under which its digest is stored."""
    stages = {f"train/{number}": stream for number, stream in enumerate(streams["train"])}
    return stages | ({"val": streams["val"][0]} if "val" in streams else {})


def digest_of(stream: Stream, corpus_digest: str) -> str:
    """`corpus_digest` covers the content and the rows of all that had been read for the stream."""
    digest = xxhash.xxh3_128(corpus_digest.encode())
    for column in (stream.documents, stream.epochs, stream.ends):
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Planned:
    """These are the blocks that a build is to have, with what stored ones must agree with."""

    blocks: Sequence[Window]
    streams: Mapping[str, Sequence[Stream]]
    """By split."""
    digests: Mapping[str, str]
    """By the streams' names."""
    corpus: Corpus

    def differing(self, claim: Claim, stored_index: Callable[[str], bytes | None]) -> set[str]:
        """The streams for which the output has other documents.

        `stored_index` gives the index of a block, if the output has one that would be kept.
        """
        if claim.digests:
            return {n for n, own in self.digests.items() if claim.digests.get(n, own) != own}
        check = cache(lambda: IndexCheck(self.corpus))
        for block in self.blocks:
            if (index := stored_index(block.name)) and check().holds(block, index) is False:
                return set(self.digests)
        return set()

    def blocks_of(self, names: Iterable[str]) -> list[str]:
        streams = [id(stream_names(self.streams)[name]) for name in names]
        return [block.name for block in self.blocks if id(block.stream) in streams]


class IndexCheck:
    """This judges the blocks of an output that has no digests, by what their indexes list."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self._rows = corpus, corpus.rows(slice(0, corpus.shard_bounds[-1]))
        self._sources = np.array([read.source for read in corpus.shards], object)
        self._is_bundled = np.array([bool(read.shard.bundled) for read in corpus.shards])

    def holds(self, block: Window, index: bytes) -> bool | None:
        """Whether the index lists the documents that are planned. None if it cannot be read."""
        try:
            table = pq.ParquetFile(pa.BufferReader(index)).read()
        except (OSError, pa.ArrowException):
            return None
        stream, places = block.stream, np.array(block.places)
        starts = np.where(places, stream.ends[places - 1], 0)
        places, starts = places[starts >= block.start], starts[starts >= block.start]
        documents = stream.documents[places]
        shards = np.searchsorted(self._corpus.shard_bounds, documents, "right") - 1
        planned = {
            "offset": starts - block.start,
            "length": stream.ends[places] - starts,
            "source": self._sources[shards],
            "row": np.where(self._is_bundled[shards], 1, self._rows[documents]),
            "epoch": stream.epochs[places],
        }
        return all(np.array_equal(table[name].to_numpy(), own) for name, own in planned.items())

"""The assemble step: a slice of each run to one block and its index."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sgt_ray import storage
from sgt_ray.blocks.manifest import Block, index_name
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.output.receipts import Receipts
from sgt_ray.pipeline.output.sink import Delivery, Sink
from sgt_ray.pipeline.shuffle.runs import Stretch, gather, read_stretches


@dataclass(frozen=True)
class Index:
    """The documents that start in a block."""

    offsets: np.ndarray
    lengths: np.ndarray
    shards: np.ndarray
    """Places in `names`."""
    rows: np.ndarray
    epochs: np.ndarray
    names: list[tuple[str, str]]
    """Source and shard."""

    def tokens_by_source(self) -> Counter[str]:
        tokens: Counter[str] = Counter()
        for (source, _), amount in zip(
            self.names, np.bincount(self.shards, self.lengths), strict=True
        ):
            tokens[source] += int(amount)
        return tokens

    def to_parquet(self) -> bytes:
        def named(field: int) -> pa.Array:
            names = pa.array([name[field] for name in self.names], pa.string()).dictionary_encode()
            return names.take(self.shards)

        columns = {
            "offset": self.offsets.astype(np.int64),
            "length": self.lengths.astype(np.int64),
            "source": named(0),
            "shard": named(1),
            "row": self.rows.astype(np.int64),
            "epoch": self.epochs.astype(np.int32),
        }
        content = io.BytesIO()
        pq.write_table(
            pa.table(columns),
            content,
            compression="zstd",
            use_dictionary=["source", "shard"],
            store_schema=False,  # So that readers get plain strings.
        )
        return content.getvalue()


@dataclass(frozen=True)
class AssembleJob:
    name: str
    """The block's name in the output."""
    dtype: np.dtype
    slices: list[Stretch]
    """What the runs hold for this block, in the order of the runs."""
    runs: np.ndarray
    """The run that holds each of the block's spans."""
    lengths: np.ndarray
    index: Index

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))


@dataclass(frozen=True)
class Assemble:
    sink: Sink
    receipts: Receipts

    def __call__(self, job: AssembleJob) -> tuple[Block, Delivery]:
        with self.sink.staging() as folder:
            block = self._write(job, folder, durable=self.sink.stages_in_place)
            delivery = self.sink.deliver(folder, block.checksums)
        if delivery.in_place:
            self.receipts.write(block, delivery.in_place)
        return block, delivery

    def _write(self, job: AssembleJob, folder: str, durable: bool) -> Block:
        index, checksum = job.index.to_parquet(), hashlib.sha256()
        storage.write(f"{folder}/{index_name(job.name)}", index, durable=durable)
        with storage.create(f"{folder}/{job.name}", durable=durable) as stream:
            for chunk in _content(job):
                stream.write(chunk)
                checksum.update(chunk)
            block = Block(
                name=job.name,
                tokens=job.tokens,
                documents=len(job.index.offsets),
                sha256=checksum.hexdigest(),
                index_sha256=hashlib.sha256(index).hexdigest(),
            )
            # Before the block appears, so that no crash leaves a whole block that must be redone.
            self.receipts.write(block, {})
        return block


def _content(job: AssembleJob) -> Iterator[bytes]:
    """The block as np.save would write it."""
    tokens, damaged = read_stretches(job.slices, job.dtype)
    if damaged:
        raise SgtError(
            f"The scratch file {damaged[0]} was removed or damaged while the build ran. "
            "Check the cache's disk, then run the same command: finished work is kept."
        )
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(tokens))
    yield header.getvalue()

    # Each run holds its spans in output order, and the slices lie end to end.
    as_read = np.argsort(job.runs, kind="stable")
    starts = np.empty(len(as_read), np.int64)
    starts[as_read] = np.cumsum(job.lengths[as_read], dtype=np.int64) - job.lengths[as_read]
    yield from gather(tokens, starts, job.lengths)

"""A plan to the jobs of a two-pass shuffle, a wave of blocks at a time. No Ray, no I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sgt_ray.blocks.manifest import block_name
from sgt_ray.pipeline.plan.corpus import Corpus
from sgt_ray.pipeline.plan.mix import Stream
from sgt_ray.pipeline.shuffle.assemble import AssembleJob, Index
from sgt_ray.pipeline.shuffle.runs import Stretch
from sgt_ray.pipeline.shuffle.scatter import Scattered, ScatterJob
from sgt_ray.pipeline.tokenize.cache import Cache

_MIN_RUN_BYTES = 32 << 20
_LARGE_RUN_BYTES = 256 << 20
_MANY_RUNS = 512


@dataclass(frozen=True)
class Window:
    """A block to be: the tokens of a stream from `start` up to `stop`."""

    name: str
    stream: Stream
    start: int
    stop: int

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def places(self) -> slice:
        """The stream's documents that have tokens here."""
        ends = self.stream.ends
        return slice(ends.searchsorted(self.start, "right"), ends.searchsorted(self.stop) + 1)

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each of those documents starts in the stream, and how many tokens it has here."""
        places, ends = self.places(), self.stream.ends
        edges = np.append(ends[places.start - 1] if places.start else 0, ends[places])
        return edges[:-1], np.diff(edges.clip(self.start, self.stop)).astype(np.uint32)


def windows(streams: Mapping[str, Stream], block_tokens: int) -> list[Window]:
    return [
        Window(block_name(split, number), stream, start, min(start + block_tokens, stream.tokens))
        for split, stream in streams.items()
        for number, start in enumerate(range(0, stream.tokens, block_tokens))
    ]


def waves(blocks: Sequence[Window], max_tokens: int) -> Iterator[list[Window]]:
    wave: list[Window] = []
    tokens = 0
    for block in blocks:
        if wave and tokens + block.tokens > max_tokens:
            yield wave
            wave, tokens = [], 0
        wave.append(block)
        tokens += block.tokens
    if wave:
        yield wave


class ShuffleJobs:
    """Divides the corpus into the inputs of runs, and makes each wave's jobs."""

    def __init__(
        self, corpus: Corpus, cache: Cache, dtype: np.dtype, block_tokens: int, scratch: str
    ) -> None:
        self._corpus, self._dtype, self.scratch = corpus, dtype, scratch
        self._rows = corpus.rows()
        self._shard_of = {
            cache.tokens_url(part.key): read.shard.file.name
            for read in corpus.shards
            for part in read.parts
        }
        self._inputs: list[list[Stretch]] = []
        self._run_of = np.empty(len(corpus.lengths), np.uint32)
        self._start_in_run = np.empty(len(corpus.lengths), np.uint32)
        # A run's input is about a block's size. Reads are runs x blocks, so a large corpus with
        # small blocks gets larger runs.
        corpus_bytes = sum(part.tokens for part in corpus.parts) * dtype.itemsize
        few = min(corpus_bytes // _MANY_RUNS, _LARGE_RUN_BYTES)
        self._divide(cache, max(block_tokens * dtype.itemsize, _MIN_RUN_BYTES, few))

    def _divide(self, cache: Cache, run_bytes: int) -> None:
        first = filled = 0
        for part in self._corpus.parts:
            url, offset = cache.tokens_url(part.key), 0
            for segment in part.segments:
                size = segment.tokens * self._dtype.itemsize
                if not self._inputs or filled + size > run_bytes:
                    self._inputs.append([])
                    filled = 0
                stretches = self._inputs[-1]
                if not stretches or not offset:
                    stretches.append(Stretch(url, offset, []))
                stretches[-1].pieces.append((size, segment.checksum))

                documents = slice(first, first := first + segment.documents)
                lengths = self._corpus.lengths[documents]
                before = filled // self._dtype.itemsize
                self._start_in_run[documents] = before + np.cumsum(lengths) - lengths
                self._run_of[documents] = len(self._inputs) - 1
                filled += size
                offset += size
        self._run_of = self._run_of.astype(np.min_scalar_type(len(self._inputs)))

    def scatter_jobs(self, wave: Sequence[Window]) -> list[ScatterJob]:
        runs = np.arange(len(self._inputs) + 1)
        by_block = []
        for block in wave:
            documents = block.stream.documents[block.places()]
            positions, lengths = block.spans()
            starts = self._start_in_run[documents]
            starts[0] += block.start - positions[0]
            order = np.argsort(run_of := self._run_of[documents], kind="stable")
            by_block.append((starts[order], lengths[order], run_of[order].searchsorted(runs)))

        jobs = []
        for run, inputs in enumerate(self._inputs):
            cuts = [slice(bounds[run], bounds[run + 1]) for _, _, bounds in by_block]
            starts, lengths = (
                np.concatenate(
                    [block[column][cut] for block, cut in zip(by_block, cuts, strict=True)]
                )
                for column in (0, 1)
            )
            if len(starts):
                bounds = np.cumsum([0, *(cut.stop - cut.start for cut in cuts)])
                url = f"{self.scratch}/run_{run:05}"
                jobs.append(
                    ScatterJob(
                        self._name(inputs), url, self._dtype, inputs, starts, lengths, bounds
                    )
                )
        return jobs

    def _name(self, inputs: Sequence[Stretch]) -> str:
        first, *others = dict.fromkeys(self._shard_of[stretch.url] for stretch in inputs)
        return f"the tokens of {first}" + (f" and {len(others):,} more shard(s)" if others else "")

    def assemble_jobs(
        self, wave: Sequence[Window], runs: Mapping[str, Scattered]
    ) -> list[AssembleJob]:
        """`runs` is by URL, in the order of the scatter jobs."""
        offsets = dict.fromkeys(runs, 0)
        jobs = []
        for number, block in enumerate(wave):
            slices = []
            for url, run in runs.items():
                if size := run.pieces[number][0]:
                    slices.append(Stretch(url, offsets[url], [run.pieces[number]]))
                    offsets[url] += size
            run_of = self._run_of[block.stream.documents[block.places()]]
            lengths, index = block.spans()[1], self._index(block)
            jobs.append(AssembleJob(block.name, self._dtype, slices, run_of, lengths, index))
        return jobs

    def _index(self, block: Window) -> Index:
        stream, places, positions = block.stream, block.places(), block.spans()[0]
        if positions[0] < block.start:
            places, positions = slice(places.start + 1, places.stop), positions[1:]
        documents = stream.documents[places]
        shard_of = np.searchsorted(self._corpus.shard_bounds, documents, "right") - 1
        used, shards = np.unique(shard_of, return_inverse=True)
        read = [self._corpus.shards[number] for number in used]
        return Index(
            offsets=(positions - block.start).astype(np.uint32),
            lengths=(stream.ends[places] - positions).astype(np.uint32),
            shards=shards.astype(np.uint32),
            rows=self._rows[documents],
            epochs=stream.epochs[places],
            names=[(shard.source, shard.shard.file.name) for shard in read],
        )

"""The steps that run on Ray: making their jobs, and following their results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from sgt_ray import storage
from sgt_ray.blocks.manifest import Block
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.executor.metrics import Metrics
from sgt_ray.pipeline.executor.ray_data import Executor
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.output.receipts import Receipts
from sgt_ray.pipeline.plan.corpus import Corpus
from sgt_ray.pipeline.shuffle.assemble import Assemble
from sgt_ray.pipeline.shuffle.jobs import Shuffle, Window, waves
from sgt_ray.pipeline.shuffle.scatter import Scattered, scatter
from sgt_ray.pipeline.tokenize.cache import TokenShard
from sgt_ray.pipeline.tokenize.worker import Tokenize
from sgt_ray.progress import Progress
from sgt_ray.sources.sample import sample
from sgt_ray.sources.shard import Part, Shard
from sgt_ray.tokenizer import Encoder

_SAMPLE_BYTES = 1 << 18

_Commit = Callable[[Sequence[Any]], None]


class DamagedCache(Exception):
    """Its arguments are the URLs of token shards that failed their checksums."""


class Work:
    def __init__(
        self,
        inputs: Inputs,
        executor: Executor,
        progress: Progress,
        scratch: str,
        receipts: Receipts,
    ) -> None:
        self._inputs, self._executor, self._progress = inputs, executor, progress
        self._scratch, self._receipts = scratch, receipts
        self._metrics = Metrics()
        self.tokenized: set[str] = set()
        self.written: dict[str, Block] = {}

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._inputs.tokenizer)

    def density(self, shard: Shard) -> float:
        """About how many tokens a shard has for each stored byte."""
        inputs = self._inputs
        cached = inputs.cache.load(shard.parts)[0]
        if len(cached) == len(shard.parts):
            return sum(part.tokens for part in cached.values()) / max(shard.file.size, 1)
        seen = sample(Part(shard), _SAMPLE_BYTES, inputs.reading, self._encoder, inputs.cleaners)
        return seen.tokens / max(seen.bytes, 1)

    def obtain(self, parts: list[Part]) -> dict[Part, TokenShard]:
        """The parts that are cached or, if none is, all of them, freshly tokenized."""
        cache, parts = self._inputs.cache, list(dict.fromkeys(parts))
        loaded, damaged = cache.load(parts)
        if reused := {part.name for part in loaded} - self.tokenized:
            self._progress.note(f"Reusing the cached tokens of {len(reused):,} shard(s).")
        if loaded:
            return loaded
        if damaged:
            self._progress.note(f"{damaged} token shard(s) are damaged: redoing them.")
        self._tokenize(parts)
        loaded, _ = cache.load(parts)
        if len(loaded) < len(parts):
            raise SgtError(f"What the workers wrote to {cache.folder} cannot be read back from it.")
        return loaded

    def _tokenize(self, parts: list[Part]) -> None:
        inputs = self._inputs
        source_of = {shard: name for name, shards in inputs.shards.items() for shard in shards}
        work = Tokenize(
            inputs.tokenizer, inputs.reading, inputs.cleaners, inputs.cache, self._scratch
        )
        self._executor.connect()
        with self._progress.step("tokenize", sum(part.size for part in parts)) as step:
            for part, counts in self._executor.run("tokenize", work, _rows(parts), actors=True):
                self.tokenized.add(part.name)
                self._metrics.add(source_of[part.shard], **counts)
                step.advance(part.size, counts["tokens"])

    def shuffle(self, corpus: Corpus, missing: Sequence[Window]) -> None:
        recipe, dtype = self._inputs.recipe, self._inputs.tokenizer.dtype
        folder = f"{self._scratch}/runs"
        shuffle = Shuffle(corpus, self._inputs.cache, dtype, recipe.block_tokens, folder)
        all_waves = list(waves(missing, recipe.scratch_limit // dtype.itemsize))
        with _committing(recipe.output) as commit:
            self._executor.connect()
            for number, wave in enumerate(all_waves, 1):
                if len(all_waves) > 1:
                    self._progress.note(f"Wave {number} of {len(all_waves)}: {len(wave):,} blocks.")
                self._assemble(shuffle, wave, self._scatter(shuffle, wave), commit)
                storage.remove_folder(folder)

    def _scatter(self, shuffle: Shuffle, wave: Sequence[Window]) -> dict[str, Scattered]:
        runs = {}
        with self._progress.step("scatter", sum(window.tokens for window in wave)) as step:
            rows = [[job] for job in shuffle.scatter_jobs(wave)]
            for job, run in self._executor.run("scatter", scatter, rows):
                runs[job.name] = run
                step.advance(tokens := int(job.lengths.sum()), tokens)
        if damaged := {url for run in runs.values() for url in run.damaged}:
            raise DamagedCache(*damaged)
        return {job.name: runs[job.name] for [job] in rows}

    def _assemble(
        self,
        shuffle: Shuffle,
        wave: Sequence[Window],
        runs: Mapping[str, Scattered],
        commit: _Commit,
    ) -> None:
        work = Assemble(self._inputs.recipe.output, self._receipts)
        with self._progress.step("assemble", sum(window.tokens for window in wave)) as step:
            rows = [[job] for job in shuffle.assemble_jobs(wave, runs)]
            for job, (block, uploads) in self._executor.run("assemble", work, rows):
                commit(uploads)
                self.written[block.name] = block
                for source, tokens in job.index.tokens_by_source().items():
                    self._metrics.add(source, blocks=1, block_tokens=tokens)
                step.advance(block.tokens, block.tokens)


def _committing(output: str) -> AbstractContextManager[_Commit]:
    if not output.startswith("hf://"):
        return nullcontext(lambda uploads: None)
    from sgt_ray.storage import hub_upload

    return hub_upload.committing(output)


def _rows(parts: list[Part]) -> list[list[Part]]:
    """The large parts first, so that none is left for the end, and tiny ones in groups."""
    most = min(4 << 20, sum(part.size for part in parts) // 64)
    rows: list[list[Part]] = []
    filled = 0
    for part in sorted(parts, key=lambda part: -part.size):
        if not rows or filled + part.size > most:
            rows.append([])
            filled = 0
        rows[-1].append(part)
        filled += part.size
    return rows

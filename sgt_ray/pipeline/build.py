"""A build, from recipe to manifest."""

import os
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

from sgt_ray import storage
from sgt_ray.blocks.manifest import (
    MANIFEST,
    REJECTS,
    REPORT,
    TOKENIZER,
    Block,
    Manifest,
    index_name,
)
from sgt_ray.cluster import Connection
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.pipeline import account
from sgt_ray.pipeline.assemble import Assemble
from sgt_ray.pipeline.cache import TokenShard, digest
from sgt_ray.pipeline.corpus import Corpus
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.output import Output
from sgt_ray.pipeline.plan import Pool, Stream, plan_training, plan_validation
from sgt_ray.pipeline.prefix import read_enough
from sgt_ray.pipeline.receipts import Receipts
from sgt_ray.pipeline.scatter import scatter
from sgt_ray.pipeline.scratch import scratch_folder
from sgt_ray.pipeline.shuffle import Shuffle, Window, waves, windows
from sgt_ray.pipeline.sift import Sifted
from sgt_ray.pipeline.stages import Stages
from sgt_ray.pipeline.tokenize import Tokenize
from sgt_ray.progress import Progress
from sgt_ray.recipe import Recipe
from sgt_ray.sources.sample import sample
from sgt_ray.sources.shard import Part, Shard
from sgt_ray.tokenizer import Encoder

_SAMPLE_BYTES = 1 << 18
_SIDE_FILES = (MANIFEST, TOKENIZER, REJECTS)


@dataclass(frozen=True)
class Built:
    """What a build made, and how much of the work was already done."""

    output: str
    manifest: Manifest
    shards_tokenized: int
    shards_reused: int
    blocks_written: int
    blocks_reused: int
    seconds: dict[str, float] = field(repr=False)
    """By stage."""


def build(
    recipe: Recipe | str | os.PathLike[str],
    *,
    address: str | None = None,
    cpus: int | None = None,
    overwrite: bool = False,
    dashboard: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> Built:
    """Build a recipe, doing only what is missing.

    Uses the caller's `ray.init()` if there is one, or else the cluster at `address`, or else a
    private Ray on this machine. Raises `SgtError` for whatever the user can mend.
    """
    if not isinstance(recipe, Recipe):
        recipe = Recipe.load(recipe)
    progress = Progress(quiet)
    with explaining_os_errors():
        with progress.timing("list"):
            inputs = Inputs.resolve(recipe, progress.note)
        return _Build(inputs, progress).run(
            Connection(address, cpus, dashboard, verbose), overwrite
        )


class _DamagedCache(Exception):
    """Its arguments are the URLs of token shards that failed their checksums."""


class _Build:
    stages: Stages

    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        self.inputs, self.recipe, self.progress = inputs, inputs.recipe, progress
        cache = self.recipe.cache_folder
        self.scratch = f"{cache}/scratch/{uuid.uuid4().hex}"
        self.state = f"{cache}/builds/{digest(self.recipe.output)}"
        self.receipts = Receipts(f"{self.state}/{inputs.build_id}")
        self.output = Output(self.recipe, inputs.recipe_id, inputs.build_id, self.receipts)
        self.tokenized: set[Shard] = set()
        self.written: dict[str, Block] = {}

    def run(self, connection: Connection, overwrite: bool) -> Built:
        self.output.refuse_if_taken(overwrite, _SIDE_FILES)
        manifest = self._already_built()
        if manifest is None:
            with ExitStack() as cleanup:
                cleanup.enter_context(self.output.locked(self.state))
                self.output.refuse_if_taken(overwrite, _SIDE_FILES)
                cleanup.enter_context(scratch_folder(self.scratch))
                self.stages = Stages(connection, self.progress, cleanup)
                manifest = self._build_mending_cache()
        tokenized = {shard.file.name for shard in self.tokenized}
        read = {entry.shard for entry in manifest.inputs if entry.rows is not None}
        return Built(
            self.recipe.output,
            manifest,
            shards_tokenized=len(tokenized),
            shards_reused=len(read - tokenized),
            blocks_written=len(self.written),
            blocks_reused=len(manifest.blocks) - len(self.written),
            seconds=dict(self.progress.seconds),
        )

    def _already_built(self) -> Manifest | None:
        manifest = self.output.finished_manifest()
        if manifest is None or (REJECTS in manifest.files and self.recipe.on_bad_row == "error"):
            return None
        if manifest.recipe != self.recipe.public():  # In keys that leave the blocks as they are.
            manifest.recipe = self.recipe.public()
            self.output.write_manifest(manifest)
        return manifest

    def _build_mending_cache(self) -> Manifest:
        if self.output.inputs_changed:
            self.progress.note("The input files have changed, so the blocks will be made again.")
        mended: set[str] = set()
        while True:
            try:
                return self._build()
            except _DamagedCache as damage:
                if again := mended.intersection(damage.args):
                    raise SgtError(f"{again.pop()} is damaged again. Check its disk.") from None
                self.progress.note(f"{len(damage.args)} token shard(s) are damaged: redoing them.")
                mended.update(damage.args)
                self.inputs.cache.discard(damage.args)

    def _build(self) -> Manifest:
        corpus, sifted = read_enough(self.recipe, self.inputs.shards, self._obtain, self._density)
        for read in corpus.shards:
            if read.tally.unterminated:
                self.progress.note(f"{read.shard.file.name}: gave the last document its EOS.")
        with self.progress.timing("plan"):
            streams = self._plan(corpus, sifted)
        planned = windows(streams, self.recipe.block_tokens)
        names = [window.name for window in planned]
        files = account.side_files(self.inputs, corpus)

        blocks = self.output.finished_blocks(names)
        if blocks:
            self.progress.note(f"Reusing {len(blocks):,} of {len(names):,} blocks.")
        checked = [name for block in names for name in (block, index_name(block))]
        self.output.take_over([*checked, *files, MANIFEST, REPORT])
        if missing := [window for window in planned if window.name not in blocks]:
            self._shuffle(corpus, missing)
        blocks |= self.written

        in_order = [blocks[name] for name in names]
        manifest = account.describe(self.inputs, corpus, sifted, streams, in_order, files)
        self.output.finish(manifest, files)
        return manifest

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.inputs.tokenizer)

    def _density(self, shard: Shard) -> float:
        if cached := self.inputs.cache.load(shard.parts[:1])[0]:
            return sum(tokens.tokens / max(part.size, 1) for part, tokens in cached.items())
        seen = sample(shard, _SAMPLE_BYTES, self.inputs.reading, self._encoder)
        return seen.tokens / max(seen.bytes, 1)

    def _obtain(self, parts: list[Part]) -> dict[Part, TokenShard]:
        """The parts that are cached or, if none is, all of them, freshly tokenized."""
        cache = self.inputs.cache
        loaded, damaged = cache.load(parts)
        if loaded:
            if reused := {part.shard for part in loaded} - self.tokenized:
                self.progress.note(f"Reusing the cached tokens of {len(reused):,} shard(s).")
            return loaded
        if damaged:
            self.progress.note(f"{damaged} token shard(s) are damaged: redoing them.")

        parts = list(dict.fromkeys(parts))
        work = Tokenize(self.inputs.tokenizer, self.inputs.reading, cache, self.scratch)
        self.stages.connect()
        with self.progress.stage("tokenize", sum(part.size for part in parts)) as stage:
            for part, (tokens, _, _) in self.stages.run(
                "tokenize", work, _rows(parts), actors=True
            ):
                self.tokenized.add(part.shard)
                stage.advance(part.size, tokens)
        loaded, _ = cache.load(parts)
        if len(loaded) < len(parts):
            raise SgtError(f"What the workers wrote to {cache.folder} cannot be read back from it.")
        return loaded

    def _plan(self, corpus: Corpus, sifted: Sequence[Sifted]) -> dict[str, Stream]:
        recipe = self.recipe
        pools = [
            Pool(name, documents.train, source.epoch_limit)
            for (name, source), documents in zip(recipe.sources.items(), sifted, strict=True)
        ]
        train = plan_training(
            corpus.lengths, pools, recipe.shares, recipe.total_tokens, recipe.seed
        )
        if not recipe.validation_tokens:
            return {"train": train}
        validation = plan_validation(corpus.lengths, [source.validation for source in sifted])
        if not validation.tokens:
            raise SgtError("No document can be spared for validation. Raise `validation_tokens`.")
        return {"train": train, "val": validation}

    def _shuffle(self, corpus: Corpus, missing: Sequence[Window]) -> None:
        dtype, runs_folder = self.inputs.tokenizer.dtype, f"{self.scratch}/runs"
        shuffle = Shuffle(corpus, self.inputs.cache, dtype, self.recipe.block_tokens, runs_folder)
        assemble = Assemble(self.recipe.output, self.receipts)
        all_waves = list(waves(missing, self.recipe.scratch_limit // dtype.itemsize))
        self.stages.connect()
        for number, wave in enumerate(all_waves, 1):
            if len(all_waves) > 1:
                self.progress.note(f"Wave {number} of {len(all_waves)}: {len(wave):,} blocks.")
            total = sum(window.tokens for window in wave)

            runs = {}
            with self.progress.stage("scatter", total) as stage:
                rows = [[job] for job in shuffle.scatter_jobs(wave)]
                for job, runs[job.name] in self.stages.run("scatter", scatter, rows):
                    stage.advance(tokens := int(job.lengths.sum()), tokens)
            if damaged := {url for run in runs.values() for url in run.damaged}:
                raise _DamagedCache(*damaged)
            runs = {job.name: runs[job.name] for [job] in rows}
            del rows

            with self.progress.stage("assemble", total) as stage:
                jobs = [[job] for job in shuffle.assemble_jobs(wave, runs)]
                for _, block in self.stages.run("assemble", assemble, jobs):
                    self.written[block.name] = block
                    stage.advance(block.tokens, block.tokens)
            storage.remove_folder(runs_folder)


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

"""A build, from recipe to manifest."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from sgt_ray import storage
from sgt_ray.blocks.manifest import (
    DROPPED,
    MANIFEST,
    REJECTS,
    REPORT,
    TOKENIZER,
    Manifest,
    index_name,
)
from sgt_ray.cluster import Connection, refuse_job_folder
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.pipeline.executor.nodes import Access
from sgt_ray.pipeline.executor.ray_data import Executor
from sgt_ray.pipeline.inputs import Inputs, recall_commits, record_commits
from sgt_ray.pipeline.output.describe import describe, side_files
from sgt_ray.pipeline.output.folder import Output, refuse_too_many_blocks
from sgt_ray.pipeline.output.receipts import Receipts
from sgt_ray.pipeline.plan.corpus import Corpus, refuse_too_many_documents
from sgt_ray.pipeline.plan.divide import Division
from sgt_ray.pipeline.plan.mix import Pool, Stream, plan_training, plan_validation
from sgt_ray.pipeline.shuffle.jobs import windows
from sgt_ray.pipeline.shuffle.scratch import new_scratch, scratch_folder
from sgt_ray.pipeline.tokenize.cache import state_folder
from sgt_ray.pipeline.tokenize.select_shards import select_shards
from sgt_ray.pipeline.work import DamagedCache, Work
from sgt_ray.progress import Progress
from sgt_ray.recipe import Recipe

_SIDE_FILES = (MANIFEST, TOKENIZER, REJECTS, DROPPED, REPORT)


@dataclass(frozen=True)
class Built:
    """What a build made, and how much of the work was already done."""

    output: str
    manifest: Manifest = field(repr=False)
    shards_tokenized: int
    shards_reused: int
    blocks_written: int
    blocks_reused: int
    seconds: dict[str, float] = field(repr=False)
    """By step."""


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
    refuse_job_folder(output=recipe.output, cache=recipe.cache)
    refuse_too_many_blocks(recipe.output, recipe.total_tokens or 0, recipe.block_tokens)
    with explaining_os_errors():
        if recipe.output.startswith("hf://"):
            from sgt_ray.storage import hub_upload

            hub_upload.open_repo(recipe.output, False, recipe.unshareable)
        connection = Connection(address, cpus, dashboard, verbose)
        return _Build(recipe, overwrite, Progress(quiet)).run(connection)


class _Build:
    def __init__(self, recipe: Recipe, overwrite: bool, progress: Progress) -> None:
        self.recipe, self.overwrite, self.progress = recipe, overwrite, progress
        self.state = state_folder(recipe)
        with progress.timing("list"):
            commits = {} if overwrite else recall_commits(recipe, progress.note)
            self.inputs = inputs = Inputs.resolve(recipe, progress.note, commits)
        self.receipts = Receipts(f"{self.state}/{inputs.build_id}")
        self.output = Output(recipe.output, inputs.recipe_id, inputs.build_id, recipe.cache_folders)

    def run(self, connection: Connection) -> Built:
        self.output.refuse_if_taken(self.overwrite, _SIDE_FILES)
        if manifest := self._already_built():
            return self._built(manifest, set(), 0)
        scratch = new_scratch(self.recipe.cache)
        with ExitStack() as cleanup:
            lock = cleanup.enter_context(self.output.locked(self.state))
            self.output.refuse_if_taken(self.overwrite, _SIDE_FILES)
            marker = cleanup.enter_context(scratch_folder(scratch))
            record_commits(self.recipe, self.inputs.commits)
            executor = Executor(connection, self._access(marker, lock), self.progress, cleanup)
            work = Work(self.inputs, executor, self.progress, scratch, self.receipts)
            manifest = self._build_mending_cache(work)
            record_commits(self.recipe, {})  # The manifest has them now.
        return self._built(manifest, work.tokenized, len(work.written))

    def _built(self, manifest: Manifest, tokenized: set[str], written: int) -> Built:
        read = {entry.shard for entry in manifest.inputs if entry.rows is not None}
        return Built(
            self.recipe.output,
            manifest,
            shards_tokenized=len(tokenized),
            shards_reused=len(read - tokenized),
            blocks_written=written,
            blocks_reused=len(manifest.blocks) - written,
            seconds=dict(self.progress.seconds),
        )

    def _access(self, marker: str, lock: str) -> Access:
        shards = self.inputs.shards
        urls = [marker, self.recipe.output, *(s.file.url for some in shards.values() for s in some)]
        landmarks = [
            (f"cache, {self.recipe.cache}", marker),
            (f"output, {self.recipe.output}", lock),
        ]
        landmarks += [(f"source {name!r}", some[0].file.url) for name, some in shards.items()]
        return Access(storage.worker_environment(urls), landmarks)

    def _already_built(self) -> Manifest | None:
        manifest = self.output.finished_manifest(self.receipts)
        if manifest is None or (REJECTS in manifest.files and self.recipe.on_bad_row == "error"):
            return None
        if manifest.recipe != self.recipe.public():  # In keys that leave the blocks as they are.
            manifest.recipe = self.recipe.public()
            self.output.write_manifest(manifest)
        return manifest

    def _build_mending_cache(self, work: Work) -> Manifest:
        if self.output.inputs_changed:
            self.progress.note("The input files have changed, so the blocks will be made again.")
        mended: set[str] = set()
        while True:
            try:
                return self._build(work)
            except DamagedCache as damage:
                if again := mended.intersection(damage.args):
                    raise SgtError(f"{again.pop()} is damaged again. Check its disk.") from None
                self.progress.note(f"{len(damage.args)} token shard(s) are damaged: redoing them.")
                mended.update(damage.args)
                self.inputs.cache.discard(damage.args)
                self.output.look()

    def _build(self, work: Work) -> Manifest:
        corpus, divisions = select_shards(
            self.recipe, self.inputs.shards, work.obtain, work.density
        )
        for read in corpus.shards:
            if read.tally.unterminated:
                self.progress.note(f"{read.shard.file.name}: gave the last document its EOS.")
        with self.progress.timing("plan"):
            streams = _plan(self.recipe, corpus, divisions)
        planned = windows(streams, self.recipe.block_tokens)
        names = [window.name for window in planned]
        files = side_files(self.inputs, corpus)

        blocks = self.output.finished_blocks(names, self.receipts)
        if blocks:
            self.progress.note(f"Reusing {len(blocks):,} of {len(names):,} blocks.")
        self.output.take_over([*(n for block in names for n in (block, index_name(block))), *files])
        if missing := [window for window in planned if window.name not in blocks]:
            work.shuffle(corpus, missing)
        blocks |= work.written

        in_order = [blocks[name] for name in names]
        manifest = describe(self.inputs, corpus, divisions, streams, in_order, files)
        self.output.finish(manifest, files, self.receipts)
        return manifest


def _plan(recipe: Recipe, corpus: Corpus, divisions: Sequence[Division]) -> dict[str, Stream]:
    pools = [
        Pool(name, documents.train, source.epoch_limit)
        for (name, source), documents in zip(recipe.sources.items(), divisions, strict=True)
    ]
    train = plan_training(
        corpus.lengths,
        pools,
        recipe.shares,
        recipe.total_tokens,
        recipe.seed,
        refuse_too_many_documents,
    )
    refuse_too_many_blocks(recipe.output, train.tokens, recipe.block_tokens)
    if not recipe.validation_tokens:
        return {"train": train}
    validation = plan_validation(corpus.lengths, [source.validation for source in divisions])
    if not validation.tokens:
        raise SgtError("No document can be spared for validation. Raise `validation_tokens`.")
    return {"train": train, "val": validation}

"""A build, from recipe to manifest: list, tokenize, plan, shuffle, finish."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from sgt_ray import storage
from sgt_ray.allow import Refusal, refuse
from sgt_ray.blocks.manifest import MANIFEST, TOKENIZER, Manifest
from sgt_ray.blocks.published import paths_in, public_manifest
from sgt_ray.cluster import Connection, refuse_job_folder
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.pipeline.cache_users import record_use
from sgt_ray.pipeline.defaults import min_shards
from sgt_ray.pipeline.executor import Executor
from sgt_ray.pipeline.executor.nodes import Access
from sgt_ray.pipeline.inputs import Inputs, list_inputs, record_commits, state_folder
from sgt_ray.pipeline.near_duplicates.sheets import SheetWriter
from sgt_ray.pipeline.near_duplicates.step import Search
from sgt_ray.pipeline.output.copy import Copy
from sgt_ray.pipeline.output.counts import used_in
from sgt_ray.pipeline.output.describe import describe
from sgt_ray.pipeline.output.digests import Planned, digest_of, stream_names
from sgt_ray.pipeline.output.finished import finished_build
from sgt_ray.pipeline.output.folder import Output
from sgt_ray.pipeline.output.heritage import by_stages, why_retired
from sgt_ray.pipeline.output.side_files import side_files, write_side_file
from sgt_ray.pipeline.output.sink import Sink, refuse_too_many_blocks, sink_for
from sgt_ray.pipeline.plan.corpus import Corpus
from sgt_ray.pipeline.plan.mix import Stream
from sgt_ray.pipeline.plan.shares import Mixture
from sgt_ray.pipeline.plan.step import Plan
from sgt_ray.pipeline.plan.windows import windows
from sgt_ray.pipeline.review import only_for_curate, review, review_output, review_stage
from sgt_ray.pipeline.shuffle.scratch import scratch_folder
from sgt_ray.pipeline.shuffle.step import Room, shuffle
from sgt_ray.pipeline.tokenize.step import Supply
from sgt_ray.pipeline.tokenize.worker import Tokenize
from sgt_ray.pipeline.vocabulary.checks import check_tokens
from sgt_ray.progress import Progress
from sgt_ray.recipe import Recipe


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
    warnings: list[str] = field(default_factory=list)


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
    refuse(only_for_curate(recipe), ())
    connection, progress = Connection(address, cpus, dashboard, verbose), Progress(quiet)
    with explaining_os_errors(), closing(Executor(connection, progress)) as executor:
        return _build(recipe, overwrite, executor, progress)


def _build(recipe: Recipe, overwrite: bool, executor: Executor, progress: Progress) -> Built:
    sink, stages = sink_for(recipe.output, paths_in(recipe.public())), Mixture.each_of(recipe)
    refuse_too_many_blocks(sink, [stage.total_tokens or 0 for stage in stages], recipe.block_tokens)
    if storage.is_local(sink.url) and not os.path.exists(f"{sink.url}/{MANIFEST}"):
        executor.start_early()

    # List: find the shards, refuse what would go wrong, and see what the output holds already.
    with progress.timing("list"):
        inputs = list_inputs(recipe, progress.note, overwrite)
        refusals, warnings = review(inputs, progress.note)
        refusals += review_output(inputs, sink)
    recipe, warnings = inputs.recipe, refuse(refusals, recipe.allow) + warnings
    for warning in warnings:
        progress.note(f"warning: {warning}")
    sink.prepare()
    state = state_folder(recipe.cache, recipe.output)
    output = _output_for(inputs, sink, state)
    if output.manifest and output.manifest.retired_rules and not overwrite:
        # The very build may be there, as an earlier version of a rule made it.
        as_built = replace(inputs, stored_versions=output.manifest.rule_versions)
        if (earlier := _output_for(as_built, sink, state)).is_ours:
            why = why_retired(output.manifest)
            if not (manifest := finished_build(earlier, sink, as_built, overwrite)):
                raise SgtError(
                    f"{output.url} lacks a file, or cannot be checked against its recipe. {why} "
                    "Restore it from a copy, or build it anew with --overwrite."
                )
            warnings.append(
                f"{output.url} is whole, and stays as it is. {why} --overwrite builds it anew."
            )
            progress.note(f"warning: {warnings[-1]}")
            record_use(state, output.url, inputs.cache_keys, only_if_missing=True)
            return _built(inputs, manifest, (), (), warnings, progress)
    output.refuse_if_taken(overwrite)
    if manifest := finished_build(output, sink, inputs, overwrite):
        record_use(state, output.url, inputs.cache_keys, only_if_missing=True)
        return _built(inputs, manifest, (), (), warnings, progress)

    with _workplace(inputs, output, overwrite, executor, progress) as scratch:
        # Tokenize and plan: give each document its place. The output is not touched yet.
        supply = _supply(inputs, scratch, executor, progress)
        planned, refusals = _plan(recipe, stages, supply, progress)
        if "lossy_tokenizer" not in recipe.allow:
            refusals += check_tokens(inputs.tokenizer.name, planned.corpus, recipe.sources)
        warnings += refuse(refusals, recipe.allow)
        corpus, streams, divisions = planned.corpus, planned.streams, supply.selection.divisions
        refuse_too_many_blocks(sink, [one.tokens for one in streams["train"]], recipe.block_tokens)
        output.drop_outdated(planned, inputs.defaults, overwrite)

        # Shuffle: write the blocks that are missing.
        files = side_files(inputs, corpus, divisions, sink.is_shared)
        shown = [TOKENIZER] if sink.is_shared else list(files)
        borrowed = inputs.borrowed.blocks if inputs.borrowed else []
        names = [block.name for block in planned.blocks] + [block.name for block in borrowed]
        record_use(state, output.url, inputs.cache_keys)
        marks = {"digests": planned.digests, "defaults": inputs.defaults}
        reused = output.begin(names, shown, progress.note, stage_ids=inputs.stage_ids, **marks)
        written = {}
        if inputs.borrowed:
            copy = Copy(inputs.borrowed.build, sink, output.receipts)
            to_copy = [block for block in borrowed if block.name not in reused]
            written = copy.run(to_copy, executor, progress)
        missing = [block for block in planned.blocks if block.name not in reused]
        room, cache = Room(scratch, recipe.scratch_limit, recipe.shuffle_in_memory), inputs.cache
        written |= shuffle(
            missing, corpus, cache, supply.mend, room, sink, output.receipts, executor, progress
        )

        # Finish: the manifest goes last, so it exists only in a complete output.
        blocks = [written.get(name) or reused[name] for name in names]
        checksums = {
            name: write_side_file(f"{output.url if name in shown else state}/{name}", pieces)
            for name, pieces in files.items()
        }
        for name in sorted(files.keys() - shown):
            progress.note(f"{name} names what was left out, so it is not uploaded: {state}/{name}")
        hashes = planned.digests, supply.selection.originals
        manifest = describe(inputs, corpus, divisions, streams, blocks, checksums, *hashes)
        stored = public_manifest(manifest, sink.url) if sink.is_shared else manifest
        output.finish(stored)
    built = _built(inputs, manifest, supply.fresh, written, warnings, progress)
    return replace(built, manifest=stored)


def _output_for(inputs: Inputs, sink: Sink, state: str) -> Output:
    folders = inputs.recipe.cache_folders
    output = Output(sink, inputs.ids, state, folders, partial(by_stages, inputs))
    output.recognise(inputs.released_ids(output.manifest))
    return output


def _supply(inputs: Inputs, scratch: str, executor: Executor, progress: Progress) -> Supply:
    cache, similarity = inputs.cache, inputs.recipe.near_duplicates
    exams, least = inputs.exams.finder, min_shards(inputs.recipe, inputs.defaults)
    signer = SheetWriter if similarity else None
    worker = Tokenize(
        inputs.tokenizer, inputs.reading, inputs.cleaners, cache, scratch, exams, signer
    )
    search = Search(similarity, inputs.tokenizer, cache, scratch, executor) if similarity else None
    return Supply(inputs.shards, inputs.borrowed, worker, executor, progress, search, least)


def _plan(
    recipe: Recipe, stages: list[Mixture], supply: Supply, progress: Progress
) -> tuple[Planned, list[Refusal]]:
    """Also gives the refusals that only the documents' lengths can show."""
    selected, plan = supply.selection, Plan(recipe.seed)
    digests: dict[str, str] = {}
    refusals: list[Refusal] = []
    for stage in stages:
        # Tokenize: into the cache, as many shards as the stage needs once copies are dropped.
        so_far = selected.corpus.lengths, selected.divisions
        spent, spare = plan.spent(*so_far), plan.spare(*so_far, stage)
        del so_far
        supply.tokenize(stage, spent, spare)
        corpus, read = selected.corpus, selected.corpus.digest()
        if stage is stages[-1]:
            corpus.forget_hashes()

        with progress.timing("plan"):
            plan.add_stage(corpus.lengths, selected.divisions, stage)
            named = stream_names(plan.streams)
            digests |= {name: digest_of(named[name], read) for name in named if name not in digests}
            train = plan.streams["train"][-1]
            val = plan.streams["val"] if stage.validation_tokens else []
            refusals += review_stage(
                stage, train.shares, _tokens(corpus, [train]), _tokens(corpus, val)
            )
    blocks = windows(plan.streams, recipe.block_tokens)
    return Planned(blocks, plan.streams, digests, corpus), refusals


def _tokens(corpus: Corpus, streams: list[Stream]) -> dict[str, float]:
    """By source."""
    return {name: own.tokens for one in streams for name, own in used_in(corpus, one).items()}


@contextmanager
def _workplace(
    inputs: Inputs, output: Output, overwrite: bool, executor: Executor, progress: Progress
) -> Iterator[str]:
    """Hold the output's lock and a scratch folder, for as long as there are workers."""
    cache = inputs.cache.folder
    with ExitStack() as cleanup:
        lock = cleanup.enter_context(output.locked())
        output.refuse_if_taken(overwrite)
        if output.inputs_changed and not output.was_finished:
            progress.note("The input files have changed, so the blocks will be made again.")
        scratch, marker = cleanup.enter_context(scratch_folder(cache, inputs.cache_keys))
        places = {f"cache, {cache}": marker, f"output, {output.url}": lock}
        cleanup.callback(executor.close)
        executor.access = Access.to(places, output.url, inputs.urls)
        record_commits(output.state, inputs.commits)
        yield scratch
        record_commits(output.state, {})


def _built(
    inputs: Inputs,
    manifest: Manifest,
    tokenized: Collection[str],
    written: Collection[str],
    warnings: list[str],
    progress: Progress,
) -> Built:
    read = {entry.shard for entry in manifest.inputs if entry.rows is not None}
    tokenized = read.intersection(tokenized)
    total = len(read) or sum(source.shards_read for source in manifest.sources.values())
    return Built(
        inputs.recipe.output,
        manifest,
        shards_tokenized=len(tokenized),
        shards_reused=total - len(tokenized),
        blocks_written=len(written),
        blocks_reused=len(manifest.blocks) - len(written),
        seconds=dict(progress.seconds),
        warnings=warnings,
    )

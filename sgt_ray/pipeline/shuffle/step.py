"""The shuffle step, as the driver sees it: scatter, then assemble, a wave of blocks at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from sgt_ray import storage
from sgt_ray.blocks.manifest import Block
from sgt_ray.pipeline.executor import Executor
from sgt_ray.pipeline.output.sink import Delivery
from sgt_ray.pipeline.shuffle.assemble import Assemble, AssembleJob
from sgt_ray.pipeline.shuffle.jobs import ShuffleJobs, Window, waves
from sgt_ray.pipeline.shuffle.scatter import Scattered, ScatterJob, scatter
from sgt_ray.progress import Progress

Mend = Callable[[Collection[str]], None]


def shuffle(
    blocks: Sequence[Window],
    jobs: ShuffleJobs,
    assemble: Assemble,
    wave_tokens: int,
    mend: Mend,
    executor: Executor,
    progress: Progress,
) -> dict[str, Block]:
    """Write these blocks. `mend` is called with any token shards that fail their checksums."""
    written = {}
    all_waves = list(waves(blocks, wave_tokens))
    with assemble.sink.accepting() as accept:
        for number, wave in enumerate(all_waves, 1):
            executor.connect()
            if len(all_waves) > 1:
                progress.note(f"Wave {number} of {len(all_waves)}: {len(wave):,} blocks.")
            runs = _scatter(jobs.scatter_jobs(wave), mend, executor, progress)
            to_do = jobs.assemble_jobs(wave, runs)
            for block, delivery in _assemble(to_do, assemble, executor, progress):
                accept(delivery)
                written[block.name] = block
            storage.remove_folder(jobs.scratch)
    return written


def _scatter(
    jobs: Sequence[ScatterJob], mend: Mend, executor: Executor, progress: Progress
) -> Mapping[str, Scattered]:
    """The runs by URL, in the order of the jobs."""
    runs, left = {}, jobs
    while left:
        with progress.step("scatter", sum(job.tokens for job in left)) as step:
            for job, run in executor.run("scatter", scatter, [[job] for job in left]):
                runs[job.url] = run
                step.advance(job.tokens, job.tokens)
        if left := [job for job in left if runs[job.url].damaged]:
            mend({url for job in left for url in runs[job.url].damaged})
    return {job.url: runs[job.url] for job in jobs}


def _assemble(
    jobs: Sequence[AssembleJob], assemble: Assemble, executor: Executor, progress: Progress
) -> Iterator[tuple[Block, Delivery]]:
    with progress.step("assemble", sum(job.tokens for job in jobs)) as step:
        for job, result in executor.run("assemble", assemble, [[job] for job in jobs]):
            yield result
            for source, tokens in job.index.tokens_by_source().items():
                executor.count(source, blocks=1, block_tokens=tokens)
            step.advance(job.tokens, job.tokens)

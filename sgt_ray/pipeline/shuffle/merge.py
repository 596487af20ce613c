"""The merge step: many small runs to one, so that a block is read in few requests."""

from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from sgt_ray.pipeline.shuffle import runs
from sgt_ray.pipeline.shuffle.runs import Stretch


@dataclass(frozen=True)
class MergeJob:
    name: str
    url: str
    inputs: list[Stretch]


def merge(job: MergeJob) -> dict[int, Stretch]:
    """Gives what the new run holds for each block."""
    content = runs.read_scratch(job.inputs)
    by_block = groupby(sorted(runs.packets(content)), attrgetter("block"))
    contents = ((block, (content.data[p.start : p.end] for p in some)) for block, some in by_block)
    return runs.write_run(job.url, contents)

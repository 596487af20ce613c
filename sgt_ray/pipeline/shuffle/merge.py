"""The merge step: many small spills to one, so that a block is read in few requests."""

from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from sgt_ray.pipeline.shuffle import spills
from sgt_ray.pipeline.shuffle.spills import ByteRange


@dataclass(frozen=True)
class MergeJob:
    """A merge job names the spills to join, and the file to write."""

    name: str
    url: str
    inputs: list[ByteRange]


def merge(job: MergeJob) -> dict[int, ByteRange]:
    """Join the spills, and give where the new one holds each block's packets."""
    content = spills.read_scratch(job.inputs)
    by_block = groupby(sorted(spills.packets(content)), attrgetter("block"))
    contents = ((block, (content.data[p.start : p.end] for p in some)) for block, some in by_block)
    return spills.write_spill(job.url, contents)

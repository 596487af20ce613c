"""Cutting the splits' streams into blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from sgt_ray.blocks.manifest import block_name
from sgt_ray.pipeline.plan.mix import Stream


@dataclass(frozen=True)
class PlannedBlock:
    """A planned block is the tokens of a stream from `start` up to `stop`, not yet written."""

    name: str
    stream: Stream
    start: int
    stop: int
    base: int
    """The tokens of the streams before its own. Adding it gives a position in the whole output."""

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def places(self) -> range:
        """The stream's documents that have tokens here."""
        ends = self.stream.ends
        return range(ends.searchsorted(self.start, "right"), ends.searchsorted(self.stop) + 1)


def cut_into_blocks(
    streams: Mapping[str, Sequence[Stream]], block_tokens: int
) -> list[PlannedBlock]:
    """Cut the streams into blocks.

    Each stage starts a new block, so that adding one changes no block before it.
    """
    blocks, base = [], 0
    for split, stages in streams.items():
        numbers = count()
        for stream in stages:
            for start in range(0, stream.tokens, block_tokens):
                stop = min(start + block_tokens, stream.tokens)
                blocks.append(
                    PlannedBlock(block_name(split, next(numbers)), stream, start, stop, base)
                )
            base += stream.tokens
    return blocks

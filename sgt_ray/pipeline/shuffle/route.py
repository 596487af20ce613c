"""Which way the tokens take from the cache to the blocks, and what that costs.

| Route  | Steps                                   | A token is read            |
|--------|-----------------------------------------|----------------------------|
| direct | check the cache, assemble from it       | twice, from memory         |
| spills | scatter, assemble, for each wave        | once a wave, and once more |
| merged | scatter once; merge, assemble each wave | three times                |

A wave is as many blocks as fit `scratch_limit`. All routes give the same bytes.
"""

import math
from dataclasses import dataclass
from typing import Literal

from sgt_ray.pipeline.shuffle.scatter import PLACEMENT
from sgt_ray.pipeline.shuffle.spills import HEADER, POINTER, SPAN

_MIN_SPILL_BYTES = 32 << 20
_LARGE_SPILL_BYTES = 256 << 20
_MANY_SPILLS = 512
_MANY_REQUESTS = 1_000_000
_BLOCKS_IN_A_MERGE = 512


@dataclass(frozen=True)
class Load:
    """A load is the amounts that a shuffle has to move."""

    cache_bytes: int
    output_bytes: int
    block_bytes: int
    documents: int

    @property
    def blocks(self) -> int:
        return max(math.ceil(self.output_bytes / self.block_bytes), 1)

    @property
    def spill_bytes(self) -> int:
        """The size of a spill: about a block's, or more where that keeps their number down."""
        few = min(self.cache_bytes // _MANY_SPILLS, _LARGE_SPILL_BYTES)
        return max(self.block_bytes, _MIN_SPILL_BYTES, few)

    @property
    def spills(self) -> int:
        return max(math.ceil(self.cache_bytes / self.spill_bytes), 1)

    def scratch_bytes(self, tokens_bytes: int, documents: int) -> int:
        """Give what it takes to shuffle some of it: the tokens, and the notes that go with them."""
        notes = documents * (SPAN.itemsize + PLACEMENT.itemsize)
        packets = min(self.spills * math.ceil(tokens_bytes / self.block_bytes), documents)
        return tokens_bytes + notes + packets * HEADER.size


@dataclass(frozen=True)
class Route:
    """A route is one of the three ways, with the bytes of scratch that a wave may take."""

    kind: Literal["direct", "spills", "merged"]
    wave_bytes: int
    waits_in_output: bool = False
    """Whether the unmerged spills wait in the output's folder, where blocks are to come."""

    def waves(self, load: Load) -> int:
        if self.kind == "direct":
            return 1
        block = load.scratch_bytes(load.block_bytes, math.ceil(load.documents / load.blocks))
        return math.ceil(load.blocks / max(self.wave_bytes // block, 1))

    def reads(self, load: Load) -> int:
        """Give how often a token is read after it is tokenized."""
        return 3 if self.kind == "merged" else self.waves(load) + 1

    def requests(self, load: Load) -> int:
        """Estimate its requests to storage, leaving aside those for each 16 MiB."""
        waves = self.waves(load)
        if self.kind != "merged":
            return load.spills * (load.blocks + 4 * waves)
        merged = math.ceil(load.output_bytes / waves / load.spill_bytes)
        return 2 * load.spills * waves + merged * load.blocks


def choose_route(
    load: Load, scratch_limit: int, memory: int, output_has_room: bool, waves: int = 0
) -> Route:
    """Choose the cheapest route that fits.

    `memory` is what can hold the cache: 0 unless one machine does the work, from its disk.

    `waves` is how many the spills route would take, where that is known exactly.
    """
    pointers = load.documents * (POINTER.itemsize + PLACEMENT.itemsize + HEADER.size)
    if load.cache_bytes <= memory and pointers <= scratch_limit:
        return Route("direct", 2**62)
    spills = Route("spills", scratch_limit)
    if (waves or spills.waves(load)) <= 2 and spills.requests(load) <= _MANY_REQUESTS:
        return spills
    whole = load.scratch_bytes(load.output_bytes, load.documents)
    wave_bytes = min(scratch_limit, _BLOCKS_IN_A_MERGE * load.block_bytes)
    if whole + wave_bytes <= scratch_limit:
        return Route("merged", wave_bytes)
    return Route("merged", wave_bytes, waits_in_output=True) if output_has_room else spills

"""Reading each source only as far as its quota needs.

A source's shards are taken in a fixed pseudo-random order. Estimates decide what is tokenized
next, but the loop ends only when exact counts alone choose the shards. So neither the estimates
nor what the cache happens to hold can change the result.
"""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cache, partial

import numpy as np
import xxhash

from sgt_ray.pipeline.plan.chunks import total
from sgt_ray.pipeline.plan.corpus import Corpus, TokenShard
from sgt_ray.pipeline.plan.divide import Division, divide
from sgt_ray.pipeline.plan.shares import Mixture, validation_quotas
from sgt_ray.sources.shard import Part, Shard

_CAUTION = 0.97  # Reading 3% too much costs less than starting the actors for a second round.


def reading_order(count: int) -> list[int]:
    return sorted(range(count), key=lambda place: xxhash.xxh3_64_intdigest(b"%d" % place))


def shards_needed(
    mixture: Mixture, sizes: Sequence[Sequence[int]], lost: Sequence[int], at_least: Sequence[int]
) -> list[int]:
    """How many shards each source needs, given their tokens in reading order.

    `lost` is what dedup and validation take from each source. The source that supports the
    smallest output grows by a shard, until it runs out or supports `total_tokens`.
    """
    shares = mixture.shares
    if shares is None:
        return [len(tokens) for tokens in sizes]
    max_epochs = list(mixture.max_epochs.values())
    counts = list(at_least)
    have = [sum(s[:count]) - loss for s, count, loss in zip(sizes, counts, lost, strict=True)]

    def supported(i: int) -> tuple[Fraction, int]:
        # Documents repeat only once there are no fresh ones.
        epochs = max_epochs[i] if counts[i] == len(sizes[i]) else min(max_epochs[i], Fraction(1))
        return math.floor(have[i] * epochs) / shares[i], i

    queue = sorted(map(supported, range(len(sizes))))
    while queue and queue[0][0] < (mixture.total_tokens or math.inf):
        _, i = heapq.heappop(queue)
        if counts[i] < len(sizes[i]):
            have[i] += sizes[i][counts[i]]
            counts[i] += 1
            heapq.heappush(queue, supported(i))
        elif mixture.total_tokens is None:
            break
    return counts


def select_shards(
    shards: Mapping[str, Sequence[Shard]],
    mixture: Mixture,
    obtain: Callable[[list[Part]], Mapping[Part, TokenShard]],
    sample_density: Callable[[Shard], float],
    search: Callable[[Corpus, np.ndarray], np.ndarray] | None = None,
) -> tuple[Corpus, list[Division]]:
    """`obtain` gives token shards for at least one of its parts. Density is tokens per byte.

    `search` finds near-duplicates.
    """
    orders = [reading_order(len(source)) for source in shards.values()]
    queues = [[s[i] for i in order] for s, order in zip(shards.values(), orders, strict=True)]
    loaded: dict[Part, TokenShard] = {}
    sample_density = cache(sample_density)

    def sizes(queue: list[Shard]) -> list[int]:
        known = {
            shard: sum(loaded[part].tokens for part in shard.parts)
            for shard in queue
            if all(part in loaded for part in shard.parts)
        }
        density = sum(known.values()) / max(sum(shard.file.size for shard in known), 1)
        if not known and mixture.shares and len(queue) > 1:
            density = sample_density(queue[0])
        if density:
            return [known.get(s, int(s.file.size * density * _CAUTION)) for s in queue]
        # Nothing to go by, as when a filter has dropped all so far: twice as many shards will tell.
        enough = mixture.total_tokens or 2**62
        return [known.get(s, 0 if i < 2 * len(known) else enough) for i, s in enumerate(queue)]

    def cover(lost: list[int], at_least: list[int]) -> list[int]:
        while True:
            counts = shards_needed(mixture, list(map(sizes, queues)), lost, at_least)
            wanted = (shard for queue, n in zip(queues, counts, strict=True) for shard in queue[:n])
            missing = [part for shard in wanted for part in shard.parts if part not in loaded]
            if not missing:
                return counts
            loaded.update(obtain(missing))

    counts = cover(
        validation_quotas(mixture.validation_tokens, mixture.shares or ()), [1] * len(shards)
    )
    while True:
        chosen = {
            name: [source[i] for i in sorted(order[:count])]
            for (name, source), order, count in zip(shards.items(), orders, counts, strict=True)
        }
        corpus = Corpus(chosen, loaded)
        divisions = divide(
            corpus.lengths,
            corpus.hashes,
            corpus.source_bounds,
            mixture.shares,
            mixture.validation_tokens,
            mixture.dedup,
            partial(search, corpus) if search else None,
        )
        lost = [
            sum(shard.tokens for shard in corpus.of_source(name)) - total(corpus.lengths, s.train)
            for name, s in zip(shards, divisions, strict=True)
        ]
        if counts == (counts := cover(lost, counts)):
            corpus.forget_hashes()
            return corpus, divisions
        del corpus, divisions

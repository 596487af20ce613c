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
from itertools import accumulate, pairwise, starmap

import numpy as np
import xxhash

from sgt_ray.blocks.manifest import BORROWED
from sgt_ray.pipeline.borrowed import Borrowed
from sgt_ray.pipeline.plan.chunks import total
from sgt_ray.pipeline.plan.corpus import Corpus, TokenShard
from sgt_ray.pipeline.plan.divide import Division, Settled, divide, hand_over
from sgt_ray.pipeline.plan.held_out import keep_out, originals_of
from sgt_ray.pipeline.plan.shares import Mixture, validation_quotas
from sgt_ray.sources.shard import Part, Shard

_CAUTION = 0.97  # Reading 3% too much costs less than starting the actors for a second round.


def reading_order(count: int) -> list[int]:
    return sorted(range(count), key=lambda place: xxhash.xxh3_64_intdigest(b"%d" % place))


def shards_needed(
    mixture: Mixture,
    sizes: Sequence[Sequence[int]],
    lost: Sequence[int],
    spent: Sequence[int],
    at_least: Sequence[int],
) -> list[int]:
    """How many shards each source needs, given their tokens in reading order.

    `lost` is what dedup and validation take from each source, and `spent` what earlier stages
    took. The source that supports the smallest output grows by a shard, until it runs out or
    supports `total_tokens`.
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
        return (math.floor(have[i] * epochs) - spent[i]) / shares[i], i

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


class Selection:
    """The shards that the stages so far have needed, and what becomes of their documents.

    A stage's new shards join the corpus after all earlier ones. So documents keep their numbers,
    and where one has copies, it is the later that are dropped, unless `hand_over` spares one.
    """

    def __init__(
        self,
        shards: Mapping[str, Sequence[Shard]],
        obtain: Callable[[list[Part]], Mapping[Part, TokenShard]],
        sample_density: Callable[[Shard], float],
        search: Callable[[Corpus, np.ndarray], np.ndarray] | None = None,
        borrowed: Borrowed | None = None,
        min_shards: Mapping[str, int] | None = None,
    ) -> None:
        """`obtain` gives token shards for at least one of its parts. Density is tokens per byte.

        `search` finds near-duplicates. `min_shards` is by source.
        """
        self._shards, self._obtain, self._density = shards, obtain, cache(sample_density)
        self._search, self._borrowed = search, borrowed
        self._orders = {name: reading_order(len(some)) for name, some in shards.items()}
        self._counts = dict.fromkeys(shards, 0)
        self._least = {n: min((min_shards or {}).get(n, 1), len(own)) for n, own in shards.items()}
        self._read = [(BORROWED, shard) for shard in borrowed.shards] if borrowed else []
        self._loaded: dict[Part, TokenShard] = {}
        self.corpus = Corpus([], {})
        self.originals = np.empty(0, np.uint64)
        """The hashes of val's texts as they were before a filter changed them."""
        self.divisions = {name: Division() for name in shards}

    def extend(
        self, mixture: Mixture, spent: Mapping[str, int], spare: Mapping[str, np.ndarray]
    ) -> None:
        """Read as far as one more stage needs.

        `spent` is what each source has given already. For `spare`, see `hand_over`.
        """
        names = list(mixture.max_epochs)
        cover = partial(self._cover, mixture, [spent[name] for name in names])
        to_hold_out = validation_quotas(mixture.validation_tokens, mixture.shares or ())
        lost = to_hold_out if mixture.validation_tokens else self._lost(names, self.divisions)
        counts = cover(lost, [max(self._counts[name], self._least[name]) for name in names])
        while any(new := self._new_shards(dict(zip(names, counts, strict=True)))):
            read = [*self._read, *(pair for some in new for pair in some)]
            self.corpus = Corpus(read, self._loaded)
            divisions = self._divided(mixture, [len(some) for some in new], spare)
            tried, counts = counts, cover(self._lost(names, divisions), counts)
            if counts == tried:
                self._read, self.divisions = read, divisions
                self._counts.update(zip(names, counts, strict=True))
            del divisions

    def _new_shards(self, counts: Mapping[str, int]) -> list[list[tuple[str, Shard]]]:
        """By source, the shards that so many would add to those of the earlier stages."""
        new = []
        for name, count in counts.items():
            places = self._orders[name][self._counts[name] : count]
            new.append([(name, self._shards[name][place]) for place in sorted(places)])
        return new

    def _cover(
        self, mixture: Mixture, spent: list[int], lost: list[int], at_least: list[int]
    ) -> list[int]:
        """How many shards each source needs. It returns once they are all at hand."""
        queues = [[self._shards[n][i] for i in self._orders[n]] for n in mixture.max_epochs]
        while True:
            sizes = [self._sizes(queue, mixture) for queue in queues]
            counts = shards_needed(mixture, sizes, lost, spent, at_least)
            wanted = [shard for _, shard in self._read]
            wanted += [
                shard for queue, n in zip(queues, counts, strict=True) for shard in queue[:n]
            ]
            missing = [part for shard in wanted for part in shard.parts if part not in self._loaded]
            if not missing:
                return counts
            self._loaded.update(self._obtain(missing))

    def _sizes(self, queue: list[Shard], mixture: Mixture) -> list[int]:
        """Each shard's tokens, or an estimate."""
        known = {
            shard: sum(self._loaded[part].tokens for part in shard.parts)
            for shard in queue
            if all(part in self._loaded for part in shard.parts)
        }
        density = sum(known.values()) / max(sum(shard.file.size for shard in known), 1)
        if not known and mixture.shares and len(queue) > 1:
            density = self._density(queue[0])
        if density:
            return [known.get(s, int(s.file.size * density * _CAUTION)) for s in queue]
        # Nothing to go by, as when a filter has dropped all so far: twice as many shards will tell.
        enough = mixture.total_tokens or 2**62
        return [known.get(s, 0 if i < 2 * len(known) else enough) for i, s in enumerate(queue)]

    def _divided(
        self, mixture: Mixture, new_shards: list[int], spare: Mapping[str, np.ndarray]
    ) -> dict[str, Division]:
        """The divisions so far, with the corpus's last shards added: so many for each source."""
        corpus = self.corpus
        borrowed = [self._borrowed.documents_in(corpus)] if self._borrowed else []
        firsts = accumulate(new_shards, initial=len(self._read))
        bounds = [corpus.shard_bounds[first] for first in firsts]
        more = divide(
            corpus.lengths,
            corpus.hashes,
            bounds,
            mixture.shares,
            mixture.validation_tokens,
            mixture.dedup,
            partial(self._search, corpus) if self._search else None,
            self._settled(borrowed),
        )
        added = zip(mixture.max_epochs, more, strict=True)
        divisions = self.divisions | {name: self.divisions[name] + own for name, own in added}
        newcomers = dict(zip(mixture.max_epochs, starmap(range, pairwise(bounds)), strict=True))
        divisions = hand_over(divisions, corpus.hashes, spare, newcomers)
        held_out = np.concatenate([own.validation for own in divisions.values()])
        self.originals = (
            self._borrowed.originals if self._borrowed else originals_of(corpus, held_out)
        )
        return keep_out(corpus, divisions, np.concatenate([held_out, *borrowed]), self.originals)

    def _settled(self, borrowed: list[np.ndarray]) -> Settled:
        held_out = [own.validation for own in self.divisions.values()] + borrowed
        near = [own.near_duplicates["document"] for own in self.divisions.values()]
        return Settled(self.corpus.hashes[np.concatenate(held_out)], np.concatenate(near))

    def _lost(self, names: Sequence[str], divisions: Mapping[str, Division]) -> list[int]:
        """Each source's tokens that were read, but are not for training."""
        return [
            sum(shard.tokens for shard in self.corpus.of_source(name))
            - total(self.corpus.lengths, divisions[name].train)
            for name in names
        ]

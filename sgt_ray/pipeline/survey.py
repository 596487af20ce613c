"""What a source holds, and what its filters would drop, from the cache and a small sample."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sgt_ray import storage
from sgt_ray.cleaning.filters import EXAMPLES, Cleaner
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.tokenize.freshness import Freshness
from sgt_ray.pipeline.tokenize.sample import Sample, sample, spread
from sgt_ray.progress import watching
from sgt_ray.sources.shard import Part, Shard, Tally
from sgt_ray.tokenizer import Encoder

_SCORING_SECONDS = 5
_SCORED_AT_ONCE = 4


@dataclass(frozen=True)
class Dropped:
    share: float
    """Of the documents that have text. Each counts for the first rule that drops it."""
    examples: list[tuple[str, int, str]]
    """A shard, a row, and the start of its text."""


@dataclass(frozen=True)
class Survey:
    whole: Sample
    cached: Sample
    remote_share: float
    exact: bool
    dropped: dict[str, Dropped]
    changed: dict[str, float]
    shortest: int
    """The tokens of the shortest document that was seen."""


@dataclass
class _Look:
    """The start of a part, and the bytes of the source that it stands for."""

    part: Part
    stands_for: float
    seen: Sample = field(default_factory=Sample)
    tally: Tally = field(default_factory=Tally)
    kept: list[tuple[int, str]] = field(default_factory=list)

    @property
    def weight(self) -> float:
        return self.stands_for / max(self.seen.bytes, 1)


class _Counted(NamedTuple):
    shard: Shard
    tally: Tally
    weight: float


def survey(
    name: str, inputs: Inputs, encoder: Encoder, budget: int, note: Callable[[str], None]
) -> Survey:
    shards = inputs.shards[name]
    cached, counted, others, lengths = _from_cache(shards, inputs)
    looks = [_Look(part, stands_for) for part, stands_for in spread(others).items()]
    cleaners = {key: cleaner.without("score") for key, cleaner in inputs.cleaners.items()}

    def read(look: _Look) -> None:
        with watching("plan", lambda: f"a sample of {look.part.name}", note):
            share, reading = budget // len(looks), inputs.reading
            look.seen = sample(look.part, share, reading, encoder, cleaners, look.tally, look.kept)

    storage.each(shards[0].file.url, read, looks)
    size = sum(shard.file.size for shard in others)
    exact = sum(look.seen.bytes for look in looks) == size
    if looks and (cleaner := inputs.cleaners.get(name)) and cleaner.settings.score:
        with watching("plan", lambda: f"the score of {name!r}", note):
            _score_some(name, looks, cleaner, note)
        exact = False

    whole = replace(cached)
    for look in looks:
        whole.add(look.seen.scaled(look.weight))
        counted.append(_Counted(look.part.shard, look.tally, look.weight))
    remote = sum(shard.file.size for shard in others if not storage.is_local(shard.file.url))
    density = whole.tokens / whole.characters if whole.characters else 1
    lengths += [round(len(text) * density) for look in looks for _, text in look.kept]
    shares = _shares(counted, whole.documents)
    return Survey(whole, cached, remote / max(size, 1), exact, *shares, min(lengths, default=0))


def _from_cache(
    shards: Sequence[Shard], inputs: Inputs
) -> tuple[Sample, list[_Counted], list[Shard], list[int]]:
    """What the cached shards hold, their tallies, the other shards, and some shortest lengths."""
    loaded, _ = inputs.cache.load([part for shard in shards for part in shard.parts])
    loaded = Freshness(inputs.cleaners, inputs.has_val).among(loaded)
    cached, counted, others = Sample(), [], []
    for shard in shards:
        if not all(part in loaded for part in shard.parts):
            others.append(shard)
            continue
        cached.bytes += shard.file.size
        counted.append(_Counted(shard, tally := Tally(), 1))
        for part in map(loaded.__getitem__, shard.parts):
            cached.add(Sample(0, len(part.lengths), part.tokens, part.tally.characters))
            tally.extend(part.tally)
    shortest = [int(part.lengths.min()) for part in loaded.values() if len(part.lengths)]
    return cached, counted, others, shortest


def _score_some(
    name: str, looks: list[_Look], cleaner: Cleaner, note: Callable[[str], None]
) -> None:
    """A model may take a second for a text, so score a few, and take the rest to be like them."""
    if cleaner.gpus and not cleaner.classifier:
        note(f"{name}: its score function needs a GPU, so what it drops is not estimated.")
        return
    scorer, shuffler = cleaner.on_cpus().only("score"), random.Random(0)
    queues = [shuffler.sample(look.kept, len(look.kept)) for look in looks]
    tried, passed, deadline = Sample(), Sample(), None
    for first in range(0, max(map(len, queues)), _SCORED_AT_ONCE):
        for look, queue in zip(looks, queues, strict=True):
            some = queue[first : first + _SCORED_AT_ONCE]
            tried.add(_amount(some))
            passed.add(_amount(list(scorer.clean(some, look.part, look.tally))))
        deadline = deadline or time.monotonic() + _SCORING_SECONDS  # Loading is not counted.
        if time.monotonic() > deadline:
            break
    by_count = passed.documents / max(tried.documents, 1)
    by_length = passed.characters / max(tried.characters, 1)
    for look in looks:
        look.tally.skipped["score"] = round(look.seen.documents * (1 - by_count))
        documents = look.seen.documents - look.tally.skipped["score"]
        look.seen = replace(look.seen.scaled(by_length), bytes=look.seen.bytes, documents=documents)
    if tried.documents < sum(map(len, queues)):
        note(f"{name}: the share that `score` drops is from {tried.documents:,} documents.")


def _amount(documents: Sequence[tuple[int, str]]) -> Sample:
    return Sample(0, len(documents), 0, sum(len(text) for _, text in documents))


def _shares(counted: Sequence[_Counted], kept: int) -> tuple[dict[str, Dropped], dict[str, float]]:
    dropped: dict[str, float] = defaultdict(float)
    changed: dict[str, float] = defaultdict(float)
    examples = defaultdict(list)
    for shard, tally, weight in counted:
        for example in tally.examples:
            examples[example.reason].append((*shard.origin(example.row), example.text))
        for total, counts in ((dropped, tally.skipped), (changed, tally.changed)):
            for key, count in counts.items():
                total[key] += count * weight
    by_filters = sorted(examples, key=lambda reason: -dropped[reason])
    documents = max(kept + sum(dropped[reason] for reason in by_filters), 1)
    return (
        {why: Dropped(dropped[why] / documents, examples[why][:EXAMPLES]) for why in by_filters},
        {key: count / documents for key, count in changed.items()},
    )

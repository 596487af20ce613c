"""What a source holds, and what its filters would drop, from the cache and a small sample."""

import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sgt_ray import storage
from sgt_ray.cleaning import pii
from sgt_ray.cleaning.filters import Cleaner
from sgt_ray.cleaning.stream import clean
from sgt_ray.documents import Document
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.tokenize.freshness import Freshness
from sgt_ray.pipeline.tokenize.sample import Sample, sample, spread
from sgt_ray.progress import watching
from sgt_ray.sources.shard import EXAMPLES, Part, Shard, Tally
from sgt_ray.tokenizer import Encoder

_SCORING_SECONDS = 5
_SCORED_AT_ONCE = 4
_BEFORE_A_CHANGE, _CHANGE_CHARACTERS = 20, 200


@dataclass(frozen=True)
class Dropped:
    share: float
    """Of the documents that have text. Each counts for the first rule that drops it."""
    examples: list[tuple[str, int, str]]
    """A shard, a row, and the start of its text."""
    values: list[float | str | None]
    """For each example, what the rule measured or found."""


@dataclass(frozen=True)
class Change:
    """A change is a stretch of a text, before and after a rule."""

    shard: str
    row: int
    before: str
    after: str


@dataclass
class _Changes(Tally):
    """This tally also keeps the first changes of each rule."""

    seen: dict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))
    pii_kinds: Sequence[str] = ()

    def change(self, document: Document, rule: str, text: str) -> None:
        super().change(document, rule, text)
        if len(self.seen[rule]) < EXAMPLES:
            pair = [document.text, text]
            pair = pair if rule == "mask_pii" else list(pii.masked(pair, self.pii_kinds))
            start = max(len(os.path.commonprefix(pair)) - _BEFORE_A_CHANGE, 0)  # noqa: RUF071
            shown = (one[start : start + _CHANGE_CHARACTERS] for one in pair)
            self.seen[rule].append(Change(*document.part.shard.origin(document.row), *shown))


@dataclass(frozen=True)
class Survey:
    whole: Sample
    cached: Sample
    remote_share: float
    exact: bool
    dropped: dict[str, Dropped]
    changed: dict[str, float]
    changes: dict[str, list[Change]]
    shortest: int
    """The tokens of the shortest document that was seen."""


@dataclass
class _Look:
    """The start of a part, and the bytes of the source that it stands for."""

    part: Part
    stands_for: float
    tally: _Changes
    seen: Sample = field(default_factory=Sample)
    kept: list[Document] = field(default_factory=list)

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
    cleaner = inputs.cleaners.get(name)
    kinds = cleaner.settings.pii_kinds if cleaner else ()
    looks = [_Look(*pair, _Changes(pii_kinds=kinds)) for pair in spread(others).items()]
    # The cache does not hold the texts as they were.
    is_for_changes = not looks and cleaner and cleaner.changes_text
    shown = [_Look(Part(shards[0]), 0, _Changes(pii_kinds=kinds))] if is_for_changes else looks
    cleaners = {name: cleaner.without("score")} if cleaner else {}
    reading = inputs.reading
    if cleaner and not cleaner.gpus:
        reading = cleaner.reading(reading)

    def read(look: _Look) -> None:
        with watching("plan", lambda: f"a sample of {look.part.name}", note):
            share = budget // len(shown)
            look.seen = sample(look.part, share, reading, encoder, cleaners, look.tally, look.kept)

    storage.each(shards[0].file.url, read, shown)
    changes: dict[str, list[Change]] = defaultdict(list)
    for rule, some in (pair for look in shown for pair in look.tally.seen.items()):
        changes[rule] = [*changes[rule], *some][:EXAMPLES]
    size = sum(shard.file.size for shard in others)
    exact = sum(look.seen.bytes for look in looks) == size
    if looks and cleaner and cleaner.settings.score and not cleaner.settings.score.top:
        with watching("plan", lambda: f"the score of {name!r}", note):
            _score_some(name, looks, cleaner, note)
        exact = False

    whole = replace(cached)
    for look in looks:
        whole.add(look.seen.scaled(look.weight))
        counted.append(_Counted(look.part.shard, look.tally, look.weight))
    remote = sum(shard.file.size for shard in others if not storage.is_local(shard.file.url))
    density = whole.tokens / whole.characters if whole.characters else 1
    lengths += [round(len(one.text) * density) for look in looks for one in look.kept]
    shares = _shares(counted, whole.documents)
    return Survey(
        whole, cached, remote / max(size, 1), exact, *shares, dict(changes), min(lengths, default=0)
    )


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
            passed.add(_amount(list(clean(some, look.tally, scorer.rules))))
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


def _amount(documents: Sequence[Document]) -> Sample:
    return Sample(0, len(documents), 0, sum(len(one.text) for one in documents))


def _shares(counted: Sequence[_Counted], kept: int) -> tuple[dict[str, Dropped], dict[str, float]]:
    dropped: dict[str, float] = defaultdict(float)
    changed: dict[str, float] = defaultdict(float)
    examples, values = defaultdict(list), defaultdict(list)
    for shard, tally, weight in counted:
        for example in tally.examples:
            examples[example.reason].append((*shard.origin(example.row), example.text))
            values[example.reason].append(example.value)
        for total, counts in ((dropped, tally.skipped), (changed, tally.changed)):
            for key, count in counts.items():
                total[key] += count * weight
    by_filters = sorted(examples, key=lambda reason: -dropped[reason])
    documents = max(kept + sum(dropped[reason] for reason in by_filters), 1)
    return (
        {
            why: Dropped(dropped[why] / documents, examples[why][:EXAMPLES], values[why][:EXAMPLES])
            for why in by_filters
        },
        {key: count / documents for key, count in changed.items()},
    )

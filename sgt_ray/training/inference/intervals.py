"""How far a figure in bits per byte would move with other documents, or with another seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import variance
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

_RESAMPLES = 2000

Interval = tuple[float, float]
Importance = Mapping[str, float] | None
"""What each source's bits per byte count for. With None, every byte counts alike."""


@dataclass(frozen=True)
class Losses:
    """These are a model's results on held-out text. Each array has an entry for each document."""

    sources: np.ndarray
    nats: np.ndarray
    tokens: np.ndarray
    bytes: np.ndarray

    def bits_per_byte(self, importance: Importance = None) -> float:
        sums = {
            name: np.array([self.nats[own].sum(), self.bytes[own].sum()])
            for name, own in self.by_source(importance).items()
        }
        return float(_bits_per_byte(sums, importance))

    def by_source(self, importance: Importance = None) -> dict[str, np.ndarray]:
        """The places of the documents of each source that counts."""
        names = importance or dict.fromkeys(self.sources.tolist())
        return {name: np.flatnonzero(self.sources == name) for name in names}

    def with_nats(self, nats: np.ndarray) -> Self:
        return type(self)(self.sources, nats, self.tokens, self.bytes)


def _bits_per_byte(sums: Mapping[str, np.ndarray], importance: Importance) -> np.ndarray:
    """`sums` has each source's nats and bytes."""
    if not importance:
        nats, size = np.sum(list(sums.values()), 0)
        return nats / np.maximum(size, 1) / math.log(2)
    each = [_bits_per_byte({name: sums[name]}, None) for name in importance]
    return np.average(each, 0, list(importance.values()))


class Noise(NamedTuple):
    """This is one cause of error in a figure."""

    variance: float
    freedom: float
    """The degrees of freedom: the fewer observations it rests on, the less sure it is."""


def document_noise(losses: Losses, importance: Importance = None) -> Noise | None:
    """Bootstrap: draw each source's documents anew, many times. One document shows nothing."""
    places = losses.by_source(importance)
    if (min if importance else max)(map(len, places.values())) < 2:
        return None
    random, sums = np.random.default_rng(0), {}
    for name, own in places.items():
        table, count = np.stack([losses.nats[own], losses.bytes[own]]), len(own)
        draws = (random.integers(count, size=count) for _ in range(_RESAMPLES))
        drawn = np.transpose([table @ np.bincount(draw, minlength=count) for draw in draws])
        # Draws from n documents vary less than new documents would, by (n - 1) / n.
        real = table.sum(1, keepdims=True)
        sums[name] = real + (drawn - real) * math.sqrt(count / max(count - 1, 1))
    sizes = losses.bytes[np.concatenate(list(places.values()))].astype(float)
    effective = sizes.sum() ** 2 / max((sizes**2).sum(), 1)  # A few long ones count as few.
    return Noise(float(_bits_per_byte(sums, importance).var()), max(effective - 1, 1))


def interval(figure: float, noises: Sequence[Noise]) -> Interval:
    """At 95%, from Student's t, with the degrees of freedom combined as Welch does."""
    if not (total := sum(one.variance for one in noises)):
        return figure, figure
    freedom = total**2 / sum(one.variance**2 / one.freedom for one in noises)
    reach = float(stdtrit(freedom, 0.975)) * math.sqrt(total)
    return figure - reach, figure + reach


@dataclass(frozen=True)
class Difference:
    """This is a group of runs against another, in bits per byte. Below 0 is better."""

    change: float
    interval: Interval | None
    verdict: Literal["better", "worse", "too close to call"]
    counts_seeds: bool
    """Whether the interval covers the seeds' spread, and not only the choice of documents."""

    def __str__(self) -> str:
        bounds = " ({:+.4f} to {:+.4f})".format(*self.interval) if self.interval else ""
        return f"{self.change:+.4f}{bounds}"


def difference(
    base: Sequence[Losses], other: Sequence[Losses], importance: Importance = None
) -> Difference:
    """Each group has runs that differ only in their seed, measured on the same documents.

    A group of one is taken to vary with its seed as the other group does.
    """
    before, after = (np.mean([run.nats for run in group], 0) for group in (base, other))
    paired = base[0].with_nats(after - before)
    change, documents = paired.bits_per_byte(importance), document_noise(paired, importance)
    figures = [[run.bits_per_byte(importance) for run in group] for group in (base, other)]
    known = [own for own in figures if len(own) > 1]
    alone = 1 if len(known) == 1 else 0
    seeds = [Noise(variance(own) * (1 / len(own) + alone), len(own) - 1) for own in known]
    bounds = interval(change, [documents, *seeds]) if documents else None
    if bounds is None or bounds[0] <= 0 <= bounds[1]:
        return Difference(change, bounds, "too close to call", bool(seeds))
    return Difference(change, bounds, "better" if change < 0 else "worse", bool(seeds))

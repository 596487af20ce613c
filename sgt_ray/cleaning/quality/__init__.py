"""`quality`: measuring texts, and holding the measures against a preset's limits."""

from collections.abc import Iterator, Sequence

import numpy as np

from sgt_ray.cleaning.quality import code, english, japanese
from sgt_ray.cleaning.quality.measures import Measures
from sgt_ray.cleaning.quality.prose import prose_of
from sgt_ray.recipe.quality import Quality, limits_of

# Each function takes some of a preset's measures, in the order of its rules. The cheap ones come
# first, as a text that breaks a rule is measured no further.
MEASURES = {"en": english.MEASURES, "ja": japanese.MEASURES, "code": code.MEASURES}


def measured(
    texts: Sequence[str], quality: Quality
) -> Iterator[tuple[str, float, np.ndarray, np.ndarray]]:
    """Each rule with its limit, the places of the texts that have come so far, and their values."""
    limits, left = limits_of(quality), np.arange(len(texts))

    def judge(measures: Measures) -> Iterator[tuple[str, float, np.ndarray, np.ndarray]]:
        nonlocal left
        stays, places = np.ones(len(left), bool), left
        for rule, limit in limits.items():
            side, _, name = rule.partition("_")
            if name in measures:
                yield rule, limit, places[stays], measures[name][stays]
                stays &= ~(measures[name] < limit if side == "min" else measures[name] > limit)
        left = places[stays]

    if quality["preset"] == "ja":
        prose = list(map(prose_of, texts))
        yield from judge({"prose_share": np.array([one.share for one in prose])})
        texts = [one.text for one in prose]
    for measure in MEASURES[str(quality["preset"])]:
        if len(left):
            yield from judge(measure([texts[place] for place in left.tolist()]))


def broken_rules(texts: Sequence[str], quality: Quality) -> list[str | None]:
    """For each text, the first rule that it breaks."""
    broken = np.full(len(texts), None)
    for rule, limit, places, values in measured(texts, quality):
        broken[places[values < limit if rule.startswith("min") else values > limit]] = rule
    return broken.tolist()

"""`quality`: measuring texts, and holding the measures against a preset's limits."""

from collections.abc import Sequence

import numpy as np

from sgt_ray.cleaning.quality import code, english, japanese
from sgt_ray.cleaning.quality.measures import Measures
from sgt_ray.cleaning.quality.prose import prose_of
from sgt_ray.recipe.quality import Quality, limits_of

# Each function takes some of a preset's measures, in the order of its rules. The cheap ones come
# first, as a text that breaks a rule is measured no further.
MEASURES = {"en": english.MEASURES, "ja": japanese.MEASURES, "code": code.MEASURES}


def broken_rules(texts: Sequence[str], quality: Quality) -> list[str | None]:
    """For each text, the first rule that it breaks."""
    limits = limits_of(quality)
    broken: list[str | None] = [None] * len(texts)

    def judge(places: Sequence[int], measured: Measures) -> None:
        for rule, limit in limits.items():
            side, _, name = rule.partition("_")
            if name in measured:
                breaks = measured[name] < limit if side == "min" else measured[name] > limit
                for place in np.flatnonzero(breaks).tolist():
                    broken[places[place]] = broken[places[place]] or rule

    if quality["preset"] == "ja":
        prose = list(map(prose_of, texts))
        judge(range(len(texts)), {"prose_share": np.array([one.share for one in prose])})
        texts = [one.text for one in prose]
    for measure in MEASURES[str(quality["preset"])]:
        if left := [place for place, rule in enumerate(broken) if rule is None]:
            judge(left, measure([texts[place] for place in left]))
    return broken

"""A source's filters as a series of rules, each of which takes a batch of texts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

from sgt_ray.cleaning import language, pii, where
from sgt_ray.cleaning.blocklist import Blocklist
from sgt_ray.cleaning.classifier import GPU_PRECISION, Classifier
from sgt_ray.cleaning.quality import broken_rules
from sgt_ray.cleaning.sentences import sentence_share
from sgt_ray.cleaning.user_code import Failed, Modules, UserFunction, failure, guarded
from sgt_ray.errors import SgtError
from sgt_ray.recipe import Filters, Score
from sgt_ray.recipe.conditions import Condition
from sgt_ray.recipe.quality import Quality

CHANGING = ("transform", "mask_pii")


class Drop(NamedTuple):
    reason: str


Place = Callable[[int], str]
"""The file and row of a text in the batch."""
Rule = Callable[[Sequence[Any], Place], Sequence[str | Drop]]
"""Gives each text back, changed or not, or else why it is dropped."""


def rules_of(
    filters: Filters,
    words: Sequence[str],
    functions: Mapping[str, UserFunction],
    classifier: Classifier | None,
    modules: Modules,
) -> Iterator[tuple[str, Rule]]:
    """In the order in which they apply. Texts change first, so that the rest judge what stays."""
    if filters.where:
        yield "where", _where(filters.where)
    if filters.transform:
        yield "transform", _transform(functions["transform"], modules)
    if filters.mask_pii:
        yield "mask_pii", lambda texts, _: pii.masked(texts, filters.pii_kinds)
    if least := filters.min_characters:
        yield _dropping("too_short", lambda text: len(text) < least)
    if most := filters.max_characters:
        yield _dropping("too_long", lambda text: len(text) > most)
    if share := filters.min_sentence_share:
        yield _dropping("few_sentences", lambda text: sentence_share(text) < share)
    if words:
        yield _dropping("blocklist", Blocklist(words).is_in)
    if languages := filters.language:
        yield _dropping("language", lambda text: not language.is_in(text, languages))
    if filters.quality:
        yield "quality", _quality(filters.quality)
    if filters.function:
        yield "function", _function(functions["function"], modules)
    if filters.score and classifier:
        place = ("cuda", GPU_PRECISION) if filters.score.gpus else ("cpu",)
        yield "score", _score(filters.score, guarded(classifier.load(*place)))
    elif filters.score:
        yield "score", _score(filters.score, functions["score"].load(modules))


def _dropping(reason: str, drops: Callable[[str], bool]) -> tuple[str, Rule]:
    return reason, lambda texts, _: [Drop(reason) if drops(text) else text for text in texts]


def _where(conditions: Mapping[str, Condition]) -> Rule:
    tests = {column: where.Test(condition) for column, condition in conditions.items()}

    def judge(record: Any, place: Callable[[], str]) -> str | Drop:
        for (column, test), cell in zip(tests.items(), record.values, strict=True):
            try:
                if not test.passes(cell):
                    return Drop("where")
            except where.Incomparable as problem:
                raise SgtError(f"{place()}: for `where`, {column!r} {problem}.") from None
        return str(record)

    return lambda records, place: [judge(one, partial(place, i)) for i, one in enumerate(records)]


def _quality(quality: Quality) -> Rule:
    return lambda texts, _: [
        Drop(f"quality:{rule}") if rule else text
        for text, rule in zip(texts, broken_rules(texts, quality), strict=True)
    ]


def _transform(user: UserFunction, modules: Modules) -> Rule:
    function = user.load(modules)

    def change(text: str) -> str | Drop:
        if not isinstance(changed := function(text), str | None):
            raise Failed(f"gave {changed!r:.60}, not a text or None")
        return str.__str__(changed) if changed else Drop("transform")

    return _each(change, f"the transform {user.name}", "a text or None")


def _function(user: UserFunction, modules: Modules) -> Rule:
    function = user.load(modules)

    def judge(text: str) -> str | Drop:
        if not _is_true_or_false(verdict := function(text)):
            raise Failed(f"gave {verdict!r:.60}, not True or False")
        return text if verdict else Drop("function")

    return _each(judge, f"the filter {user.name}", "True or False")


def _is_true_or_false(verdict: object) -> bool:
    try:
        return verdict in (True, False)
    except (ValueError, RuntimeError):  # An array or a tensor of several.
        return False


def _each(judge: Callable[[str], str | Drop], what: str, duty: str) -> Rule:
    def rule(texts: Sequence[str], place: Place) -> list[str | Drop]:
        outcomes: list[str | Drop] = []
        try:
            for text in texts:
                outcomes.append(judge(text))
        except Failed as failed:
            raise failure(place(len(outcomes)), what, failed, duty) from None
        return outcomes

    return rule


def _score(score: Score, function: Callable[[list[str]], Any]) -> Rule:
    low = -math.inf if score.min is None else score.min
    high = math.inf if score.max is None else score.max

    def scores(texts: list[str], places: list[str]) -> list[float]:
        try:
            return _numbers(function(texts), len(texts))
        except Failed as failed:
            batch = places[0]
            if len(texts) > 1:
                for text, place in zip(texts, places, strict=True):
                    scores([text], [place])  # To name the one that is at fault, if one is.
                batch += f", in a batch of {len(texts)}"
            what = f"the score {score.function or score.model}"
            raise failure(batch, what, failed, "a number for each text") from None

    def rule(texts: Sequence[str], place: Place) -> list[str | Drop]:
        outcomes: list[str | Drop] = list(texts)
        by_length = sorted(range(len(texts)), key=lambda i: len(texts[i]))  # For less padding.
        for first in range(0, len(texts), score.batch_size):
            some = by_length[first : first + score.batch_size]
            numbers = scores([texts[i] for i in some], list(map(place, some)))
            for i, number in zip(some, numbers, strict=True):
                outcomes[i] = texts[i] if low <= number <= high else Drop("score")
        return outcomes

    return rule


def _numbers(result: Any, count: int) -> list[float]:
    if isinstance(result, Iterator):  # A generator runs the user's code only now.
        result = guarded(list)(result)
    # Iterating over a dict or a table gives its keys, and over a set or a text no scores in order.
    if isinstance(result, Mapping | Set | str | bytes) or hasattr(result, "columns"):
        raise Failed(f"gave a {type(result).__name__}, {result!r:.60}, and not a list")
    try:
        numbers = [float(number) for number in result]
    except (TypeError, ValueError, RuntimeError):
        numbers = []
    if len(numbers) != count or any(map(math.isnan, numbers)):
        raise Failed(f"gave {result!r:.60} for {count} text(s)")
    return numbers

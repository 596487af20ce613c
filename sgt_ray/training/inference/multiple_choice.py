"""Multiple-choice exams: reading them, and scoring a model by its choices' log-likelihoods."""

import json
import math
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean
from string import ascii_lowercase
from typing import Any

from sgt_ray.errors import SgtError, without_secrets
from sgt_ray.training.data.rows import Row, Rows, read_rows

_CHOICE_PREFIXES = [word + gap for word in ("choice", "option") for gap in ("", "_", " ")] + [""]
_CHOICE_SERIES: list[Sequence[object]] = [ascii_lowercase, range(26), range(1, 27)]
_ANSWER_COLUMNS = ("answer", "correct", "label")


def _plain(value: object) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip()


# The ways in which a file may name the right choice: each gives the names of a row's choices.
_NOTATIONS: dict[str, Callable[[list[str]], list[str]]] = {
    "text": lambda choices: list(map(_plain, choices)),
    "letter": lambda choices: [chr(ord("A") + i) for i in range(len(choices))],
    "from0": lambda choices: [str(i) for i in range(len(choices))],
    "from1": lambda choices: [str(i + 1) for i in range(len(choices))],
}


@dataclass(frozen=True)
class Question:
    place: str
    text: str
    choices: list[str]
    right: int


@dataclass(frozen=True)
class Score:
    questions: int
    correct: int
    accuracy: float
    interval: tuple[float, float]
    """Wilson's, at 95%."""
    chance: float
    accuracy_per_character: float
    """With log-likelihoods divided by the choices' lengths, which does not favour short ones."""
    cut: int

    def __str__(self) -> str:
        low, high = self.interval
        cut = f"\n{self.cut:,} question(s) lost their start to fit the context." if self.cut else ""
        return (
            f"Accuracy {self.accuracy:.1%} ({self.correct:,} of {self.questions:,}), "
            f"95% interval {low:.1%} to {high:.1%}. Chance is {self.chance:.1%}.\n"
            f"By log-likelihood per character: {self.accuracy_per_character:.1%}.{cut}"
        )


def read_exam(rows: Rows, answers: str | None = None, encoding: str = "utf-8") -> list[Question]:
    table = list(read_rows(rows, encoding))
    if not table:
        raise SgtError(f"{without_secrets(str(rows))} has no questions.")
    choices, marks = zip(*map(_choices_and_mark, table), strict=True)
    rights = _rights(table, choices, marks, answers)
    return [
        Question(row.place, str(row.fields["question"]), some, right)
        for row, some, right in zip(table, choices, rights, strict=True)
    ]


def _choices_and_mark(row: Row) -> tuple[list[str], Any]:
    fields = row.fields
    series = (
        [f"{start}{end}" for end in ends] for start in _CHOICE_PREFIXES for ends in _CHOICE_SERIES
    )
    columns = max((list(takewhile(fields.__contains__, names)) for names in series), key=len)
    answer = next((name for name in _ANSWER_COLUMNS if name in fields), None)
    if "question" not in fields or not answer or not ("choices" in fields or columns):
        raise row.lacks("question, choices (or A, B, ... or choice1, choice2, ...) and answer")
    choices = fields.get("choices") or [fields[name] for name in columns]
    if isinstance(choices, str):
        try:
            choices = json.loads(choices)
        except ValueError:
            raise row.error('`choices` must be a JSON list, such as ["one", "two"]') from None
    if not isinstance(choices, list):
        raise row.error("`choices` must be a list")
    texts = ["" if choice is None else str(choice) for choice in choices]
    while (
        texts and not texts[-1].strip()
    ):  # A question may have fewer choices than there are columns.
        texts.pop()
    if len(texts) < 2 or not all(map(str.strip, texts)) or not fields["question"]:
        raise row.error("a question needs its text and two or more choices, with no gap among them")
    return texts, fields[answer]


def _rights(
    table: Sequence[Row], choices: Sequence[list[str]], marks: Sequence[Any], answers: str | None
) -> list[int]:
    """Read the answers in the one notation that fits them all."""

    def read(notation: str) -> list[int | None]:
        rights = []
        for some, mark in zip(choices, marks, strict=True):
            names = _NOTATIONS[notation](some)
            name = _plain(mark).upper() if notation == "letter" else _plain(mark)
            rights.append(names.index(name) if name in names else None)
        return rights

    readings = {notation: read(notation) for notation in ([answers] if answers else _NOTATIONS)}
    best = min(readings.values(), key=lambda rights: rights.count(None))
    if None in best:
        at = best.index(None)
        raise table[at].error(
            f"the answer {marks[at]!r} names none of the choices {choices[at]}. Give every answer "
            "in one way: as the choice's text, its letter or its number"
        )
    fitting = [notation for notation, rights in readings.items() if None not in rights]
    if any(readings[notation] != best for notation in fitting):
        raise table[0].error(
            f"the answers, such as {marks[0]!r}, can be read in more than one way. Choose with "
            + " or ".join(f"--answers {notation}" for notation in fitting)
        )
    return [right for right in best if right is not None]


def wilson(correct: int, count: int, z: float = 1.96) -> tuple[float, float]:
    middle = correct + z**2 / 2
    spread = z * math.sqrt(correct * (count - correct) / count + z**2 / 4)
    return max((middle - spread) / (count + z**2), 0), min((middle + spread) / (count + z**2), 1)


def score(
    questions: Sequence[Question], log_likelihood: Callable[[str, str], tuple[float, bool]]
) -> Score:
    correct = per_character = cut = 0
    for question in questions:
        try:
            results = [log_likelihood(question.text, choice) for choice in question.choices]
        except SgtError as error:
            raise SgtError(f"{question.place}: {error}.") from None
        totals = [total for total, _ in results]
        means = [total / len(text) for total, text in zip(totals, question.choices, strict=True)]
        correct += totals.index(max(totals)) == question.right
        per_character += means.index(max(means)) == question.right
        cut += any(is_cut for _, is_cut in results)
    count, chance = len(questions), fmean(1 / len(question.choices) for question in questions)
    interval = wilson(correct, count)
    return Score(count, correct, correct / count, interval, chance, per_character / count, cut)

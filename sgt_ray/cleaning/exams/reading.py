"""A recipe's exams, as the items that a build looks for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import xxhash

from sgt_ray.cleaning.exams.finder import Finder
from sgt_ray.cleaning.exams.table import Cell, Table
from sgt_ray.cleaning.exams.wording import Wording, wordings
from sgt_ray.errors import SgtError, without_secrets
from sgt_ray.recipe import Exam
from sgt_ray.sources.listing import as_shards, find_files
from sgt_ray.sources.shard import Reading

_SHOWN_CHARACTERS = 300


class Item(NamedTuple):
    """One field of a row of an exam."""

    exam: int
    file: str
    row: int
    text: str
    """Its start."""


class Contents(NamedTuple):
    name: str
    fields: list[str]
    rows: int
    unusable: int
    """The rows that have no text to look for."""


@dataclass
class Exams:
    contents: list[Contents] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    wordings: list[Wording] = field(default_factory=list)
    """One for each item."""

    @cached_property
    def digest(self) -> str:
        """Of what is looked for, wherever the files lie. Empty if there are no exams."""
        digest = xxhash.xxh3_128()
        for item, wording in zip(self.items, self.wordings, strict=True):
            digest.update(repr((item.exam, item.row, *wording)).encode())
        return digest.hexdigest() if self.items else ""

    @property
    def finder(self) -> Finder | None:
        return Finder(self.wordings) if self.wordings else None


def read_exams(
    exams: Sequence[Exam], commits: Mapping[str, str], reading: Reading, note: Callable[[str], None]
) -> Exams:
    result = Exams()
    for number, exam in enumerate(exams):
        name = without_secrets(exam.path)
        files = find_files({name: exam.source()}, commits, are_exams=True)[name].files
        table = Table(as_shards(name, exam.source(), files, reading), reading)
        choices = table.choices(exam.fields)
        for fields in choices:
            table.require_any(fields)
            if usable := [pair for own in fields for pair in _usable(table, own, len(fields) > 1)]:
                break
        else:
            raise SgtError(
                f"decontaminate: {name} has no text in {choices[0]} that is long and varied enough "
                "to look for. Name the columns that hold the questions under `fields`."
            )
        for cell, wording in usable:
            result.items.append(Item(number, cell.file, cell.row, cell.text[:_SHOWN_CHARACTERS]))
            result.wordings.append(wording)
        sought = len({(cell.file, cell.row) for cell, _ in usable})
        unusable = table.rows - sought
        result.contents.append(Contents(name, fields, table.rows, unusable))
        others = f" The other {unusable:,} are empty, too short or too common." if unusable else ""
        note(f"{name}: looking for {sought:,} items, by {', '.join(fields)}.{others}")
    return result


def _usable(table: Table, column: str, has_other_fields: bool) -> list[tuple[Cell, Wording]]:
    cells = list(table.cells(column))
    judged = wordings([cell.text for cell in cells], has_other_fields) if cells else []
    return [pair for pair in zip(cells, judged, strict=True) if pair[1].stretches]

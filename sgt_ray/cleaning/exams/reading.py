"""Exam files to their items."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import xxhash

from sgt_ray import sources
from sgt_ray.cleaning.exams.finder import Finder
from sgt_ray.cleaning.exams.folding import fold
from sgt_ray.cleaning.exams.wording import Wording, wordings
from sgt_ray.errors import SgtError, redact
from sgt_ray.recipe import Exam
from sgt_ray.sources.listing import as_shards, find_files
from sgt_ray.sources.shard import Part, Reading, Tally
from sgt_ray.storage import File

# The first group of which a file has any column is used.
_USUAL_FIELDS = (
    ("question", "質問", "問題", "問題文"),
    ("problem", "problem_statement"),
    ("prompt",),
    ("instruction", "input"),
    ("query", "ctx", "goal", "premise", "sentence", "sentence1", "question_stem", "text"),
)
_MOST_BYTES = 100_000_000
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
        name = redact(exam.path)
        [files] = find_files({name: exam.source()}, commits, (), note, "decontaminate").values()
        fields = _fields(exam, files[0], reading)
        rows, usable = set(), set()
        for column in fields:
            cells = list(_cells(exam, column, files, reading, note))
            folded = [one for _, some in sources.batches(cells) for one in fold(some)]
            judged = wordings(folded, len(fields) > 1) if cells else []
            for (place, text), wording in zip(cells, judged, strict=True):
                rows.add(place)
                if wording.stretches:
                    usable.add(place)
                    result.items.append(Item(number, *place, text[:_SHOWN_CHARACTERS]))
                    result.wordings.append(wording)
        if not usable:
            raise SgtError(
                f"decontaminate: {name} has no text in {fields} that is long enough to look for. "
                "Name the columns that hold the questions under `fields`."
            )
        result.contents.append(Contents(name, fields, len(rows), len(rows) - len(usable)))
        others = f" The other {len(rows - usable):,} are too short or too common." * (rows > usable)
        note(f"{name}: looking for {len(usable):,} items, by {', '.join(fields)}.{others}")
    return result


def _fields(exam: Exam, file: File, reading: Reading) -> list[str]:
    [shard] = as_shards(file.name, exam.source(), [file], reading)
    names = sources.column_names(shard, reading)
    if exam.fields:
        known = {name.lower() for name in names}
        if not (missing := [own for own in exam.fields if own.lower() not in known]):
            return exam.fields
        cause = f"has no column {missing[0]!r}"
    else:
        for group in _USUAL_FIELDS:
            if found := [n for n in names if n.lower() in (*group, f"{group[0]}.stem")]:
                return found
        cause = "has none of the usual columns of questions"
    raise SgtError(
        f"decontaminate: {file.name} {cause}. Write {{path: FILE, fields: [NAME]}}, with a name "
        f"from {[name[:60] for name in names[:30]]}."
    )


def _cells(
    exam: Exam, column: str, files: list[File], reading: Reading, note: Callable[[str], None]
) -> Iterator[tuple[tuple[str, int], str]]:
    """Each text after its file and row."""
    size = 0
    for shard in as_shards(redact(exam.path), exam.source(column), files, reading):
        for row, text in sources.documents(Part(shard), reading, tally := Tally()):
            if (size := size + len(text.encode(errors="replace"))) > _MOST_BYTES:
                raise SgtError(
                    f"decontaminate: {redact(exam.path)} has over {_MOST_BYTES // 10**6} MB of "
                    f"text in {column!r}. Narrow it to the split that you will be tested on."
                )
            yield (shard.file.name, row), text
        if bad := tally.bad_rows:
            note(
                f"warning: {shard.file.name} has {len(bad):,} bad row(s), which are not looked "
                f"for. The first is row {bad[0].row}: {bad[0].detail}."
            )

"""The records that the readers of all formats share."""

import gzip
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, Literal, NamedTuple, Self

from sgt_ray.documents import Document, Drop
from sgt_ray.errors import SgtError
from sgt_ray.recipe import Format
from sgt_ray.sources.decoding import wrong_encoding
from sgt_ray.storage import File

PART_BYTES = 64 << 20
EXAMPLES, EXAMPLE_CHARACTERS = 3, 300
_UNPACKED_ROWS = 4096
_ROWS_IN_A_TURN = 64
INVALID_TEXT = "invalid_encoding"
BETWEEN_STRINGS = "\0"
PAGE_COLUMNS = ("url", "date")
WITHHELD = ("where", "url_blocklist", "transform")
"""These filters hold back what may not be used, or is not yet scrubbed. Its text is never shown."""


def without_commit(name: str) -> str:
    """Remove the commit from a Hub file's name, so that it keeps its tokens through others."""
    return re.sub(r"^(hf://[^@]*)@[^/]*", r"\1", name)


class Layout(NamedTuple):
    """A layout says where a shard's rows have their text, and how they are spelled."""

    text_field: str = "text"
    encoding: str = "utf-8"
    columns: tuple[str, ...] = ()
    """The other columns that `where` needs, and any `original_field`."""
    original_field: str | None = None
    takes_lists: bool = False
    """Whether any value can be the text, as `strings_in` gives it."""
    quotes: bool | None = None
    """Whether quotes enclose a CSV's cells, if the recipe says."""
    header: tuple[str, ...] = ()
    """The names of a CSV's columns, for a file that does not have them."""
    extractor: str = "resiliparse"
    """The library that takes the main text out of web pages."""


class Processing(NamedTuple):
    """Processing is what happens to a shard's documents between reading and the token cache."""

    cleaner: str = ""
    """The source whose filters they pass through, if there are any."""
    filters: str = ""
    """The digest of those filters."""
    options: str = ""
    """The digest of any other settings that decide their tokens."""
    decontaminates: bool = True


@dataclass(frozen=True)
class Shard:
    """A shard is an input file, with how to read it and what to do with its documents."""

    file: File
    version: str
    """A stamp that changes whenever the shard's documents may have."""
    format: Format
    layout: Layout = Layout()  # noqa: RUF009
    processing: Processing = Processing()  # noqa: RUF009
    splittable: bool = False

    @property
    def identity(self) -> str:
        return without_commit(self.file.name)

    @property
    def files(self) -> tuple[File, ...]:
        """The files that it is read from.

        Only a `Bundle` has several, and each file but the last is one row of the shard.
        """
        return (self.file,)

    @property
    def file_names(self) -> list[str]:
        return [file.name for file in self.files]

    @property
    def has_rows(self) -> bool:
        """Whether its files are made of rows. Otherwise each file is one document."""
        return True

    @property
    def start(self) -> int:
        """How much of the file's start belongs to an earlier shard. See `TokenFile`."""
        return 0

    def origin(self, row: int) -> tuple[str, int]:
        """Give the name of the file that a row is in, and its row there."""
        files_before = min(row, len(self.files)) - 1
        return self.files[files_before].name, row - files_before

    def with_layout(self, **changes: Any) -> Self:
        return replace(self, layout=self.layout._replace(**changes))

    @property
    def parts(self) -> list["Part"]:
        count = max(1, math.ceil(self.file.size / PART_BYTES)) if self.splittable else 1
        return [Part(self, number, count) for number in range(count)]


@dataclass(frozen=True)
class Bundle(Shard):
    """A bundle is several text or HTML files that are read as one shard, with a row for each.

    Its `file` has the name of the first and the size of all.
    """

    members: tuple[File, ...] = field(default=(), compare=False)

    @property
    def files(self) -> tuple[File, ...]:
        return self.members

    @property
    def has_rows(self) -> bool:
        return False


@dataclass(frozen=True)
class TokenFile(Shard):
    """A token file is a shard of ids, whose documents may run on from one file into the next."""

    dtype: str | None = None
    """The type of its ids, for a file that has no header."""
    skip: int = 0
    """How many leading tokens belong to an earlier file's last document."""
    tail: tuple[tuple[File, int], ...] = ()
    """The later files that its last document runs into, and how far."""

    @property
    def start(self) -> int:
        return self.skip


@dataclass(frozen=True)
class Part:
    """A part is a stretch of a shard that one worker reads alone. Its rows are numbered from 1."""

    shard: Shard
    number: int = 0
    count: int = 1

    @property
    def name(self) -> str:
        return self.shard.file.name

    @property
    def size(self) -> int:
        return self.shard.file.size // self.count

    @property
    def is_of_an_archive(self) -> bool:
        """Whether it is one of several parts of a shard that cannot be split.

        Such parts take turns at the rows, which keep the numbers that they have in the shard.
        """
        return self.count > 1 and not self.shard.splittable

    def has_row(self, row: int) -> bool:
        """Whether a row of an archive falls to this part."""
        return row // _ROWS_IN_A_TURN % self.count == self.number

    def place(self, row: int) -> str:
        if not self.shard.has_rows:
            return self.shard.origin(row)[0]
        if self.number and not self.is_of_an_archive:
            return f"{self.name}, row {row} of part {self.number + 1}"
        return f"{self.name}, row {row}"

    def stretch(self, length: int) -> tuple[int, int]:
        """Where the part starts and ends among a shard's bytes or row groups."""
        return length * self.number // self.count, length * (self.number + 1) // self.count


class BadRow(NamedTuple):
    """A bad row is one that cannot be read. A build stops at it, or skips and lists it."""

    row: int
    reason: str
    detail: str

    def error(self, shard: Shard, unit: str = "line") -> SgtError:
        name = shard.origin(self.row)[0]
        has_lines = shard.format in ("jsonl", "csv")
        row_word = unit if has_lines else "row"
        place = f"{row_word} {self.row}" if shard.has_rows else ""
        if self.reason == INVALID_TEXT and (has_lines or not shard.has_rows):
            evidence = f"{place}: {self.detail}".removeprefix(": ")
            return SgtError(
                f"{wrong_encoding(name, shard.layout.encoding, evidence)} If only some "
                f"{'lines' if has_lines else 'files'} are damaged, set `on_bad_row: skip` to "
                "leave them out and have them listed."
            )
        if not shard.has_rows:
            return SgtError(
                f"{name}: {self.detail}.\nNarrow `path`, as in `data/**/*.md`, set `encoding`, or "
                "set `on_bad_row: skip` to leave such files out and have them listed."
            )
        return SgtError(
            f"{name}, {place}: {self.detail}.\n"
            "Mend the file, or set `on_bad_row: skip` to leave such rows out and have them listed."
        )


@dataclass
class BadRows:
    """`BadRows` counts the bad rows that were skipped, and lists them at a few bytes each."""

    reasons: Counter[str] = field(default_factory=Counter)
    first: BadRow | None = None
    packed: bytearray = field(default_factory=bytearray, repr=False)
    """The rows, as lines of JSON in gzip.

    The driver leaves these in the cache, and keeps only the counts.
    """
    _latest: list[BadRow] = field(default_factory=list, repr=False)

    def append(self, bad: BadRow) -> None:
        self.reasons[bad.reason] += 1
        self.first = self.first or bad
        self._latest.append(bad)
        if len(self._latest) >= _UNPACKED_ROWS:
            self.pack()

    def pack(self) -> bytearray:
        if self._latest:
            self.packed += gzip.compress(json.dumps(self._latest).encode() + b"\n", 1, mtime=0)
            self._latest.clear()
        return self.packed

    def __len__(self) -> int:
        return self.reasons.total()

    def __iter__(self) -> Iterator[BadRow]:
        for line in gzip.GzipFile(fileobj=io.BytesIO(self.pack())):
            yield from starmap(BadRow, json.loads(line))


def strings_in(value: object) -> str:
    """Join all the strings that lie in a list or an object, at any depth."""
    if isinstance(value, dict | list):
        values = value.values() if isinstance(value, dict) else value
        return BETWEEN_STRINGS.join(filter(None, map(strings_in, values)))
    return value if isinstance(value, str) else ""


class Example(NamedTuple):
    """An example shows the user the start of a document that a filter dropped."""

    row: int
    reason: str
    text: str
    value: float | str | None = None
    """What its rule measured or found."""

    @classmethod
    def of(cls, row: int, reason: str, text: str, value: float | str | None = None) -> Self:
        return cls(row, reason, "" if reason in WITHHELD else text, value)


class Limit(NamedTuple):
    """A limit is the range in which a rule wants what it measures."""

    reason: str
    low: float = -math.inf
    high: float = math.inf


class Match(NamedTuple):
    """A match records that a document holds an exam's item, and how much of it."""

    row: int
    item: int
    share: float


@dataclass
class Tally:
    """A tally is what reading and cleaning a part met, besides the documents that stay.

    It keeps counts and a few examples. Those who want more override the methods that tell it.
    """

    rows: int = 0
    characters: int = 0
    unknown_tokens: int = 0
    lost_line_breaks: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    """How many documents each filter changed."""
    bad_rows: BadRows = field(default_factory=BadRows)
    examples: list[Example] = field(default_factory=list)
    matches: list[Match] = field(default_factory=list)
    unterminated: bool = False
    """Whether the last document of some token files had no EOS, and was given one."""

    def skip(self, row: int, reason: str) -> None:
        """Count a row that has given no document."""
        self.skipped[reason] += 1

    def drop(self, document: Document, why: Drop, shown_text: str | None = None) -> None:
        """Count a dropped document, and keep the first few as examples.

        `shown_text` is the stretch that tells the most, if that is not its start.
        """
        self.skipped[why.reason] += 1
        if self.skipped[why.reason] <= EXAMPLES:
            text = document.text[:EXAMPLE_CHARACTERS] if shown_text is None else shown_text
            value = why.value if why.value is not None else (why.detail or None)
            self.examples.append(Example.of(document.row, why.reason, text, value))

    def change(self, document: Document, rule: str, text: str) -> None:
        """Count a document to which a rule is about to give another text."""
        self.changed[rule] += 1

    def measure(self, limit: Limit, documents: Sequence[Document], values: Sequence[float]) -> None:
        """Hear what a rule has measured, after it gave a `drop` to the documents beyond its limit.

        This tally keeps none of it.
        """

    def extend(self, later: "Tally") -> None:
        """Add the tally of the part that follows, numbering its rows on from these.

        Its bad rows are only counted.
        """
        if (first := later.bad_rows.first) and not self.bad_rows:
            self.bad_rows.first = first._replace(row=self.rows + first.row)
        self.bad_rows.reasons += later.bad_rows.reasons
        self.examples += [one._replace(row=self.rows + one.row) for one in later.examples]
        self.matches += [one._replace(row=self.rows + one.row) for one in later.matches]
        self.rows += later.rows
        self.characters += later.characters
        self.unknown_tokens += later.unknown_tokens
        self.lost_line_breaks += later.lost_line_breaks
        self.skipped += later.skipped
        self.changed += later.changed
        self.unterminated |= later.unterminated

    @property
    def filtered(self) -> int:
        """How many rows had text, but were dropped."""
        return self.skipped.total() - self.skipped["empty"]

    def reasons(self) -> Counter[str]:
        """How many rows were left out, for each reason."""
        return self.skipped + self.bad_rows.reasons


@dataclass(frozen=True)
class Reading:
    """A reading holds the settings of a build that every format's reader follows."""

    skip_bad_rows: bool
    max_line_bytes: int
    eos_id: int
    vocab_size: int
    max_bad_share: float = 1
    bos_id: int | None = None
    allows_undecodable: bool = True
    """Whether any share of a shard's rows may be skipped for not decoding."""
    columns: Literal["where", "url", "all"] = "where"
    """Which columns the documents need: those that `where` names, also the URL, or all."""

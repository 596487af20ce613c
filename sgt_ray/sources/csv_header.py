"""Finding a CSV's header, and with it the separator."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from sgt_ray.errors import SgtError
from sgt_ray.sources.decoding import has_invalid_bytes, wrong_encoding
from sgt_ray.sources.shard import Shard

SEARCHED_LINES = 20
DELIMITERS = ",;\t|"
NO_DELIMITER = "\ud800"  # A lone surrogate, which no decoded text holds.
_STATED = re.compile(r'"?sep=(.)"?\s*')


class Header(NamedTuple):
    """A header is the row that names the columns, and shows how the other rows are typed."""

    line: int
    """The line on which it ends. A name may hold a line break."""
    names: list[str]
    delimiter: str
    is_spaced: bool
    """Whether it is typed as `a, b`, which means that the rows are typed so too."""
    titles: int
    """How many rows with some content stand above it."""
    is_tsv: bool
    """Whether tabs separate the cells, or would if there were several."""
    is_quoted: bool
    """Whether a name has quotes around it."""

    def fits(self, cells: Sequence[str]) -> bool:
        """Whether a row has a cell for each name, and nothing beyond them."""
        return not any(cells[len(self.names) :]) and not any(self.names[len(cells) :])

    def place_of(self, name: str, shard: Shard) -> int:
        places = [at for at, own in enumerate(self.names) if own == name]
        places = places or [at for at, own in enumerate(self.names) if own.lower() == name.lower()]
        if len(places) == 1:
            return places[0]
        cause = f"the column {name!r} stands twice" if places else f"no column {name!r} for `where`"
        raise SgtError(f"{shard.file.name}, line {self.line}: {cause}, in {self.names[:30]}.")


def plain(name: str) -> str:
    return name.strip("\ufeff \t\u3000\xa0").encode(errors="replace").decode()


def find_header(top: Sequence[str], shard: Shard) -> Header:
    """The first row that names the text's column, and is wider than any title above it."""
    rows = [_given_header(top, shard)] if shard.layout.header else possible_headers(top, shard)
    for fold in (str, str.lower):
        for row in rows:
            if fold(shard.layout.text_field) in map(fold, row.names):
                # With one column there is nothing to separate, and a comma is part of the text.
                return row if row.names[1:] else row._replace(delimiter=NO_DELIMITER)
    if has_invalid_bytes("".join(top)):
        raise wrong_encoding(shard.file.name, shard.layout.encoding, "its first lines are invalid")
    names = max((row.names for row in rows if not row.titles), key=len, default=[])
    raise SgtError(
        f"{shard.file.name}: no column {shard.layout.text_field!r}. Set `text_field` to one of "
        f"{[name[:60] for name in names[:30]]}. If the file has no header, give `columns`."
    )


def _given_header(top: Sequence[str], shard: Shard) -> Header:
    """Make a header of the recipe's `columns`.

    The separator is the one under which the first row has a cell for each name.
    """
    firsts = [row for row in possible_headers(top, shard) if not row.titles]
    names = list(shard.layout.header)
    lines_above = 1 if _STATED.fullmatch(top[0]) else 0  # Such as Excel's `sep=;`.
    for first in firsts:
        # A quote that is only text would join the cells after it.
        unquoted = top[lines_above].rstrip("\r\n").split(first.delimiter)
        if len(unquoted) == len(names) or (
            len(first.names) >= len(names) and not any(first.names[len(names) :])
        ):
            # In data, a space after a separator and a quoted cell show nothing of the other rows.
            return first._replace(line=lines_above, names=names, is_spaced=False, is_quoted=False)
    widest = max((len(row.names) for row in firsts), default=0)
    raise SgtError(
        f"{shard.file.name}: `columns` has {len(names)} names, and its first row {widest} cell(s)."
    )


def possible_headers(top: Sequence[str], shard: Shard) -> list[Header]:
    """The rows that may be the header, from the top down, under each separator."""
    for number, line in enumerate(takewhile(lambda line: '"' not in line, top), 1):
        if re.fullmatch(r"```[ct]sv\s*", line):
            raise SgtError(
                f"{shard.file.name}, line {number}: Markdown's fence, after other text. Leave only "
                "the table in the file."
            )
    is_tsv = re.search(r"\.(tsv|tab)\b[^/]*$", shard.file.name, re.IGNORECASE)
    delimiters = "\t" + DELIMITERS if is_tsv else DELIMITERS
    if stated := _STATED.fullmatch(top[0]):
        delimiters, top = stated[1], ["\n", *top[1:]]
    rows = [row for delimiter in delimiters for row in _candidates(top, delimiter)]
    return sorted(rows, key=lambda row: row.titles)


def _candidates(top: Sequence[str], delimiter: str) -> Iterator[Header]:
    """Yield the rows that may be the header under one separator.

    A row that is no wider than an earlier one is data, even if a cell of it says `text`.
    """
    reader = csv.reader((line[:65536] for line in top), delimiter=delimiter, skipinitialspace=True)
    titles = widest = start = 0
    with suppress(csv.Error):  # Reading the rows names the fault.
        for cells in reader:
            names = list(map(plain, cells))
            typed = "".join(top[start : reader.line_num])
            if (width := sum(map(bool, names))) > widest:
                is_spaced = f"{delimiter} " in re.sub(r'"[^"]*"', "x", typed)
                is_quoted = any(one.lstrip().startswith('"') for one in typed.split(delimiter))
                is_tsv = delimiter == "\t"
                yield Header(
                    reader.line_num, names, delimiter, is_spaced, titles, is_tsv, is_quoted
                )
            if typed.strip(f'{DELIMITERS}" \n'):
                titles += 1
            widest, start = max(widest, width), reader.line_num

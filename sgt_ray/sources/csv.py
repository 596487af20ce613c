"""CSV and TSV, as spreadsheets save them. Every cell is text. A row is the line where it starts."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import BinaryIO, NamedTuple

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.sources.bad_rows import IF_DAMAGED, EncodingEvidence
from sgt_ray.sources.compression import compression_of, inflate
from sgt_ray.sources.decoding import MARK, on_error, refuse_other_than_text, wrong_encoding
from sgt_ray.sources.shard import INVALID_TEXT, BadRow, Part, Reading, Record, Shard, Tally

_CHUNK_BYTES = 1 << 18
_HEADER_LINES = 20
_DELIMITERS = ",;\t|"
_STATED = re.compile(r'"?sep=(.)"?\s*')


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_spaced: bool
    """A header typed as `a, b` means that the rows are typed so too."""


def documents(
    stream: BinaryIO, part: Part, reading: Reading, tally: Tally
) -> Iterator[tuple[int, str]]:
    shard, evidence = part.shard, EncodingEvidence(reading.max_bad_share)
    csv.field_size_limit(min(reading.max_line_bytes, 2**31 - 1))
    lines = _lines(stream, shard, reading.max_line_bytes)
    top = list(islice(lines, _HEADER_LINES))
    if not "".join(top).strip():
        return
    header = _find_header(top, shard)
    text_at, *others = (_column(name, header, shard) for name in (shard.text_field, *shard.columns))
    above = [line for line in top[: header.line - 1] if not _STATED.fullmatch(line)]
    if titles := sum(bool(line.strip(f'{_DELIMITERS}" \n')) for line in above):
        tally.skipped["above_header"] += titles

    for row, cells in _rows(chain(top[header.line :], lines), header, shard):
        tally.rows = row
        if bad := _fault(row, cells, header):
            if not reading.skip_bad_rows:
                raise bad.error(shard)
            tally.bad_rows.append(bad)
            if bad.reason == INVALID_TEXT:
                evidence.add(bad, "".join(cells).encode(errors="surrogateescape"))
        elif len(cells[text_at]) < 99 and list(map(_plain, cells)) == header.names:
            tally.skipped["repeated_header"] += 1  # Files that were joined end to end.
        elif text := cells[text_at]:
            evidence.valid_beyond_ascii += not text.isascii()
            yield row, Record.of(text, [cells[at] for at in others]) if others else text
        else:
            tally.skipped["empty"] += 1
    if evidence.first and evidence.means_another_encoding(tally.rows):
        where = f"line {evidence.first.row}; {evidence.invalid:,} rows are invalid"
        raise SgtError(f"{wrong_encoding(shard.file.name, shard.encoding, where)} {IF_DAMAGED}")


def _plain(name: str) -> str:
    return name.strip("\ufeff \t\u3000\xa0")


def _find_header(top: Sequence[str], shard: Shard) -> _Header:
    """The first line that names the text's column. A title may stand above it."""
    is_tsv = re.search(r"\.(tsv|tab)\b[^/]*$", shard.file.name, re.IGNORECASE)
    delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS
    if stated := _STATED.fullmatch(top[0]):
        delimiters = stated[1]
    readings = []
    for number, line in enumerate(top, 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            header = _Header(number, list(map(_plain, cells)), delimiter, f"{delimiter} " in line)
            if shard.text_field.lower() in map(str.lower, header.names):
                return header
            readings.append(header)
    if MARK in "".join(top):
        raise wrong_encoding(shard.file.name, shard.encoding, "its first lines are invalid")
    filled = [header for header in readings if any(header.names) and header.line > bool(stated)]
    first = [header for header in filled if header.line == filled[0].line] or readings
    names = max(first, key=lambda header: len(header.names)).names
    raise SgtError(
        f"{shard.file.name}: no column {shard.text_field!r}. The first line must name the "
        f"columns. Set `text_field` to one of {[name[:60] for name in names[:30]]}."
    )


def _column(name: str, header: _Header, shard: Shard) -> int:
    places = [at for at, own in enumerate(header.names) if own == name]
    places = places or [at for at, own in enumerate(header.names) if own.lower() == name.lower()]
    if len(places) != 1:
        cause = f"the column {name!r} stands twice" if places else f"no column {name!r} for `where`"
        raise SgtError(f"{shard.file.name}, line {header.line}: {cause}, in {header.names[:30]}.")
    return places[0]


def _rows(lines: Iterable[str], header: _Header, shard: Shard) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    row = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield row, cells
            row = header.line + reader.line_num + 1
    except csv.Error as error:
        # After a stray quote, nobody can tell where the next row starts. So this is never skipped.
        raise SgtError(
            f"{shard.file.name}, line {row}: invalid CSV ({error}). A cell that starts with a "
            "quote must end with one, have each quote within it doubled, and be within "
            "`max_line_bytes`."
        ) from None


def _fault(row: int, cells: list[str], header: _Header) -> BadRow | None:
    if any(MARK in cell for cell in cells):
        return BadRow(row, INVALID_TEXT, "an invalid byte")
    if not any(header.names[len(cells) :]) and not any(cells[len(header.names) :]):
        return None
    return BadRow(
        row,
        "wrong_cell_count",
        f"{len(cells)} cell(s) under the columns {header.names[:30]}. A cell that holds "
        f"{header.delimiter!r} or a line break needs quotes around it",
    )


def _lines(stream: BinaryIO, shard: Shard, limit: int) -> Iterator[str]:
    """Line ends become LF within cells too, so a file saved on Windows gives the same tokens."""
    name, encoding = shard.file.name, shard.encoding
    chunks = storage.chunks(stream, _CHUNK_BYTES)
    if compression := compression_of(name):
        chunks = inflate(chunks, compression, name)
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)(on_error(encoding)), translate=True
    )
    count, unfinished = 0, list[str]()
    for number, chunk in enumerate(chain(filter(None, chunks), [b""])):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            raise wrong_encoding(name, encoding, f"after line {count}: {error}") from None
        if not number:
            _check_start(chunk if on_error(encoding) != "strict" else b"", shard)
            text = text.removeprefix("\ufeff")
        *whole, rest = text.split("\n")
        if whole:
            whole[0], unfinished = "".join([*unfinished, whole[0]]), []
            count += len(whole)
            yield from (line + "\n" for line in whole)
        unfinished.append(rest)
        if sum(map(len, unfinished)) > limit:
            raise SgtError(f"{name}, line {count + 1}: longer than `max_line_bytes`, {limit:,}.")
    yield "".join(unfinished)


def _check_start(head: bytes, shard: Shard) -> None:
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SgtError(f"{shard.file.name}: a workbook or a zip, not CSV. Save it as CSV.")
    refuse_other_than_text(head, shard.file.name, shard.encoding)

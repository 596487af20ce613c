"""JSON Lines, or one JSON array of objects, plain or compressed."""

import codecs
import io
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO, TypeVar

from sgt_ray import storage
from sgt_ray.documents import Document
from sgt_ray.errors import SgtError
from sgt_ray.sources import json_array
from sgt_ray.sources.bad_rows import IF_DAMAGED, EncodingEvidence
from sgt_ray.sources.compression import compression_of, plain_chunks
from sgt_ray.sources.decoding import is_utf8, on_error, refuse_other_than_text, wrong_encoding
from sgt_ray.sources.jsonl_row import document_of, fields_of, names_in
from sgt_ray.sources.shard import INVALID_TEXT, BadRow, Part, Reading, Shard, Tally

_CHUNK_BYTES = 1 << 18
_SPOOL_BYTES = 16 << 20

T = TypeVar("T")


class _LineTooLong(Exception):
    pass


def documents(stream: BinaryIO, part: Part, reading: Reading, tally: Tally) -> Iterator[Document]:
    parse = partial(document_of, part, reading.columns != "where")
    return (document for _, document in _parsed(stream, part, reading, tally, parse))


def rows(
    stream: BinaryIO, part: Part, reading: Reading, tally: Tally
) -> Iterator[tuple[int, dict[str, Any]]]:
    return _parsed(stream, part, reading, tally, fields_of)


def _parsed(
    stream: BinaryIO,
    part: Part,
    reading: Reading,
    tally: Tally,
    parse: Callable[[str, int], T | BadRow | None],
) -> Iterator[tuple[int, T]]:
    shard = part.shard
    whole = Part(shard) if part.is_of_an_archive else part
    start, end = (_next_line(stream, offset) for offset in whole.stretch(shard.file.size))
    plain = plain_chunks(_read_between(stream, start, end), shard.file.name)
    compression = compression_of(shard.file.name)

    def line_in_file(row: int) -> int:
        # Only an error needs this. A damaged archive yields garbage before its checksum fails,
        # so read on first: if there is damage, that is the cause to report.
        if compression:
            deque(plain, maxlen=0)
        return row + sum(chunk.count(b"\n") for chunk in _read_between(stream, 0, start))

    chunks, was_utf8 = _as_utf8(plain, shard.encoding), is_utf8(shard.encoding)
    row, evidence = 0, EncodingEvidence(reading.max_bad_share)

    def refuse_another_encoding(at_end: bool) -> None:
        if evidence.first and evidence.means_another_encoding(row, at_end):
            where = f"line {line_in_file(evidence.first.row)}: {evidence.first.detail}"
            counts = f"{evidence.invalid:,} of {row:,} lines are invalid"
            raise SgtError(f"{_wrong_encoding(shard, f'{where}; {counts}')} {IF_DAMAGED}")

    try:
        lines, unit = _lines(chunks, reading.max_line_bytes), "line"
        if start == 0:
            lines, unit = _from_the_start(chunks, shard, reading.max_line_bytes)
        if unit == "item" and whole.count > 1:
            raise SgtError(f"{shard.file.name}: a large JSON array. End its name in .json.")
        for row, line in enumerate(lines, 1):
            tally.rows = row
            if line.isspace() or (whole is not part and not part.has_row(row)):
                continue
            try:
                decoded = line.decode()
            except UnicodeDecodeError as error:
                bad = _undecodable(error, row, shard.encoding)
                evidence.add(bad, line)
                refuse_another_encoding(at_end=False)
                text: T | BadRow | None = bad
            else:
                evidence.valid_beyond_ascii += was_utf8 and len(decoded) < len(line)
                text = parse(decoded, row)
            if isinstance(text, BadRow):
                if not reading.skip_bad_rows:
                    raise text._replace(row=line_in_file(row)).error(shard, unit)
                tally.bad_rows.append(text)
            elif text:
                yield row, text
            else:
                tally.skip(row, "empty")
        refuse_another_encoding(at_end=True)
    except UnicodeError as error:
        raise _wrong_encoding(
            shard, f"after line {row}: {getattr(error, 'reason', error)}"
        ) from None
    except _LineTooLong:
        line_number = row + 1 if compression else line_in_file(row + 1)
        raise SgtError(
            f"{shard.file.name}, line {line_number}: longer than {reading.max_line_bytes:,} bytes. "
            "If one document really is that long, raise `max_line_bytes`."
        ) from None


def column_names(stream: BinaryIO, shard: Shard, reading: Reading) -> list[str]:
    plain = plain_chunks(storage.chunks(stream, _CHUNK_BYTES), shard.file.name)
    chunks = _as_utf8(plain, shard.encoding)
    names: dict[str, None] = {}
    with suppress(UnicodeError, _LineTooLong):
        for line in islice(_from_the_start(chunks, shard, reading.max_line_bytes)[0], 1000):
            names |= dict.fromkeys(names_in(line.decode("utf-8-sig", "replace")))
    if names:
        return list(names)
    raise SgtError(
        f"{shard.file.name}: not JSON Lines in {shard.encoding}, with one object on each line."
    )


def _undecodable(error: UnicodeDecodeError, row: int, encoding: str) -> BadRow:
    where = f"{error.reason} at byte {error.start + 1}" if is_utf8(encoding) else "an invalid byte"
    return BadRow(row, INVALID_TEXT, where)


def _wrong_encoding(shard: Shard, evidence: str) -> SgtError:
    return wrong_encoding(shard.file.name, shard.encoding, evidence)


def _from_the_start(
    chunks: Iterator[bytes], shard: Shard, limit: int
) -> tuple[Iterator[bytes], str]:
    """The JSON of each row, and what a row is called in this file."""
    head = next(filter(None, chunks), b"")
    refuse_other_than_text(head, shard.file.name, shard.encoding)
    if json_array.is_array(head):
        return json_array.items(chain([head], chunks), shard.file.name, limit), "item"
    return _lines(chain([head], chunks), limit), "line"


def _as_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """What does not decode in its own encoding is invalid in UTF-8 too."""
    if is_utf8(encoding):
        return chunks
    texts = codecs.iterdecode(chunks, encoding, on_error(encoding))
    return (text.encode(errors="surrogatepass") for text in texts)


def _next_line(stream: BinaryIO, offset: int) -> int:
    """The start of the first line that starts at or after an offset, or else the file's end."""
    if offset in (0, stream.seek(0, 2)):
        return offset
    stream.seek(offset - 1)
    while (piece := stream.readline(_CHUNK_BYTES)) and not piece.endswith(b"\n"):
        pass
    return stream.tell()


def _read_between(stream: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    stream.seek(start)
    for chunk in storage.chunks(stream, _CHUNK_BYTES):
        yield chunk[: end - start]
        if (start := start + len(chunk)) >= end:
            return


def _lines(chunks: Iterable[bytes], limit: int) -> Iterator[bytes]:
    """Split after each LF. A long line waits on disk until it proves to be within the limit."""
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as unfinished:

        def finish() -> bytes:
            unfinished.seek(0)
            line = unfinished.read()
            unfinished.seek(0)
            unfinished.truncate()
            return line

        def hold(piece: bytes) -> None:
            if unfinished.tell() + len(piece) - piece.endswith(b"\n") > limit:
                raise _LineTooLong
            unfinished.write(piece)

        for chunk in filter(None, chunks):
            lines = io.BytesIO(chunk).readlines()  # Several times as fast as bytes.split.
            rest = b"" if chunk.endswith(b"\n") else lines.pop()
            # Only the first line can have begun earlier, and none is longer than its chunk.
            suspects = 1 if len(chunk) <= limit else len(lines)
            for line in lines[:suspects]:
                hold(line)
                yield finish()
            yield from lines[suspects:]
            hold(rest)
        if unfinished.tell():
            yield finish()

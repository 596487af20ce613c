"""Small files of rows, as people save them: JSONL, JSON arrays, CSV and Parquet."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sgt_ray import storage
from sgt_ray.errors import SgtError, explaining_os_errors, without_secrets
from sgt_ray.sources.compression import compression_of, inflate
from sgt_ray.sources.decoding import is_utf8

_MAX_BYTES = 2_000_000_000

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Row:
    place: str
    fields: dict[str, Any]
    """By name, in lower case and without spaces around it."""

    def error(self, problem: str) -> SgtError:
        return SgtError(f"{self.place}: {problem}.")

    def lacks(self, wanted: str) -> SgtError:
        is_unsplit = len(self.fields) == 1 and re.search("[;\t|]", next(iter(self.fields)))
        hint = ". A .csv is separated by commas, and a .tsv by tabs" if is_unsplit else ""
        return self.error(f"expected {wanted}, but found the columns {list(self.fields)}{hint}")


def column(name: object) -> str:
    return str(name).strip().lower()


def read_rows(rows: Rows, encoding: str = "utf-8") -> Iterator[Row]:
    if isinstance(rows, str | os.PathLike):
        placed = _read_file(os.path.expanduser(rows), encoding)
    else:
        placed = ((f"row {number}", row) for number, row in enumerate(rows, 1))
    for place, fields in placed:
        if not isinstance(fields, Mapping):
            raise SgtError(f"{place}: the row is not an object with named fields.")
        yield Row(place, {column(name): value for name, value in fields.items()})


def _read_file(url: str, encoding: str) -> Iterator[tuple[str, Any]]:
    name = without_secrets(url)
    with explaining_os_errors():
        if storage.stat(url).size > _MAX_BYTES:
            raise SgtError(f"{name} is over 2 GB, the most that is read into memory as rows.")
        content = storage.read(url)
    stem = name.lower()
    if compression := compression_of(name):
        content, stem = b"".join(inflate([content], compression, name)), stem.rpartition(".")[0]
    if stem.endswith(".parquet"):
        return _parquet(content, name)
    if not stem.endswith((".csv", ".tsv", ".json", ".jsonl", ".ndjson")):
        raise SgtError(f"{name}: expected a .jsonl, .json, .csv, .tsv or .parquet file.")
    try:
        text = content.decode("utf-8-sig" if is_utf8(encoding) else encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SgtError(
            f"{name}, line {line}: not {encoding} text. Save it as UTF-8, or give its encoding."
        ) from None
    if "\0" in text[:4]:
        raise SgtError(f"{name}: looks like UTF-16. Save it as UTF-8, or give its encoding.")
    return (
        _csv(text, name, "\t" if stem.endswith(".tsv") else ",")
        if stem.endswith("sv")
        else _json(text, name)
    )


def _parquet(content: bytes, name: str) -> Iterator[tuple[str, Any]]:
    try:
        rows = pq.ParquetFile(pa.BufferReader(content)).read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise SgtError(f"{name}: truncated, corrupt or not Parquet ({error}).") from None
    return ((f"{name}, row {n}", _without_padding(row)) for n, row in enumerate(rows, 1))


def _without_padding(value: Any, depth: int = 0) -> Any:
    """Parquet gives each object the keys of all others, as nulls, such as a call's arguments.

    A row and its messages keep theirs, which say what layout they have.
    """
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_padding(item, depth) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: inner for key, inner in value.items() if inner is not None or depth < 2}
    return {key: _without_padding(inner, depth + 1) for key, inner in kept.items()}


def _json(text: str, name: str) -> Iterator[tuple[str, Any]]:
    def parse(piece: str, first_line: int) -> Any:
        try:
            return json.loads(piece.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            raise SgtError(
                f"{name}, line {line}: invalid JSON ({getattr(error, 'msg', error)})."
            ) from None

    if text.lstrip().startswith("["):
        yield from ((f"{name}, item {n}", row) for n, row in enumerate(parse(text, 1), 1))
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield f"{name}, line {number}", parse(line.rstrip(), number)


def _csv(text: str, name: str, delimiter: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(_MAX_BYTES)
    # Line ends become LF inside cells too, so that a file saved on Windows gives the same tokens.
    lines = io.StringIO(text, newline=None)
    is_spaced = ", " in text.partition("\n")[0]  # A header typed so means that the rows are too.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{name}, line {line}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header = list(map(column, cells))
                if len(set(named := list(filter(None, header)))) < len(named):
                    raise SgtError(f"{place}: a column's name stands twice in {header}.")
            elif len(cells) < len(named) or any(cells[len(header) :]):
                raise SgtError(
                    f"{place}: {len(cells)} cell(s) under the header {header}. The first line must "
                    f"name the columns, separated by {delimiter!r}, and a cell that holds one "
                    "needs quotes."
                )
            else:
                yield place, {key: cell for key, cell in zip(header, cells, strict=False) if key}
    except csv.Error as error:
        raise SgtError(
            f"{name}, line {line}: invalid CSV ({error}). Check its quotes, and that its cells are "
            f"separated by {delimiter!r}."
        ) from None

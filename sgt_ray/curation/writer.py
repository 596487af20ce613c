"""The jobs that write the output's files: the documents that stay, and the list of the others."""

import gzip
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sgt_ray import storage
from sgt_ray.curation import tables
from sgt_ray.curation.cleaned import Cleaned, Piece, even_shares
from sgt_ray.curation.copies import Copies
from sgt_ray.curation.record import TextFormat, folder_name
from sgt_ray.curation.verdicts import DROPS
from sgt_ray.documents import batches
from sgt_ray.pipeline.plan.chunks import packed

DATA = pa.schema(
    {"text": pa.string(), "source": pa.string(), "shard": pa.string(), "row": pa.int64()}
    | {"url": pa.string(), "score": pa.float64(), "original": pa.string()}
)
DROPPED = pa.schema([("source", pa.string()), ("shard", pa.string()), *DROPS])
_FILE_BYTES, _DROPS_IN_A_FILE = 128 << 20, 5_000_000
_ENDINGS = {"parquet": "parquet", "jsonl": "jsonl.gz"}


@dataclass(frozen=True)
class DataFile:
    """A data file names the documents that go into one file of the output, and reads them."""

    name: str
    source: str
    pieces: list[Piece]
    schema = DATA

    def tables(self) -> Iterator[pa.Table]:
        for piece in self.pieces:
            for table, is_copy in piece.groups():
                own = table.filter(~is_copy).select(["text", "row", "url", "score", "original"])
                yield _placed(own, self.source, piece.cleaned).select(DATA.names)


@dataclass(frozen=True)
class DroppedFile:
    """A dropped file lists the rows of some parts that do not stay, each with its reason."""

    name: str
    source: str
    parts: list[tuple[Cleaned, pa.Table]]
    """The cleaned parts, each with a table of its copies."""
    limit: float
    schema = DROPPED

    def tables(self) -> Iterator[pa.Table]:
        for part, copies in self.parts:
            drops = [tables.read(f"{part.url}.drops")]
            if len(copies):
                drops.append(self._as_drops(part, copies))
            in_order = pa.concat_tables(drops).sort_by("row")
            yield _placed(in_order, self.source, part).select(DROPPED.names)

    def _as_drops(self, part: Cleaned, copies: pa.Table) -> pa.Table:
        shard, row = (copies[name].cast(pa.string()) for name in ("shard", "row"))
        columns = [
            part.column("row")[copies["position"].to_numpy()],
            pc.if_else(pc.is_null(shard), "duplicate", "near_duplicate"),
            copies["similarity"].cast(pa.float64()),
            np.full(len(copies), float(self.limit)),
            pc.binary_join_element_wise(shard, row, ", row "),
        ]
        return pa.table(columns, DROPS)


def _placed(table: pa.Table, source: str, part: Cleaned) -> pa.Table:
    shards, rows = part.origins(table["row"].to_numpy())
    own = {"source": pa.repeat(source, len(table)), "shard": shards, "row": rows}
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | own)


def divide_into_files(
    cleaned: Mapping[str, Sequence[Cleaned]], copies: Copies, format: TextFormat
) -> list[DataFile | DroppedFile]:
    """Divide each source's documents, and the list of its dropped rows, among files."""
    files: list[DataFile | DroppedFile] = []
    listed = _copy_lister(copies)
    for source, parts in cleaned.items():
        folder = folder_name(source)
        for number, pieces in enumerate(even_shares(parts, copies.positions(parts), _FILE_BYTES)):
            name = f"data/{folder}/part-{number:05}.{_ENDINGS[format]}"
            files.append(DataFile(name, source, pieces))
        some = packed(parts, lambda part: part.drops + len(copies.of(part)), _DROPS_IN_A_FILE)
        for number, own in enumerate(some):
            name = f"dropped/{folder}-{number:05}.parquet"
            pairs = [(p, listed(p)) for p in own]
            files.append(DroppedFile(name, source, pairs, copies.limit))
    return files


def _copy_lister(copies: Copies) -> Any:
    """Give a function from a part to its copies, with the file and row of each one's original."""
    rows_of = cache(lambda number: copies.parts[number].column("row").astype(np.uint32))

    def listed(part: Cleaned) -> pa.Table:
        own = copies.of(part)
        own = own[np.argsort(own["original_part"], kind="stable")]
        numbers, firsts = np.unique(own["original_part"], return_index=True)
        shards, rows = [pa.nulls(0, pa.string())], [np.empty(0, np.int64)]
        for number, some in zip(
            numbers.tolist(), np.split(own["original"], firsts[1:]), strict=False
        ):
            shard, row = (
                (pa.nulls(len(some), pa.string()), some)
                if number < 0
                else copies.parts[number].origins(rows_of(number)[some])
            )
            shards.append(shard)
            rows.append(row)
        places = {
            "shard": pa.concat_arrays(shards).dictionary_encode(),
            "row": np.concatenate(rows),
        }
        similarity = own["similarity"].astype(np.float32)
        return pa.table({"position": own["position"].copy(), "similarity": similarity} | places)

    return listed


@dataclass(frozen=True)
class Write:
    """This job writes a file, unless an interrupted curation has. It gives the file's SHA-256."""

    output: str
    staging: str

    def __call__(self, file: DataFile | DroppedFile) -> str:
        url = f"{self.output}/{file.name}"
        with suppress(FileNotFoundError):
            return storage.sha256(storage.stat(url))
        with storage.create(url, staging=self.staging, durable=True) as stream:
            write_file(hashing := tables.Hashing(stream), url, file.schema, _joined(file.tables()))
        return hashing.sha256.hexdigest()


def write_file(stream: Any, name: str, schema: pa.Schema, content: Iterable[pa.Table]) -> None:
    if name.endswith(".parquet"):
        tables.write_parquet(stream, schema, content)
        return
    # With zlib, because ISA-L's bytes depend on the processor.
    with gzip.GzipFile("", "wb", 4, stream, mtime=0) as packing:
        for table in content:
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in table.to_pylist())
            packing.write("".join(lines).encode())


def _joined(content: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small tables, so that many small parts make no small row groups."""
    for some in batches(filter(len, content), tables.GROUP_CHARACTERS, lambda t: range(t.nbytes)):
        yield pa.concat_tables(some).combine_chunks()

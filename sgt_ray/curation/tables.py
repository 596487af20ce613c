"""Writing and reading the files of a curation, a few megabytes at a time."""

import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from sgt_ray import storage
from sgt_ray.errors import SgtError

GROUP_CHARACTERS = 4 << 20


class Hashing(io.RawIOBase):
    """This stream passes on what is written to it, and hashes it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.sha256 = stream, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self.sha256.update(content)
        self._stream.write(content)
        return len(content)


def write_parquet(stream: Any, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write tables to a stream as Parquet, each as a row group."""
    short = [name for name in schema.names if name not in ("text", "url")]
    options = {"use_dictionary": short, "write_statistics": short, "write_page_checksum": True}
    with pq.ParquetWriter(stream, schema, compression="zstd", **options) as writer:
        for table in filter(len, tables):
            writer.write_table(table)


def write(url: str, staging: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> str:
    """Write tables as one Parquet file, and give its SHA-256."""
    with storage.create(url, staging=staging) as stream:
        write_parquet(hashing := Hashing(stream), schema, tables)
    return hashing.sha256.hexdigest()


def of_rows(schema: pa.Schema, rows: Sequence[Sequence[Any]]) -> pa.Table:
    columns = zip(*rows, strict=True) if rows else [()] * len(schema)
    return pa.table(list(map(pa.array, columns, schema.types)), schema)


def read(url: str, columns: list[str] | None = None) -> pa.Table:
    with opened(url) as file:
        return file.read(columns, use_threads=False)


def groups(url: str, wanted: range | None = None) -> Iterator[tuple[int, pa.Table]]:
    """The `wanted` rows, a group at a time, each with its first row's position."""
    with opened(url) as file:
        wanted = range(file.metadata.num_rows) if wanted is None else wanted
        end = 0
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            first, last = max(start, wanted.start), min(end, wanted.stop)
            if first < last:
                table = file.read_row_group(group, use_threads=False)
                yield first, table.slice(first - start, last - first)


@contextmanager
def opened(url: str) -> Iterator[pq.ParquetFile]:
    with storage.open_file(storage.stat(url)) as stream:
        try:
            yield pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, ConnectionError):
                raise
            raise discarded(url) from None


def discarded(url: str) -> SgtError:
    """Remove a damaged file, and give the error that says so."""
    storage.remove([url])
    return SgtError(f"{url} was damaged, and is removed. Run the same command: it is made again.")

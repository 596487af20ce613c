"""Parquet, streamed by row group, reading the text column alone."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from sgt_ray.errors import SgtError
from sgt_ray.sources.bad_rows import IF_DAMAGED, EncodingEvidence
from sgt_ray.sources.shard import INVALID_TEXT, BadRow, Part, Reading, Shard, Tally

_BATCH_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 20


def documents(
    stream: BinaryIO, part: Part, reading: Reading, tally: Tally
) -> Iterator[tuple[int, str]]:
    shard, evidence = part.shard, EncodingEvidence(reading.max_bad_share)
    try:
        file = pq.ParquetFile(
            stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        _check_column(file, shard)
        first, last = part.stretch(file.num_row_groups)
        for group in range(first, last):
            for cell in _cells(file, group, shard.text_field):
                tally.rows += 1
                if not cell:
                    tally.skipped["empty"] += 1
                    continue
                try:
                    text = cell.decode()
                except UnicodeDecodeError as error:
                    bad = BadRow(tally.rows, INVALID_TEXT, f"not UTF-8 ({error.reason})")
                    if not reading.skip_bad_rows:
                        before = sum(file.metadata.row_group(i).num_rows for i in range(first))
                        raise bad._replace(row=before + bad.row).error(shard) from None
                    tally.bad_rows.append(bad)
                    evidence.add(bad, cell)
                else:
                    evidence.valid_beyond_ascii += len(text) < len(cell)
                    yield tally.rows, text
        if evidence.means_another_encoding(tally.rows):
            raise SgtError(
                f"{shard.file.name}: the column {shard.text_field!r} is not UTF-8, as Parquet's "
                f"strings must be, in {evidence.invalid:,} of {tally.rows:,} rows. "
                f"Write it again. {IF_DAMAGED}"
            )
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None) or isinstance(error, PermissionError):
            raise
        raise SgtError(
            f"{shard.file.name}: truncated, corrupt or not Parquet ({error}). Download it again."
        ) from None


def _check_column(file: pq.ParquetFile, shard: Shard) -> None:
    columns = {column.path: column for column in file.schema}
    column = columns.get(shard.text_field)
    if column is None:
        cause = f"no column {shard.text_field!r}"
    elif column.max_repetition_level or str(column.logical_type) not in ("String", "Null"):
        cause = f"the column {shard.text_field!r} holds {column.physical_type}, not strings"
    else:
        return
    raise SgtError(f"{shard.file.name}: {cause}. Set `text_field` to one of {list(columns)[:30]}.")


def _cells(file: pq.ParquetFile, group: int, field: str) -> Iterator[bytes | None]:
    sizes = file.metadata.row_group(group)
    rows = min(max(_BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1), 1), 1024)
    for batch in file.iter_batches(rows, [group], [field], use_threads=False):
        column = batch.column(0)
        while pa.types.is_struct(column.type):
            column = column.flatten()[0]
        yield from column.cast(pa.large_binary()).to_pylist()

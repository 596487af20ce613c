"""Parquet, streamed by row group, reading the text column alone."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from sgt_ray.errors import SgtError
from sgt_ray.sources.shard import Part, Reading, Shard, Tally

_BATCH_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 20


def documents(
    stream: BinaryIO, part: Part, reading: Reading, tally: Tally
) -> Iterator[tuple[int, str]]:
    shard = part.shard
    try:
        file = pq.ParquetFile(
            stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        _check_column(file, shard)
        for group in range(*part.stretch(file.num_row_groups)):
            for text in _texts(file, group, shard.text_field):
                tally.rows += 1
                if text:
                    yield tally.rows, text
                else:
                    tally.skipped["empty"] += 1
    except UnicodeDecodeError:
        raise SgtError(
            f"{shard.file.name}: the column {shard.text_field!r} is not UTF-8."
        ) from None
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


def _texts(file: pq.ParquetFile, group: int, field: str) -> Iterator[str | None]:
    sizes = file.metadata.row_group(group)
    rows = min(max(_BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1), 1), 1024)
    for batch in file.iter_batches(rows, [group], [field], use_threads=False):
        column = batch.column(0)
        while pa.types.is_struct(column.type):
            column = column.flatten()[0]
        yield from column.to_pylist()

"""Streams of compressed bytes to streams of plain ones, with no damage passed over."""

import bz2
import lzma
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from isal import igzip_lib

from sgt_ray.errors import SgtError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_CHUNK_BYTES = 1 << 18
_LONG_WINDOW = {int(zstd.DecompressionParameter.window_log_max): 31}  # For `zstd --long=31`.
_ERRORS: tuple[Any, ...] = (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)

DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gz": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "zst": lambda: zstd.ZstdDecompressor(options=_LONG_WINDOW),
    "zstd": lambda: zstd.ZstdDecompressor(options=_LONG_WINDOW),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


def compression_of(name: str) -> str | None:
    suffix = name.lower().rpartition(".")[2]
    return suffix if suffix in DECOMPRESSORS else None


def plain_chunks(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Inflate the chunks if the file's name is an archive's, and otherwise pass them on."""
    compression = compression_of(name)
    return inflate(chunks, compression, name) if compression else chunks


def inflate(chunks: Iterable[bytes], compression: str, name: str) -> Iterator[bytes]:
    """Decompress every member of an archive.

    `bz2.open` and `lzma.open` would take a damaged member after the first for the file's end.
    """
    member: Any = None
    offset = taken = 0  # Where the member starts, and how much has been taken from the chunks.
    for data in chunks:
        taken += len(data)
        while data or not (member.eof or member.needs_input):
            if member is None or member.eof:
                # Tapes and some tools pad a member with zeros.
                if member and not (data := data.lstrip(b"\0")):
                    break
                member = DECOMPRESSORS[compression]()
                offset = taken - len(data)
            try:
                plain = member.decompress(data, _CHUNK_BYTES)
            except _ERRORS as error:
                raise SgtError(
                    f"{name}: corrupt, or not the {compression} archive that its name says "
                    f"({error}), in what starts at offset {offset}. Download it again, or "
                    "rename it."
                ) from None
            data = member.unused_data if member.eof else b""
            yield plain
    if member is None or not member.eof:
        raise SgtError(
            f"{name}: the {compression} archive is truncated, in what starts at offset {offset}. "
            "Download it again."
        )

"""Telling whether a shard is still the file that was listed."""

from contextlib import suppress

import xxhash

from sgt_ray import storage
from sgt_ray.sources.shard import Shard
from sgt_ray.storage import File

_EDGE_BYTES = 4096


@storage.retrying
def version_of(file: File) -> str:
    """A stamp that changes with a file's content, and takes no reading of the whole."""
    if not storage.is_local(file.url):
        return f"{file.size}-{file.stamp}"
    # Copies keep modification times. An archive's last bytes hold the checksum of its content.
    with storage.open_file(file) as stream:
        edges = stream.read(_EDGE_BYTES)
        stream.seek(max(file.size - _EDGE_BYTES, 0))
        return f"{file.size}-{file.stamp}-{xxhash.xxh3_64_hexdigest(edges + stream.read())}"


def refuse_if_changed(shard: Shard) -> None:
    """Raise if a shard's file is no longer the one that was listed.

    Call this after reading: a response that is under way does not show a change behind it.
    """
    if shard.file.url.startswith("hf://"):  # It is read at one commit.
        return
    with suppress(PermissionError):  # A signed URL may have expired since.
        try:
            now = version_of(storage.stat(shard.file.url))
        except FileNotFoundError:
            raise shard.file.changed() from None
        # A token file's version is followed by those of the files that its last document runs into.
        if not shard.version.startswith(now):
            raise shard.file.changed()


def content_key(name: str, size: int, version: str) -> str:
    """What a file keeps when it is copied or moved: its size and, on a disk, its two ends."""
    has_edges = storage.is_local(name) and version.startswith(f"{size}-")
    return f"{size}-{version.split('-')[2]}" if has_edges else str(size)

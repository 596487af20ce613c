"""Telling a few bad rows, which a build may skip, from a file that is wrong as a whole."""

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.sources.decoding import wrong_encoding
from sgt_ray.sources.shard import INVALID_TEXT, BadRows, Reading, Shard
from sgt_ray.storage import File

LARGE_SHARD_ROWS = 10_000
_MOST_UNDECODABLE = 0.01
_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_MAX_BYTES = 1024


def refuse_lfs_pointer(file: File) -> None:
    if file.size <= _LFS_POINTER_MAX_BYTES:
        refuse_lfs_content(storage.read(file.url), file)


def refuse_lfs_content(content: bytes, file: File) -> None:
    if len(content) <= _LFS_POINTER_MAX_BYTES and content.startswith(_LFS_POINTER):
        raise SgtError(f"{file.name}: a Git LFS pointer, not the data. Run `git lfs pull` there.")


def refuse_mostly_bad(name: str, bad: BadRows, good: int, max_share: float) -> None:
    """Stop at a large shard that has over `max_share` of bad rows.

    `good` counts the rows with text, kept or not. Empty rows prove nothing either way.
    """
    rows = len(bad) + good
    if bad.first and rows >= LARGE_SHARD_ROWS and len(bad) > max_share * rows:
        raise SgtError(
            f"{name}: {len(bad):,} of {rows:,} rows are bad, which is more than "
            f"`max_bad_row_share` ({max_share:g}) lets a build skip. The first is row "
            f"{bad.first.row}: {bad.first.detail}.\n"
            "Mend the file or `text_field`, or raise that key."
        )


def refuse_undecodable(shard: Shard, bad: BadRows, others: int, reading: Reading) -> None:
    """Stop at a shard of which over 1% does not decode. `others` counts its rows that are not bad.

    In the wrong encoding, the rows that do decode may be nonsense too.
    """
    invalid, rows = bad.reasons[INVALID_TEXT], len(bad) + others
    if invalid > _MOST_UNDECODABLE * rows and not reading.allows_undecodable:
        name, row = shard.origin(bad.first.row if bad.first else 1)
        found = f"{invalid:,} of {rows:,} {'rows' if shard.has_rows else 'files'} are invalid"
        if bad.first and shard.has_rows:
            unit = "line" if shard.format in ("jsonl", "csv") else "row"
            found = f"{unit} {row} is the first bad one; {found}"
        error = wrong_encoding(name, shard.layout.encoding, found)
        raise SgtError(f"{error} If those are only damaged, add `allow: [undecodable_rows]`.")

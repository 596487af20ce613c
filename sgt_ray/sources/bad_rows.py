"""Telling a few bad rows, which a build may skip, from a file that is wrong as a whole."""

from dataclasses import dataclass

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.sources.shard import BadRow, BadRows
from sgt_ray.storage import File

LARGE_SHARD_ROWS = 10_000
IF_DAMAGED = "If those rows are only damaged, `max_bad_row_share: 1` skips them."
_FEW_INVALID_ROWS = 4
_ENOUGH_INVALID_ROWS = 100
_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_MAX_BYTES = 1024


def refuse_lfs_pointer(file: File) -> None:
    if file.size <= _LFS_POINTER_MAX_BYTES:
        refuse_lfs_content(storage.read(file.url), file)


def refuse_lfs_content(content: bytes, file: File) -> None:
    if len(content) <= _LFS_POINTER_MAX_BYTES and content.startswith(_LFS_POINTER):
        raise SgtError(f"{file.name}: a Git LFS pointer, not the data. Run `git lfs pull` there.")


def refuse_mostly_bad(name: str, bad: BadRows, good: int, max_share: float) -> None:
    """`good` counts the rows with text, kept or not. Empty rows prove nothing either way."""
    rows = len(bad) + good
    if bad.first and rows >= LARGE_SHARD_ROWS and len(bad) > max_share * rows:
        raise SgtError(
            f"{name}: {len(bad):,} of {rows:,} rows are bad, which is more than "
            f"`max_bad_row_share` ({max_share:g}) lets a build skip. The first is row "
            f"{bad.first.row}: {bad.first.detail}.\n"
            "Mend the file or `text_field`, or raise that key."
        )


@dataclass
class EncodingEvidence:
    """Whether rows that do not decode are stray damage, or mean another encoding.

    Text in another encoding is almost never valid UTF-8, so valid rows beyond ASCII speak for
    damage. ASCII rows say little, since most encodings share them.
    """

    max_bad_share: float
    invalid: int = 0
    invalid_bytes: int = 0
    valid_beyond_ascii: int = 0
    first: BadRow | None = None

    def add(self, bad: BadRow, content: bytes) -> None:
        self.invalid += 1
        self.invalid_bytes += len(content) - len(content.decode(errors="ignore").encode())
        self.first = self.first or bad

    def means_another_encoding(self, rows: int, at_end: bool = True) -> bool:
        if self.max_bad_share == 1 or self.invalid <= (0 if at_end else _ENOUGH_INVALID_ROWS):
            return False
        are_few = self.invalid <= max(_FEW_INVALID_ROWS, rows // 1000) and 2 * self.invalid < rows
        is_stray = are_few or (self.invalid_bytes == 1 and rows > 1)
        return self.invalid > self.valid_beyond_ascii and not is_stray

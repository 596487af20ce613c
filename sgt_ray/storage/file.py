"""What a listing says about a file."""

from dataclasses import dataclass, field
from functools import cached_property

from sgt_ray.errors import SgtError, without_secrets


@dataclass(frozen=True)
class File:
    url: str = field(repr=False)
    """A path or URL to read it from. It may hold a secret: show and store `name`."""
    size: int
    stamp: str
    """Changes when the file is written: a modification time, an ETag or a content hash."""
    sha256: str | None = None
    """Where the storage knows it."""
    has_ranges: bool = True
    """Whether reading can start in the middle without fetching what comes before."""
    copy: int = 1
    """Tells apart the URLs that differ only in their queries."""
    inode: tuple[int, int] | None = field(default=None, compare=False)
    """On a disk: its device and number, which links to it share."""

    @property
    def fingerprint(self) -> object:
        """Equal for two names of one file and, where the storage hashes content, for copies."""
        if self.url.startswith(("s3://", "hf://")):
            return self.size, self.stamp
        return self.inode or (without_secrets(self.url), self.size, self.stamp)

    def changed(self) -> SgtError:
        return SgtError(
            f"{self.name} changed while it was in use. Wait until nothing writes to it, then run "
            "the same command: finished work is kept."
        )

    @cached_property
    def name(self) -> str:
        folder, _, last = without_secrets(self.url).rpartition("/")
        return f"{folder}/{last}" if self.copy == 1 else f"{folder}/({self.copy}){last}"

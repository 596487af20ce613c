"""What a listing says about a file."""

from dataclasses import dataclass, field

from sgt_ray.errors import redact


@dataclass(frozen=True)
class File:
    url: str = field(repr=False)
    """A path or URL to read it from. It may hold a secret: show and store `name`."""
    size: int
    stamp: str
    """Changes when the file is written: a modification time, an ETag or a content hash."""
    sha256: str | None = None
    """Where the storage knows it."""

    @property
    def name(self) -> str:
        return redact(self.url)

"""Keeping a recipe from reading the same rows twice."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sgt_ray.allow import Refusal
from sgt_ray.sources.shard import Shard
from sgt_ray.storage import File

_NAMED = 3


def links_among(files: Sequence[File]) -> list[File]:
    """The second names of files on a disk. A file's own name stays, before any symbolic link."""
    names = defaultdict(list)
    for file in files:
        if file.inode and file.size:
            names[file.inode].append(file)
    several = (some for some in names.values() if len(some) > 1)
    return [file for some in several for file in sorted(some, key=_is_linked)[1:]]


def _is_linked(file: File) -> tuple[bool, str]:
    return os.path.realpath(file.url) != file.url, file.name


def read_twice(sources: Mapping[str, Sequence[Shard]]) -> Iterator[Refusal]:
    """Refuse a file that sources read in the same way, and one that is there in two forms."""
    ways: dict[object, list[str]] = defaultdict(list)
    for name, shards in sources.items():
        for shard in shards:
            how = shard.format == "text", shard.text_field, shard.filters
            for file in filter(lambda file: file.size, shard.files):
                # A remote file is known by its content, and many small texts are alike by chance.
                what = (file.inode or file.url) if shard.bundled else file.fingerprint
                ways[what, how].append(f"{file.name} in {name!r}")
            if not shard.bundled and shard.format != "tokens":
                ways[name, _stem(shard.file)].append(f"{shard.file.name} in {name!r}")
    repeated = sorted({tuple(some) for some in ways.values() if len(some) > 1})
    if repeated:
        listed = "; ".join(" and ".join(some[:_NAMED]) for some in repeated[:_NAMED])
        more = f"; and {len(repeated) - _NAMED:,} more" if len(repeated) > _NAMED else ""
        yield Refusal(
            "repeated_files",
            f"The same data would be read more than once, and its documents repeated: "
            f"{listed}{more}.",
            "Narrow `path` so that each file is reached once, or set `dedup: true`.",
        )


def _stem(file: File) -> str:
    """The name without its format and compression, which x.jsonl and x.parquet share."""
    return re.sub(
        r"(?i)\.(jsonl?|ndjson|parquet|arrow|feather|[ct]sv)(\.[a-z]\w*)?$", "", file.name
    )

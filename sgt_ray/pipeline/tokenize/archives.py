"""Sharing a large gz or zst file among CPUs that would otherwise wait for it.

Such a file can only be inflated from its start. But that is 15 to 70 times as fast as cleaning and
encoding, so each worker inflates as far as its own part, and then does that part. The parts' tokens
are joined into the one token shard that a single worker would have made.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sgt_ray import storage
from sgt_ray.pipeline.plan.corpus import TokenShard, row_steps
from sgt_ray.pipeline.tokenize.cache import Cache
from sgt_ray.sources.compression import compression_of
from sgt_ray.sources.decoding import is_utf8
from sgt_ray.sources.shard import EXAMPLES, INVALID_TEXT, BadRows, Part, Tally

_LEAST_BYTES = 8 << 20
"""Of a part, compressed."""
_MOST_PARTS = 16


def may_be_shared(part: Part) -> bool:
    """A web server is spared the repeated downloads."""
    shard = part.shard
    is_near = storage.is_local(shard.file.url) or shard.file.url.startswith("s3://")
    is_quick = compression_of(shard.file.name) in ("gz", "zst", "zstd")
    is_lines = shard.format == "jsonl" and is_utf8(shard.encoding)
    return is_near and is_quick and is_lines and part.size >= 2 * _LEAST_BYTES


def parts_for(archive: Part, fair_share: float) -> list[Part]:
    """`fair_share` is the bytes that each CPU would have, if all had alike."""
    count = min(math.ceil(archive.size / fair_share), archive.size // _LEAST_BYTES, _MOST_PARTS)
    return [Part(archive.shard, number, count) for number in range(count)]


def in_scratch(cache: Cache, scratch: str) -> Cache:
    """Where the parts wait to be joined."""
    return replace(cache, folder=scratch)


@dataclass(frozen=True)
class JoinJob:
    name: str
    parts: list[Part]


@dataclass(frozen=True)
class Join:
    """This job makes an archive's token shard of those of its parts."""

    cache: Cache
    scratch: str

    def __call__(self, job: JoinJob) -> dict[str, int] | None:
        """Gives its counts, or None if the archive must be read in one go."""
        waiting = in_scratch(self.cache, self.scratch)
        urls = [waiting.tokens_url(waiting.key(part)) for part in job.parts]
        found = [waiting.read_index(waiting.key(part), with_hashes=True) for part in job.parts]
        whole = _joined(self.cache.key(Part(job.parts[0].shard)), found)
        if whole:
            with storage.create(self.cache.tokens_url(whole.key), staging=self.scratch) as target:
                for url in urls:
                    with storage.open_file(storage.stat(url)) as source:
                        target.writelines(storage.chunks(source))
            self.cache.save(whole, self.scratch)
        waiting.discard(urls)
        storage.remove(urls)
        return whole.counts if whole else None


def _joined(key: str, found: Sequence[TokenShard | None]) -> TokenShard | None:
    parts, tally, rows, bad_rows = list(filter(None, found)), Tally(), [], BadRows()
    if len(parts) < len(found):
        return None
    for part in parts:
        # Whether undecodable rows mean another encoding is judged on the whole file.
        if part.tally.rows_before != tally.rows or part.tally.bad_rows.reasons[INVALID_TEXT]:
            return None
        rows.append(tally.rows + np.cumsum(part.row_steps, dtype=np.uint32))
        for bad in part.tally.bad_rows:
            bad_rows.append(bad._replace(row=tally.rows + bad.row))
        tally.extend(part.tally)
    examples, shown = tally.examples, Counter[str]()
    tally.bad_rows, tally.examples = bad_rows, []
    for example in examples:
        shown[example.reason] += 1
        tally.examples += [example] if shown[example.reason] <= EXAMPLES else []

    def column(of: Callable[[TokenShard], np.ndarray | None]) -> np.ndarray | None:
        arrays = [array for part in parts if (array := of(part)) is not None]
        return np.concatenate(arrays) if arrays else None

    return TokenShard(
        key,
        np.concatenate([part.lengths for part in parts]),
        row_steps(np.concatenate(rows)),
        np.concatenate([part.hashes for part in parts]),
        [segment for part in parts for segment in part.segments],
        tally,
        column(lambda part: part.text_hashes),
        column(lambda part: part.original_hashes),
        {name: hash for part in parts for name, hash in (part.user_files or {}).items()},
    )

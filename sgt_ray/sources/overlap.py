"""Noticing that a recipe reaches one file more than once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sgt_ray.sources.shard import Shard

_NAMED = 5


def reached_twice(sources: Mapping[str, Sequence[Shard]], dedup: bool) -> list[str]:
    """Warnings for the files that two sources, or two paths of one source, lead to."""
    ways: dict[object, list[str]] = defaultdict(list)
    for name, shards in sources.items():
        for shard in shards:
            for file in filter(lambda file: file.size, shard.files):
                ways[file.fingerprint, shard.text_field].append(f"{file.name} in {name!r}")
    repeated = [some for some in ways.values() if len(some) > 1]
    outcome = (
        "`dedup` keeps one copy of each document."
        if dedup
        else "Each time, its documents count as new ones. Narrow `path`, or set `dedup: true`."
    )
    warnings = [
        f"One file is reached {'twice' if len(some) == 2 else f'{len(some):,} times'}: as "
        f"{', and as '.join(some[:3])}{', and so on' if len(some) > 3 else ''}."
        for some in repeated[:_NAMED]
    ]
    if len(repeated) > _NAMED:
        warnings.append(f"{len(repeated) - _NAMED:,} more file(s) are reached more than once.")
    if warnings:
        warnings[-1] += f" {outcome}"
    return warnings

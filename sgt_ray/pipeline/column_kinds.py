"""Finding a `where` that compares a column with values of another kind, and so never matches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from sgt_ray import sources
from sgt_ray.allow import Refusal
from sgt_ray.cleaning.where import kind_of
from sgt_ray.errors import SgtError
from sgt_ray.recipe.conditions import Condition
from sgt_ray.sources.shard import Part, Reading, Shard, Tally

_SHARDS, _ROWS = 8, 1000


def unmatched_conditions(
    source: str, where: Mapping[str, Condition], shards: Sequence[Shard], reading: Reading
) -> Iterator[Refusal]:
    # Beside a limit, `not` names the cells that are of another kind on purpose.
    named = {
        column: [*tests.get("is", ()), *tests.get("not", ())]
        for column, tests in where.items()
        if not tests.keys() & {"min", "max"}
    }
    if not named:
        return
    samples = [_first_rows(shard, reading) for shard in shards[:: -(-len(shards) // _SHARDS)]]
    for place, column in enumerate(where):
        by_shard = [[cell for row in rows for cell in _cells(row[place])] for rows in samples]
        # Text may be anything in a later file, but a file's own types say what it holds.
        typed = [cells for cells in by_shard if not any(isinstance(one, str) for one in cells)]
        for cells in [[cell for some in by_shard for cell in some], *typed]:
            kinds = set(map(kind_of, cells)) - {None}
            strays = [one for one in named.get(column, ()) if kind_of(one) not in {None, *kinds}]
            if len(kinds) == 1 and strays:
                yield Refusal(
                    "unmatched_where",
                    f"The `where` of {source!r} compares {column!r} with {strays[0]!r}, and the "
                    f"first rows hold only {kinds.pop()} there. So it would never match.",
                    "Write the values as the file has them. A class label is stored as a number.",
                )
                break


def _first_rows(shard: Shard, reading: Reading) -> list[Sequence[Any]]:
    rows: list[Sequence[Any]] = []
    documents: Any = sources.documents(Part(shard), reading, Tally())
    with suppress(SgtError), closing(documents):  # Tokenizing names the fault.
        rows.extend(record.values for _, record in islice(documents, _ROWS))
    return rows


def _cells(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if isinstance(value, dict) else [value]

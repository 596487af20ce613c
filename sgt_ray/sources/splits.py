"""Noticing that a source takes in files that are named like an evaluation split."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from sgt_ray.sources.shard import Shard

_NAMED = 5
_SPLIT = r"(tests?|testing|val|valid|validation|dev|eval|evaluation|held[-_]?out)(set)?"
_IN_A_SHARDS_NAME = re.compile(rf"(^|[/_.= -]){_SPLIT}($|[/_. \d-])", re.IGNORECASE)
# Source code is full of tests that are no split. So among text files only `test/a.txt` or
# `wiki.test.raw` count, unless others are named like a training split.
_TRAINING_TEXT = re.compile(r"(^|/)train(ing)?/|(^|[/_.-])train[^/]*\.(txt|raw|tokens)", re.I)
_IN_A_TEXTS_NAME = re.compile(rf"^{_SPLIT}/.*\.txt|^([^/]*\.)?{_SPLIT}\.(txt|raw|tokens)", re.I)


def evaluation_splits(sources: Mapping[str, Sequence[Shard]]) -> Iterator[str]:
    for source, shards in sources.items():
        names = [file.name for shard in shards for file in shard.files]
        folder = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071
        found = [name[len(folder) + 1 :] for name in names]
        may_be_code = shards[0].format == "text" and not any(map(_TRAINING_TEXT.search, found))
        if may_be_code or not re.fullmatch(_SPLIT, folder.rpartition("/")[2], re.IGNORECASE):
            pattern = _IN_A_TEXTS_NAME if may_be_code else _IN_A_SHARDS_NAME
            found = list(filter(pattern.search, found))
        if found:
            more = f" and {len(found) - _NAMED:,} more" if len(found) > _NAMED else ""
            yield (
                f"{source} takes in {len(found):,} file(s) named like an evaluation split: "
                f"{', '.join(found[:_NAMED])}{more}, in {folder}. They would be trained on. To "
                "leave them out, narrow `path`, for example to `train*`."
            )

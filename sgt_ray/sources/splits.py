"""Telling the files of a dataset's test and validation splits by their names."""

import os
import re
from collections.abc import Sequence

from sgt_ray.storage import File

_SPLIT = r"(tests?|testing|val|valid|validation|dev|eval|evaluation|held[-_]?out)(set)?"
_IN_A_SHARDS_NAME = re.compile(rf"(^|[/_.= -]){_SPLIT}($|[/_. \d-])", re.IGNORECASE)
# Source code is full of tests that are no split. So among text files only `test/a.txt` or
# `wiki.test.raw` count, unless others are named like a training split. Then any prose does.
_TRAINING_TEXT = re.compile(r"(^|/)train(ing)?/|(^|[/_.-])train[^/]*\.(txt|raw|tokens)", re.I)
_IN_A_TEXTS_NAME = re.compile(rf"^{_SPLIT}/.*\.txt|^([^/]*\.)?{_SPLIT}\.(txt|raw|tokens)", re.I)
_PROSE = re.compile(r"\.(txt|text|raw|tokens|md|html?|xml)(\.\w+)?$", re.IGNORECASE)


def is_a_split(folder: str) -> bool:
    """Whether a folder of this name is a test or validation split."""
    return bool(re.fullmatch(rf"(split=)?{_SPLIT}", folder, re.IGNORECASE))


def evaluation_files(files: Sequence[File], path: str, are_texts: bool) -> set[File]:
    """Those of a path's files that are named like such a split, unless the path names one."""
    spelled = [f"{path}/", *(file.url for file in files)]
    folder = os.path.commonprefix(spelled).rpartition("/")[0]  # noqa: RUF071
    pattern = re.sub(r"[*?]", " ", path[len(folder) :])
    if is_a_split(folder.rpartition("/")[2]) or _IN_A_SHARDS_NAME.search(pattern):
        return set()
    names = {file: file.url[len(folder) + 1 :] for file in files}
    if are_texts and not any(map(_TRAINING_TEXT.search, names.values())):
        return {file for file, name in names.items() if _IN_A_TEXTS_NAME.search(name)}
    found = (file for file, name in names.items() if _IN_A_SHARDS_NAME.search(name))
    return {file for file in found if not are_texts or _PROSE.search(names[file])}

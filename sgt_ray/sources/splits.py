"""Telling the files of a dataset's test and validation splits by their names."""

import os
import re
from collections.abc import Collection, Sequence

from sgt_ray.sources.naming import CODE
from sgt_ray.storage import File

_PLAIN = r"test|val|valid|validation|eval|evaluation|devtest|h[eo]ld[-_]?out"
_WORD = rf"(?P<word>{_PLAIN}|dev|tests|testing|evals|validate|newstest|tst)([-_]?(set|data|split))?"
_NUMBERING = r"([-_. ]?(of|part|shard|chunk|\d+|[0-9a-f]{8,}))*"
_ANYWHERE = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")
# A whole name, or the end of one: `dev`, `test-00000-of-00003`, `split=eval`, `c4-validation.007`.
_SURE = re.compile(rf"((split=)?{_WORD}|.*[-_. ]({_PLAIN})([-_]?(set|data|split))?){_NUMBERING}")
_TRAIN = re.compile(r"(?<![a-z])train(ing)?([-_]?(set|data|split))?(?![a-z])")
_ENDING = re.compile(r"\.[a-z]\w*(\.(gz|zstd?|bz2|xz))?$")
_PLAIN_TEXT = re.compile(r"\.(txt|text|raw|tokens)\b")
_USUAL_TEXT = re.compile(rf"({_PLAIN}|dev)/.*\.txt|([^/]*\.)?({_PLAIN}|dev)\.(txt|raw|tokens)")


def evaluation_files(
    files: Sequence[File], path: str, are_texts: bool
) -> tuple[set[File], set[File]]:
    """Give a path's files that are a test or validation split, and those that may be one.

    A split that the path itself names, in its pattern or as its folder, is in neither.
    """
    spelled = [f"{path}/", *(file.url for file in files)]
    folder = os.path.commonprefix(spelled).rpartition("/")[0]  # noqa: RUF071
    named = _kinds(_plain(path[folder.rfind("/") + 1 :]))
    names = {file: _plain(file.url[len(folder) + 1 :]) for file in files}
    every = set(names.values())
    has_train = any(_TRAIN.search(name) and not CODE.search(name) for name in every)
    splits, doubtful = set(), set()
    for file, name in names.items():
        if not _kinds(name) - named:
            continue
        if _is_a_text_split(name, every, has_train) if are_texts else has_train or _is_sure(name):
            splits.add(file)
        elif not are_texts:
            doubtful.add(file)
    return splits, doubtful


def split_folders(folders: Collection[str]) -> list[str]:
    """The folders, among some side by side, that are named like test or validation splits."""
    files = {File(f"/{name}/0.jsonl", 0, ""): name for name in folders}
    return sorted(files[file] for file in evaluation_files(list(files), "", are_texts=False)[0])


def _plain(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _kinds(name: str) -> set[str]:
    """The kinds of split in a name, by their first letters, so `val` and `validation` are one."""
    return {found["word"][:3] for found in _ANYWHERE.finditer(name)}


def _is_sure(name: str) -> bool:
    return any(map(_SURE.fullmatch, _ENDING.sub("", name).split("/")))


def _is_a_text_split(name: str, every: Collection[str], has_train: bool) -> bool:
    """Whether a text file is a split.

    Source code and manuals are full of tests that are no split, so this asks for more.
    """
    if CODE.search(name):
        return False
    if _USUAL_TEXT.match(name) or _ANYWHERE.sub("train", name) in every:
        return True
    is_plain = bool(_PLAIN_TEXT.search(name))
    if is_plain and name != (rest := re.sub(rf"[-_.]{_WORD}(?![a-z])", "", name)) and rest in every:
        return True
    return has_train and _is_sure(name if is_plain else f"{os.path.dirname(name)}/")

"""`validation_from`: another output's val split, and which of a corpus's documents it holds.

The split's blocks are read like any token files, and stand first in the corpus. So their copies
and near-duplicates are found as any others are, and no token passes through the driver.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sgt_ray import storage
from sgt_ray.blocks.manifest import BORROWED, Block
from sgt_ray.blocks.opened import OpenedBuild
from sgt_ray.blocks.published import Paths, public_name
from sgt_ray.blocks.reader import split_of
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.plan.corpus import Corpus
from sgt_ray.recipe import Source
from sgt_ray.sources.listing import as_shards
from sgt_ray.sources.shard import Reading, Shard, without_commit
from sgt_ray.tokenizer import Tokenizer


@dataclass(frozen=True)
class Borrowed:
    build: OpenedBuild
    shards: list[Shard]
    paths: Paths
    """Those of the borrowing recipe."""

    @classmethod
    def open(cls, output: str, paths: Paths, tokenizer: Tokenizer, reading: Reading) -> Self:
        try:
            build = OpenedBuild(output)
        except SgtError as error:
            raise SgtError(f"validation_from: {error}") from None
        _refuse_unfit(build, tokenizer)
        files = []
        for block in build.manifest.splits["val"].blocks:
            with build.explaining(block.name):
                files.append(storage.stat(f"{build.root}/{block.name}"))
        shards = as_shards(BORROWED, Source(path=[output], format="tokens"), files, reading)
        shards = [replace(shard, options=BORROWED, is_held_out=True) for shard in shards]
        return cls(build, shards, paths)

    @property
    def blocks(self) -> list[Block]:
        return self.build.manifest.splits["val"].blocks

    def documents_in(self, corpus: Corpus) -> np.ndarray:
        """The split's documents, and those from the same rows, which filters may have changed."""
        rows, found = self._rows(), []
        sizes = {without_commit(one.shard): one.size for one in self.build.manifest.inputs}
        for read, first in zip(corpus.shards, corpus.shard_bounds, strict=False):
            shard, documents = read.shard, np.arange(first, first + read.documents, dtype=np.uint32)
            if shard.is_held_out:
                found.append(documents)
                continue
            names = [without_commit(file.name) for file in shard.files]
            if not sizes:  # It is on the Hub, where it has other names for local files.
                names = [public_name(read.source, name, self.paths) for name in names]
            if shard.bundled:  # A row for each file.
                wanted = [row for row, name in enumerate(names, 1) if name in rows]
            else:
                # By size, because a copy or a checkout changes a file's date.
                is_unchanged = sizes.get(names[0], shard.file.size) == shard.file.size
                wanted = rows.get(names[0], []) if is_unchanged else []
            if wanted and read.documents:
                own = corpus.rows(slice(first, first + read.documents))
                found.append(documents[np.isin(own, wanted)])
        return np.concatenate(found)

    def _rows(self) -> dict[str, list[int]]:
        """By file, the rows that the split's documents came from."""
        split = split_of(self.build, "val")
        rows: dict[str, list[int]] = defaultdict(list)
        for number in range(len(split.entries)):
            by_shard = split.index(number).group_by("shard").aggregate([("row", "list")])
            for group in by_shard.to_pylist():
                rows[without_commit(group["shard"])] += group["row_list"]
        return rows


def _refuse_unfit(build: OpenedBuild, ours: Tokenizer) -> None:
    theirs, where = build.manifest, f"validation_from: {build.output}"
    if "val" not in theirs.splits:
        raise SgtError(f"{where} has no val split. Its recipe needs `validation_tokens`.")
    if theirs.tokenizer.sha256 != ours.sha256:
        raise SgtError(
            f"{where} was made with the tokenizer {theirs.tokenizer.name} "
            f"({theirs.tokenizer.sha256[:8]}), and this recipe has {ours.name} "
            f"({ours.sha256[:8]}). A val split serves only its own tokenizer."
        )
    for key, there, here in (
        ("eos_token", theirs.eos_id, ours.eos_id),
        ("bos_token", theirs.bos_id, ours.document_bos_id),
    ):
        if there != here:
            value = "false" if there is None else json.dumps(ours.spelling(there))
            raise SgtError(
                f"{where} has another `{key}` than this recipe: the id {there}, not {here}. "
                f"To match it, set `{key}: {value}`."
            )

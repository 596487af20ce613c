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
from sgt_ray.pipeline.plan.corpus import Corpus, ReadShard, SourceShard
from sgt_ray.pipeline.plan.divide import GivenSplit
from sgt_ray.recipe import Source
from sgt_ray.sources.listing import as_shards
from sgt_ray.sources.shard import Processing, Reading, Shard, without_commit
from sgt_ray.sources.version import content_key
from sgt_ray.storage import File
from sgt_ray.tokenizer import Tokenizer

Rows = dict[tuple[str, str], list[int]]
"""By a file's name and size, where the size is known, and also by no name and its content key."""


@dataclass(frozen=True)
class Borrowed:
    """A borrowed split is another output's val split, which a build copies and keeps out."""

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
        processing = Processing(options=BORROWED, decontaminates=False)
        shards = [replace(shard, processing=processing) for shard in shards]
        return cls(build, shards, paths)

    @property
    def blocks(self) -> list[Block]:
        return self.build.manifest.splits["val"].blocks

    @property
    def labelled_shards(self) -> list[SourceShard]:
        """Its shards, under the label that `matches.parquet` gives as their source."""
        return [(BORROWED, shard) for shard in self.shards]

    def found_in(self, corpus: Corpus) -> GivenSplit:
        """Find the split's documents, and those from the same rows, which filters may change."""
        rows, found = self._rows(), []
        for read, first in zip(corpus.shards, corpus.shard_bounds, strict=False):
            shard, documents = read.shard, np.arange(first, first + read.documents, dtype=np.uint32)
            if read.source == BORROWED:
                found.append(documents)
                continue
            by_file = [self._rows_of(file, read, rows) for file in shard.files]
            wanted = by_file[0]
            if not shard.has_rows:  # Each of its files is a row.
                wanted = [row for row, some in enumerate(by_file, 1) if some]
            if wanted and read.documents:
                own = corpus.rows(slice(first, first + read.documents))
                found.append(documents[np.isin(own, wanted)])
        originals = np.frombuffer(bytes.fromhex(self.build.manifest.validation_originals), "<u8")
        return GivenSplit(np.concatenate(found), originals)

    def _rows_of(self, file: File, read: ReadShard, rows: Rows) -> list[int]:
        """Give the split's rows in a file, known by its content or by its name and size."""
        name, size = without_commit(file.name), str(file.size)
        key = content_key(file.name, file.size, read.shard.version)
        # A name on the Hub says too little: another source may have it too.
        public = public_name(read.source, name, self.paths) if key == size else name
        places = {(name, size), (name, ""), (public, size), ("", key)}
        return [row for place in places for row in rows.get(place, ())]

    def _rows(self) -> Rows:
        manifest, split = self.build.manifest, split_of(self.build, "val")
        keys = {one.shard: content_key(one.shard, one.size, one.version) for one in manifest.inputs}
        keys |= manifest.validation_files
        rows: Rows = defaultdict(list)
        for number in range(len(split.entries)):
            by_shard = split.index(number).group_by("shard").aggregate([("row", "list")])
            for group in by_shard.to_pylist():
                size, has_edges, _ = (key := keys.get(group["shard"], "")).partition("-")
                rows[without_commit(group["shard"]), size] += group["row_list"]
                if has_edges:
                    rows["", key] += group["row_list"]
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

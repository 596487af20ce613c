"""Finding a val split's documents in train, by their text or their row."""

import os
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sgt_ray.blocks.manifest import Manifest
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.tokenizer.spacing import Spellings

_TOKENS_AT_A_TIME = 1 << 20


class LeakFinder:
    """A leak finder remembers val's documents by row and by text, and counts them in train.

    Texts are compared without their white space. It is given a split's blocks in order: first all
    of val's to `learn`, and then train's.
    """

    def __init__(self, tokenizer: Tokenizer, manifest: Manifest) -> None:
        self._aliases = _aliases(manifest)
        self._rows: dict[str, list[int]] = defaultdict(list)
        self._spellings = Spellings(tokenizer)
        self._eos_id = tokenizer.eos_id
        self._sums = np.empty(0, np.uint32)
        self._hashes: set[int] = set()
        self._begun: list[np.ndarray] = []
        """The start of the document that runs on into the next block."""

    def restart(self) -> None:
        """Take the next block to start a document, as the first of a stage does."""
        self._begun = []

    def learn(self, block: np.ndarray, index: pa.Table | None) -> None:
        """Remember the documents in a block of val.

        There is no `index` where its files may not be those that train was made from.
        """
        if index:
            for shard, row in zip(
                index["shard"].to_pylist(), index["row"].to_pylist(), strict=True
            ):
                for name in self._aliases.get(shard, [shard]):
                    self._rows[name].append(row)
        for tokens, offsets in self._documents(block):
            self._sums = np.union1d(self._sums, self._spellings.sums(tokens, offsets))
            self._hashes.update(self._spellings.text_hashes(tokens, offsets))

    def count_in(self, block: np.ndarray, index: pa.Table) -> int:
        """At least how many of val's documents a block of train holds."""
        return max(self._count_texts(block), self._count_rows(index))

    def _count_rows(self, index: pa.Table) -> int:
        groups = index.group_by("shard").aggregate([("row", "list")])
        return sum(
            int(np.isin(rows.values.to_numpy(), self._rows[shard]).sum())
            for shard, rows in zip(groups["shard"].to_pylist(), groups["row_list"], strict=True)
            if shard in self._rows
        )

    def _count_texts(self, block: np.ndarray) -> int:
        found = 0
        for tokens, offsets in self._documents(block):
            for suspect in np.flatnonzero(
                np.isin(self._spellings.sums(tokens, offsets), self._sums)
            ):
                document = tokens[offsets[suspect] : offsets[suspect + 1]]
                [text] = self._spellings.text_hashes(document, np.array([0, len(document)]))
                if text in self._hashes:
                    found += 1
        return found

    def _documents(self, block: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some whole documents at a time, with the offsets that divide them."""
        for start in range(0, len(block), _TOKENS_AT_A_TIME):
            piece = block[start : start + _TOKENS_AT_A_TIME]
            if len(ends := np.flatnonzero(piece == self._eos_id) + 1):
                tokens = np.concatenate([*self._begun, piece[: ends[-1]]])
                yield tokens, np.append(0, ends + len(tokens) - ends[-1])
                self._begun, piece = [], piece[ends[-1] :]
            self._begun.append(piece.copy())


def _aliases(manifest: Manifest) -> dict[str, list[str]]:
    """All the names of each local file that has several, as through a link."""
    names = defaultdict(set)
    for entry in manifest.inputs:
        # Only such a version covers the content. Text files share that of their bundle.
        if os.path.isabs(entry.shard) and entry.version.startswith(f"{entry.size}-"):
            names[entry.version].add(entry.shard)
    return {name: sorted(some) for some in names.values() for name in some}

"""Checking that an output is what its manifest says, and what a build promises."""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from sgt_ray import storage
from sgt_ray.blocks.manifest import MANIFEST, block_name, index_name
from sgt_ray.blocks.opened import OpenedBuild
from sgt_ray.blocks.reader import INDEX_COLUMNS, Blocks, as_url, split_of
from sgt_ray.blocks.retrace import check_sample
from sgt_ray.errors import explaining_os_errors
from sgt_ray.progress import Progress
from sgt_ray.recipe import Recipe
from sgt_ray.storage import File

_Fault = Callable[[str, str], None]


@dataclass
class Verdict:
    output: str
    blocks: int
    tokens: int
    sampled: int = 0
    faults: list[str] = field(default_factory=list)
    """Each starts with the file at fault."""

    @property
    def ok(self) -> bool:
        return not self.faults

    def __str__(self) -> str:
        if self.faults:
            advice = "Running the build again mends a missing or damaged block."
            return "\n".join([*self.faults, f"{len(self.faults)} fault(s). {advice}"])
        sampled = f", and {self.sampled:,} documents equal their sources" if self.sampled else ""
        return f"OK: {self.tokens:,} tokens in {self.blocks:,} block(s) are sound{sampled}."


def verify(
    output: str | os.PathLike[str],
    sample: int = 0,
    *,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    quiet: bool = True,
) -> Verdict:
    """Read every file of an output, and compare `sample` documents with their sources.

    That runs the sources' transforms. `recipe` says where they are, if the output has moved.
    """
    recipe = recipe if isinstance(recipe, Recipe | None) else Recipe.load(recipe)
    url = as_url(output)
    build = OpenedBuild(url)
    manifest = build.manifest
    verdict = Verdict(url, len(manifest.blocks), sum(block.tokens for block in manifest.blocks))

    def fault(name: str, problem: str) -> None:
        build.refuse_if_rebuilt(name)
        verdict.faults.append(f"{url}/{name}: {problem}")

    with explaining_os_errors(), Progress(quiet).step("verify", verdict.tokens) as step:
        files = storage.walk(build.root)
        for name in sorted(files.keys() - manifest.checksums.keys()):
            if name.startswith(("train/block_", "val/block_")):
                fault(name, "is not in the manifest, so it belongs to another build")
        for name, sha256 in manifest.files.items():
            _read_checked(files, name, sha256, fault)
        checks = {
            split: _SplitCheck(split_of(build, split), files, fault) for split in manifest.splits
        }
        for check in checks.values():
            for number, entry in enumerate(check.blocks.entries):
                check.block(number)
                step.advance(entry.tokens, entry.tokens)
            check.finish()
        if "val" in checks:
            checks["train"].refuse_shared(checks["val"])
    if sample and verdict.ok:
        with explaining_os_errors():
            splits = [check.blocks for check in checks.values()]
            verdict.sampled = check_sample(splits, sample, recipe, fault)
    return verdict


def _read_checked(files: dict[str, File], name: str, sha256: str, fault: _Fault) -> bytes | None:
    try:
        content = storage.read(files[name].url)
    except (KeyError, FileNotFoundError):
        fault(name, "is missing")
        return None
    if hashlib.sha256(content).hexdigest() == sha256:
        return content
    fault(name, f"fails its checksum (it has {len(content):,} bytes)")
    # `sgt build` reads only the files that look changed, and a failing disk changes no date.
    with suppress(OSError):
        os.utime(files[name].url)
    return None


class _SplitCheck:
    """Walks a split a block at a time, keeping 16 bytes for each document."""

    def __init__(self, blocks: Blocks, files: dict[str, File], fault: _Fault) -> None:
        self.blocks, self._files, self._fault = blocks, files, fault
        self._manifest = blocks.manifest
        self._split = self._manifest.splits[blocks.split]
        self._shards = [f"{entry.source}\n{entry.shard}" for entry in self._manifest.inputs]
        self._whole = True
        """False once a block could not be followed, which makes the running totals useless."""
        self._end: int | None = 0
        """Where the last document seen ends in the stream."""
        self._open = xxhash.xxh3_64()
        self._tokens: Counter[str] = Counter()
        self._documents: Counter[str] = Counter()
        self._origins: list[np.ndarray] = []
        self._hashes: list[np.ndarray] = []

    def block(self, number: int) -> None:
        tokens, index = self._load_tokens(number), self._load_index(number)
        if tokens is None or index is None or not self._tiles(number, tokens, index):
            self._whole, self._end = False, None
            return
        self._hash_documents(tokens)
        self._note_origins(number, index)
        for row in (
            index.group_by("source").aggregate([("length", "sum"), ([], "count_all")]).to_pylist()
        ):
            self._tokens[row["source"]] += row["length_sum"]
            self._documents[row["source"]] += row["count_all"]
        if self._whole and self.blocks.split == "train":
            self._check_shares(number)

    def _load_tokens(self, number: int) -> np.ndarray | None:
        blocks, entry = self.blocks, self.blocks.entries[number]
        content = _read_checked(self._files, entry.name, entry.sha256, self._fault)
        if content is None:
            return None
        try:
            tokens = np.load(io.BytesIO(content))
        except (ValueError, EOFError) as error:
            self._fault(entry.name, f"is no .npy array ({error})")
            return None
        size = min(blocks.block_tokens, len(blocks) - number * blocks.block_tokens)
        if entry.name != block_name(blocks.split, number):
            problem = f"stands as block {number} in the manifest"
        elif tokens.dtype != blocks.dtype:
            problem = f"has the dtype {tokens.dtype}, not {blocks.dtype}"
        elif tokens.shape != (size,) or entry.tokens != size:
            problem = f"has the size {tokens.shape}, listed as {entry.tokens:,}, not {size:,}"
        elif tokens.max() >= blocks.vocab_size:
            problem = (
                f"holds the id {tokens.max()}, outside the vocabulary of {blocks.vocab_size:,}"
            )
        else:
            return tokens
        self._fault(entry.name, problem)
        return None

    def _load_index(self, number: int) -> pa.Table | None:
        entry = self.blocks.entries[number]
        name = index_name(entry.name)
        content = _read_checked(self._files, name, entry.index_sha256, self._fault)
        if content is None:
            return None
        with suppress(OSError, pa.ArrowException):
            index = pq.ParquetFile(pa.BufferReader(content)).read()
            if set(index.column_names) >= set(INDEX_COLUMNS) and len(index) == entry.documents:
                return index
        self._fault(name, f"is not an index of {entry.documents:,} documents")
        return None

    def _tiles(self, number: int, tokens: np.ndarray, index: pa.Table) -> bool:
        """Whether the documents follow without a gap, each from its BOS, if any, to its one EOS."""
        name, start = self.blocks.entries[number].name, number * self.blocks.block_tokens
        starts = index["offset"].to_numpy()
        if self._end is not None:
            carried = self._end - start
        else:
            carried = starts[0] if len(starts) else len(tokens) + 1
        ends = np.append(carried, starts + index["length"].to_numpy())
        is_last = start + len(tokens) == len(self.blocks)
        covers = ends[-1] == len(tokens) or (ends[-1] > len(tokens) and not is_last)
        if not np.array_equal(starts, ends[:-1]) or (starts >= len(tokens)).any() or not covers:
            if self._end is not None or len(starts):
                self._fault(index_name(name), "does not tile the stream: it has a gap or overlap")
            return False
        if self._end is None and not len(starts):
            return False
        self._end = start + int(ends[-1])
        is_cut = is_last and self._split.last_document_cut
        expected = ends[(ends > 0) & (ends <= len(tokens) - is_cut)] - 1
        if len(wrong := np.setxor1d(expected, np.flatnonzero(tokens == self.blocks.eos_id))):
            problem = (
                "no EOS at a document's end" if wrong[0] in expected else "an EOS in a document"
            )
            self._fault(name, f"has {problem}, at offset {wrong[0]:,}")
            return False
        bos_id = self.blocks.bos_id
        if bos_id is not None and len(wrong := starts[tokens[starts] != bos_id]):
            self._fault(name, f"has no BOS at a document's start, at offset {wrong[0]:,}")
            return False
        return True

    def _hash_documents(self, tokens: np.ndarray) -> None:
        """Hash the documents that end in this block."""
        if len(self._manifest.splits) == 1:
            return
        view, start, hashes = tokens.data, 0, []
        for end in np.flatnonzero(tokens == self.blocks.eos_id).tolist():
            self._open.update(view[start:end])
            hashes.append(self._open.intdigest())
            self._open.reset()
            start = end + 1
        self._open.update(view[start:])
        self._hashes.append(np.array(hashes, np.uint64))

    def _note_origins(self, number: int, index: pa.Table) -> None:
        names = pc.binary_join_element_wise(index["source"], index["shard"], "\n")
        shards = pc.index_in(names, pa.array(self._shards))
        if shards.null_count:
            name = index_name(self.blocks.entries[number].name)
            self._fault(name, "names a source or shard that the manifest does not")
        # One number for each document: its epoch, then its shard, then 32 bits of row.
        shard_bits = len(self._shards).bit_length()
        origins = index["epoch"].to_numpy().astype(np.uint64) << np.uint64(shard_bits)
        origins |= shards.fill_null(len(self._shards)).to_numpy().astype(np.uint64)
        self._origins.append(origins << np.uint64(32) | index["row"].to_numpy().astype(np.uint64))

    def _check_shares(self, number: int) -> None:
        """Sources take turns by whole documents, so each may be off by the longest of them."""
        sources = self._manifest.sources
        slack = sum(source.longest_document + 1 for source in sources.values())
        so_far = self._tokens.total()
        for name, source in sources.items():
            if abs(self._tokens[name] - source.target_share * so_far) > slack:
                self._fault(
                    self.blocks.entries[number].name,
                    f"up to here {name!r} has a share of {self._tokens[name] / so_far:.2%}, "
                    f"not {source.target_share:.2%}",
                )
                self._whole = False

    def finish(self) -> None:
        if sum(entry.tokens for entry in self.blocks.entries) != len(self.blocks):
            self._fault(MANIFEST, f"the blocks of {self.blocks.split} do not add up to its size")
        ordered = np.sort(np.concatenate([np.empty(0, np.uint64), *self._origins]))
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if not self._whole:
            return
        for entry, origins in zip(self.blocks.entries, self._origins, strict=True):
            if len(twice := origins[np.isin(origins, repeated)]):
                problem = (
                    f"holds a document (row {twice[0] % 2**32}) that appears twice in an epoch"
                )
                self._fault(index_name(entry.name), problem)
        for name, source in self._manifest.sources.items():
            listed = source.used if self.blocks.split == "train" else source.validation
            if (self._documents[name], self._tokens[name]) != (listed.documents, listed.tokens):
                self._fault(
                    MANIFEST,
                    f"gives {name!r} {listed.documents:,} documents and {listed.tokens:,} tokens "
                    f"in {self.blocks.split}, but its share of the indexes is "
                    f"{self._documents[name]:,} and {self._tokens[name]:,}",
                )

    def refuse_shared(self, validation: "_SplitCheck") -> None:
        if self._whole and validation._whole:
            held_out = np.concatenate(validation._hashes)
            for entry, hashes in zip(self.blocks.entries, self._hashes, strict=True):
                if shared := np.isin(hashes, held_out).sum():
                    self._fault(entry.name, f"shares {shared} document(s) with val")

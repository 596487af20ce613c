"""The output folder: whose it is, what in it is finished, and how a build takes it over."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from pydantic import BaseModel, ValidationError

from sgt_ray import storage
from sgt_ray.blocks.manifest import (
    DROPPED,
    FORMAT_VERSION,
    MANIFEST,
    MATCHES,
    REJECTS,
    REPORT,
    TOKENIZER,
    Block,
    Manifest,
    index_name,
)
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.identity import Ids
from sgt_ray.pipeline.output.receipts import Receipts
from sgt_ray.pipeline.output.sink import Sink
from sgt_ray.recipe import Recipe
from sgt_ray.sources.bad_rows import LARGE_SHARD_ROWS
from sgt_ray.storage.local import PARTIAL

CLAIM = ".sgt-build.json"
_LOCK = ".sgt-lock"
_UNLISTED = (MANIFEST, DROPPED, REPORT)
_SIDE_FILES = (MANIFEST, TOKENIZER, REJECTS, MATCHES, DROPPED, REPORT)
_BLOCK_LIKE = re.compile(r"(train|val)/block_\d+\.(npy|parquet)")


class Claim(BaseModel):
    """Written before the first block, so that even a partial output says whose it is."""

    format_version: int = FORMAT_VERSION
    recipe_id: str
    build_id: str
    files: list[str]


class Output:
    """`state` is the folder in the cache that keeps this output's receipts."""

    def __init__(
        self, sink: Sink, ids: Ids, state: str = "", cache_folders: tuple[str, ...] = ()
    ) -> None:
        self.url, self.state = sink.url, state
        self._sink, self._cache_folders = sink, cache_folders
        self._ids = self._own_ids = ids
        self._recipe_ids = {ids.recipe}
        self.look()

    def recognise(self, others: Iterable[Ids]) -> None:
        """Take a build under one of these ids for ours, and carry on under that id."""
        for ids in others:
            self._recipe_ids.add(ids.recipe)
            if self._claim and self._claim.build_id == ids.build:
                self._ids = ids

    @property
    def receipts(self) -> Receipts:
        return Receipts(f"{self.state}/{self._ids.build}")

    def look(self) -> None:
        self.files = {
            name: file
            for name, file in storage.walk(self.url).items()
            if not file.url.startswith(self._cache_folders)
        }
        self.manifest = self._claim = None
        if CLAIM in self.files:
            with suppress(ValidationError):
                self._claim = Claim.model_validate_json(storage.read(f"{self.url}/{CLAIM}"))
        if MANIFEST in self.files:
            with suppress(SgtError):
                self.manifest = Manifest.read(self.url)
        if self.manifest:
            self._claim = Claim(
                recipe_id=self.manifest.recipe_id,
                build_id=self.manifest.build_id,
                files=[*self.manifest.checksums, *_UNLISTED],
            )
        if self._claim and self._claim.format_version > FORMAT_VERSION:
            raise SgtError(f"A later sgt-ray wrote {self.url}. Upgrade, or choose another output.")

    @property
    def inputs_changed(self) -> bool:
        """Whether it holds this recipe's build, but of other input files."""
        claim = self._claim
        return bool(claim and claim.recipe_id in self._recipe_ids and not self._is_ours)

    @property
    def _is_ours(self) -> bool:
        return bool(self._claim and self._claim.build_id == self._ids.build)

    def _foreign(self) -> list[str]:
        written = {*(self._claim.files if self._claim else ()), *self._sink.comes_with}
        return sorted(n for n in self.files if n not in written and "/." not in f"/{n}")

    def refuse_if_taken(self, overwrite: bool, needed: Iterable[str] = _SIDE_FILES) -> None:
        """`needed` names the files, other than blocks, that the build may write."""
        foreign, needed = self._foreign(), set(needed)
        if in_the_way := [n for n in foreign if n in needed or _BLOCK_LIKE.fullmatch(n)]:
            raise SgtError(
                f"{self.url} holds files that are not from a known build, under names that this "
                f"one needs: {_some(in_the_way)}. Move them, or choose another `output`. "
                "--overwrite removes only what sgt-ray wrote."
            )
        if overwrite:
            return
        if self._claim and not self._is_ours and not self.inputs_changed:
            raise SgtError(
                f"{self.url} holds {'a' if self.manifest else 'part of a'} build of another "
                "recipe. Choose another `output`, or pass --overwrite to replace it."
            )
        if foreign and not self._claim:
            raise SgtError(
                f"{self.url} holds files that sgt-ray did not write: {_some(foreign)}. Choose "
                "another `output`, or pass --overwrite to build beside them: they will stay."
            )

    def holds(self, checksums: Mapping[str, str]) -> bool:
        """Whether this build's files of these names are there, with these checksums."""
        return self._is_ours and all(
            name in self.files and storage.sha256(self.files[name]) == sha256
            for name, sha256 in checksums.items()
        )

    def finished_blocks(self, names: Iterable[str]) -> dict[str, Block]:
        if not self._is_ours:
            return {}
        listed = {block.name: block for block in self.manifest.blocks} if self.manifest else {}
        blocks = storage.each(
            self.url, lambda n: self.receipts.finished(n, self.files, listed.get(n)), names
        )
        return {block.name: block for block in blocks if block}

    def finished_build(self, recipe: Recipe) -> Manifest | None:
        """The manifest, if this very build is there and whole. It gets the recipe's labels."""
        manifest = self.manifest
        if not manifest or not self.holds(manifest.files) or _may_refuse_rows(recipe, manifest):
            return None
        if len(self.finished_blocks(block.name for block in manifest.blocks)) < len(
            manifest.blocks
        ):
            return None
        if not _describes(manifest, recipe):
            manifest.recipe = recipe.public()
            manifest.recipe_id, manifest.build_id = self._own_ids
            self.write_manifest(manifest)
        return manifest

    @contextmanager
    def locked(self) -> Iterator[str]:
        """Keep other builds out. Gives the lock's URL."""
        url = f"{self._sink.lock_folder(self.state)}/{_LOCK}"
        with storage.lock(url) as held:
            if not held:
                raise SgtError(
                    f"Another build is writing {self.url}. Wait for it, or choose another `output`."
                )
            self.look()
            yield url

    def begin(
        self, blocks: list[str], files: Iterable[str], note: Callable[[str], None]
    ) -> dict[str, Block]:
        """Make way for these blocks and other files. Returns the blocks that are finished."""
        finished = self.finished_blocks(blocks)
        if finished:
            note(f"Reusing {len(finished):,} of {len(blocks):,} blocks.")
        self.take_over([*(name for b in blocks for name in (b, index_name(b))), *files])
        return finished

    def take_over(self, names: list[str]) -> None:
        """Leave no manifest and no file of another build, and claim the names."""
        names = [*(name for name in names if name not in _UNLISTED), *_UNLISTED]
        claim = Claim(recipe_id=self._ids.recipe, build_id=self._ids.build, files=names)
        stale = [name for name in self.files if name.endswith(PARTIAL)]
        storage.abandon_uploads(self.url)
        if self._claim and not self._is_ours:
            stale += [name for name in self._claim.files if name in self.files]
            # Should we die while removing them, this says that they are ours and of no use.
            self._write_claim(self._claim.model_copy(update={"recipe_id": self._ids.recipe}))
        elif self.manifest:
            self._write_claim(claim)
        if MANIFEST in self.files:
            storage.remove([f"{self.url}/{MANIFEST}"])
        storage.remove([f"{self.url}/{name}" for name in stale if name != MANIFEST])
        if claim != self._claim or CLAIM not in self.files:
            self._write_claim(claim)
        self._claim, self.manifest = claim, None

    def _write_claim(self, claim: Claim) -> None:
        storage.write(f"{self.url}/{CLAIM}", claim.model_dump_json().encode(), durable=True)

    def finish(self, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        """Write the last files and then the manifest, once every block is seen to be there."""
        self.look()
        names = [block.name for block in manifest.blocks]
        if lost := sorted(set(names) - set(self.finished_blocks(names))):
            raise SgtError(
                f"Something else changed {self.url} while the build ran: {_some(lost)}. "
                "Run the same command again."
            )
        for name, content in files.items():
            storage.write(f"{self.url}/{name}", content, durable=True)
        self.write_manifest(manifest)

    def write_manifest(self, manifest: Manifest) -> None:
        storage.write(f"{self.url}/{MANIFEST}", manifest.to_bytes(), durable=True)


def _describes(manifest: Manifest, recipe: Recipe) -> bool:
    """Whether it gives this recipe. Keys that came after it was written count at their defaults."""
    try:
        return Recipe.model_validate(manifest.recipe).public() == recipe.public()
    except ValidationError:
        return False


def _may_refuse_rows(recipe: Recipe, manifest: Manifest) -> bool:
    """Whether the build skipped bad rows that this recipe might not. Only the cache can tell."""
    if REJECTS not in manifest.files:
        return False
    if recipe.on_bad_row == "error":
        return True
    if recipe.max_bad_row_share >= manifest.recipe.get("max_bad_row_share", 1):
        return False
    skipped = sum(sum(source.skipped.values()) for source in manifest.sources.values())
    return skipped > recipe.max_bad_row_share * LARGE_SHARD_ROWS


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")

"""The output folder: whose it is, what in it is finished, and how a build takes it over."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from pydantic import BaseModel, ValidationError

from sgt_ray import storage
from sgt_ray.blocks.manifest import CARD, DROPPED, FORMAT_VERSION, MANIFEST, REPORT, Block, Manifest
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.output.receipts import Receipts
from sgt_ray.storage.local import PARTIAL

CLAIM = ".sgt-build.json"
_LOCK = ".sgt-lock"
_UNLISTED = (MANIFEST, DROPPED, REPORT)
_BLOCK_LIKE = re.compile(r"(train|val)/block_\d+\.(npy|parquet)")


class Claim(BaseModel):
    """Written before the first block, so that even a partial output says whose it is."""

    format_version: int = FORMAT_VERSION
    recipe_id: str
    build_id: str
    files: list[str]


class Output:
    def __init__(
        self, url: str, recipe_id: str, build_id: str, cache_folders: tuple[str, ...] = ()
    ) -> None:
        self.url, self._cache_folders = url, cache_folders
        self._recipe_id, self._build_id = recipe_id, build_id
        self.look()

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
        return bool(claim and claim.recipe_id == self._recipe_id and not self._is_ours)

    @property
    def _is_ours(self) -> bool:
        return bool(self._claim and self._claim.build_id == self._build_id)

    def _foreign(self) -> list[str]:
        written = set(self._claim.files if self._claim else ())
        if self.url.startswith("hf://"):
            written.add(CARD)  # A new repo may come with one.
        return sorted(n for n in self.files if n not in written and "/." not in f"/{n}")

    def refuse_if_taken(self, overwrite: bool, needed: Iterable[str]) -> None:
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
        if self._claim and self._claim.recipe_id != self._recipe_id:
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

    def finished_blocks(self, names: Iterable[str], receipts: Receipts) -> dict[str, Block]:
        if not self._is_ours:
            return {}
        listed = {block.name: block for block in self.manifest.blocks} if self.manifest else {}
        blocks = storage.each(
            self.url, lambda n: receipts.finished(n, self.files, listed.get(n)), names
        )
        return {block.name: block for block in blocks if block}

    def finished_manifest(self, receipts: Receipts) -> Manifest | None:
        """The manifest, if this very build is there and whole."""
        manifest = self.manifest
        if not manifest or not self.holds(manifest.files):
            return None
        blocks = self.finished_blocks((block.name for block in manifest.blocks), receipts)
        return manifest if len(blocks) == len(manifest.blocks) else None

    @contextmanager
    def locked(self, state: str) -> Iterator[str]:
        """Keep other builds out. Gives the lock's URL."""
        # On the Hub a lock would cost commits, so there it lives with the build's state.
        folder = state if self.url.startswith("hf://") else self.url
        with storage.lock(f"{folder}/{_LOCK}") as held:
            if not held:
                raise SgtError(
                    f"Another build is writing {self.url}. Wait for it, or choose another `output`."
                )
            self.look()
            yield f"{folder}/{_LOCK}"

    def take_over(self, names: list[str]) -> None:
        """Leave no manifest and no file of another build, and claim the names."""
        names = [*(name for name in names if name not in _UNLISTED), *_UNLISTED]
        claim = Claim(recipe_id=self._recipe_id, build_id=self._build_id, files=names)
        stale = [name for name in self.files if name.endswith(PARTIAL)]
        storage.abandon_uploads(self.url)
        if self._claim and not self._is_ours:
            stale += [name for name in self._claim.files if name in self.files]
            # Should we die while removing them, this says that they are ours and of no use.
            self._write_claim(self._claim.model_copy(update={"recipe_id": self._recipe_id}))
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

    def finish(self, manifest: Manifest, files: Mapping[str, bytes], receipts: Receipts) -> None:
        """Write the last files and then the manifest, once every block is seen to be there."""
        self.look()
        names = [block.name for block in manifest.blocks]
        if lost := sorted(set(names) - set(self.finished_blocks(names, receipts))):
            raise SgtError(
                f"Something else changed {self.url} while the build ran: {_some(lost)}. "
                "Run the same command again."
            )
        for name, content in files.items():
            storage.write(f"{self.url}/{name}", content, durable=True)
        self.write_manifest(manifest)

    def write_manifest(self, manifest: Manifest) -> None:
        storage.write(f"{self.url}/{MANIFEST}", manifest.to_bytes(), durable=True)


def refuse_too_many_blocks(url: str, tokens: int, block_tokens: int) -> None:
    """Names have five digits. A folder on the Hub takes 10,000 files, and each block is two."""
    blocks, limit = -(-tokens // block_tokens), 5000 if url.startswith("hf://") else 100_000
    if blocks > limit:
        raise SgtError(
            f"{tokens:,} tokens make {blocks:,} blocks, and {url} can hold {limit:,}. "
            "Raise `block_tokens`."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")

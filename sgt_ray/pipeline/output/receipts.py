"""Receipts for finished blocks, kept in the cache so that the output holds only results."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from sgt_ray import storage
from sgt_ray.blocks.manifest import Block
from sgt_ray.storage import File


class _Receipt(BaseModel):
    """A receipt says that a block is finished, and what it holds."""

    block: Block
    stamps: dict[str, str]
    """How the block's files looked when their content was known to be right."""


def _stamps(files: Mapping[str, File]) -> dict[str, str]:
    return {name: f"{file.size}-{file.stamp}" for name, file in files.items()}


@dataclass(frozen=True)
class Receipts:
    """The receipts of one build let a resumed one skip its finished blocks without reading them."""

    folder: str

    def write(self, block: Block, files: Mapping[str, File]) -> None:
        content = _Receipt(block=block, stamps=_stamps(files)).model_dump_json().encode()
        storage.write(f"{self.folder}/{block.name}.json", content)

    def finished(self, name: str, files: Mapping[str, File], listed: Block | None) -> Block | None:
        """Give the block, if it and its index are in the output and right.

        `listed` is the manifest's entry, where there is one. Files that look as the receipt says
        are not read. Others are hashed.
        """
        try:
            receipt = _Receipt.model_validate_json(storage.read(f"{self.folder}/{name}.json"))
        except (FileNotFoundError, ValidationError):
            receipt = None
        block = listed or (receipt.block if receipt else None)
        if block is None or not files.keys() >= block.checksums.keys():
            return None
        own = {name: files[name] for name in block.checksums}
        if receipt != _Receipt(block=block, stamps=_stamps(own)):
            if any(storage.sha256(own[name]) != sha for name, sha in block.checksums.items()):
                return None
            with suppress(OSError):  # It only saves the next build the hashing.
                self.write(block, own)
        return block

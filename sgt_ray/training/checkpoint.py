"""Checkpoints: OUTPUT/checkpoints/step_00000100/, on a disk or in S3.

One exists once its state.json does. On a disk the whole folder appears by one rename.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sgt_ray import storage
from sgt_ray.blocks.manifest import TOKENIZER
from sgt_ray.blocks.reader import as_url
from sgt_ray.errors import SgtError
from sgt_ray.storage.node_cache import NodeCache, node_folder
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.models.sgt import Shape, Transformer

FORMAT_VERSION = 1
_STATE, _MODEL, _OPTIMIZER = "state.json", "model.safetensors", "optimizer.safetensors"
_CACHE_BYTES = 64_000_000_000


class State(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    """How many steps are done, and so the number of the next one."""
    shape: Shape
    config: dict[str, Any]
    data_fingerprint: str
    tokenizer: dict[str, Any] | None
    """Name, EOS id and vocabulary size. Its definition is in tokenizer.json."""
    metrics: dict[str, float]
    checksums: dict[str, str] = {}
    """In S3, where a file may be cut short on its way."""


@dataclass(frozen=True)
class Checkpoint:
    url: str
    state: State

    @classmethod
    def open(cls, where: str | os.PathLike[str]) -> Self:
        """A checkpoint's own folder, or a run's output, which stands for its latest."""
        url = as_url(where)
        url = next(reversed(_complete(url)), url)
        try:
            fields = json.loads(storage.read(f"{url}/{_STATE}"))
            if fields.get("format_version", 0) > FORMAT_VERSION:
                raise SgtError(f"A later sgt-ray wrote {url}. Upgrade.")
            return cls(url, State.model_validate(fields))
        except (FileNotFoundError, NotADirectoryError):
            raise SgtError(
                f"{url} is no checkpoint, nor a training run's output with one."
            ) from None
        except ValueError:
            raise _damaged(f"{url}/{_STATE}") from None

    @classmethod
    def latest(cls, output: str) -> Self | None:
        return cls.open(output) if _complete(output) else None

    def tokenizer(self) -> Tokenizer | None:
        fields = self.state.tokenizer
        return (
            Tokenizer(definition=storage.read(f"{self.url}/{TOKENIZER}"), **fields)
            if fields
            else None
        )

    def model(self, device: torch.device) -> Transformer:
        with torch.device("meta"):
            model = Transformer(self.state.shape)
        model.load_state_dict(self._tensors(_MODEL, device), assign=True)
        return model

    def restore(self, optimizer: torch.optim.Optimizer, model: Transformer) -> None:
        parameters = dict(model.named_parameters())
        for key, tensor in self._tensors(_OPTIMIZER, model.embedding.weight.device).items():
            name, _, moment = key.rpartition(".")
            optimizer.state[parameters[name]][moment] = tensor

    def _tensors(self, name: str, device: torch.device) -> dict[str, torch.Tensor]:
        url = f"{self.url}/{name}"
        try:
            if storage.is_local(url):
                return load_file(url, str(device))
            sha256 = self.state.checksums.get(name) or storage.sha256(storage.stat(url))
            with NodeCache(node_folder("checkpoints"), _CACHE_BYTES).fetched(url, sha256) as path:
                return load_file(path, str(device))
        except (SafetensorError, FileNotFoundError):
            raise _damaged(url) from None


def _damaged(url: str) -> SgtError:
    return SgtError(f"{url} is damaged. Remove its folder to go back to the checkpoint before it.")


def _complete(output: str) -> list[str]:
    names = storage.walk(f"{output}/checkpoints") if not os.path.isfile(output) else {}
    steps = (match[1] for name in names if (match := re.fullmatch(rf"(step_\d+)/{_STATE}", name)))
    return [f"{output}/checkpoints/{step}" for step in sorted(steps)]


def save(
    output: str,
    state: State,
    model: Transformer,
    optimizer: torch.optim.Optimizer,
    tokenizer: Tokenizer | None,
    keep: int,
) -> None:
    url = f"{output}/checkpoints/step_{state.step:08}"
    moments = {
        f"{name}.{moment}": tensor
        for name, parameter in model.named_parameters()
        for moment, tensor in optimizer.state.get(parameter, {}).items()
    }
    with _staging(output) as folder:
        try:
            save_file(model.state_dict(), folder / _MODEL)
            save_file(moments, folder / _OPTIMIZER)
        except SafetensorError as error:
            raise SgtError(f"Cannot write {url}: {error}. Earlier checkpoints are whole.") from None
        if tokenizer:
            (folder / TOKENIZER).write_bytes(tokenizer.definition)
        (_rename if storage.is_local(output) else _upload)(folder, url, state)
    for old in _complete(output)[:-keep]:
        storage.remove([f"{old}/{_STATE}"])
        storage.remove_folder(old)


@contextmanager
def _staging(output: str) -> Iterator[Path]:
    """Always the same folder, so that the next save clears what a killed one left."""
    parent = output if storage.is_local(output) else node_folder(quote(output, safe=""))
    folder = Path(parent, ".partial")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _rename(folder: Path, url: str, state: State) -> None:
    (folder / _STATE).write_text(state.model_dump_json(indent=1), "utf-8")
    for file in folder.iterdir():
        with file.open("rb") as stream:
            os.fsync(stream)
    shutil.rmtree(url, ignore_errors=True)  # What is left of one without a state.json.
    Path(url).parent.mkdir(exist_ok=True)
    folder.rename(url)


def _upload(folder: Path, url: str, state: State) -> None:
    checksums = {}
    for name, file in storage.walk(str(folder)).items():
        checksums[name] = storage.sha256(file)
        storage.copy(file, f"{url}/{name}")
    sealed = state.model_copy(update={"checksums": checksums})
    storage.write(f"{url}/{_STATE}", sealed.model_dump_json(indent=1).encode())

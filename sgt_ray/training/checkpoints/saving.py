"""Writing a checkpoint, so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file

from sgt_ray import storage
from sgt_ray.blocks.manifest import TOKENIZER
from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.storage.node_cache import node_folder
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.checkpoints import history
from sgt_ray.training.checkpoints.checkpoint import MODEL, OPTIMIZER, shard_names
from sgt_ray.training.checkpoints.history import LIST, STATE
from sgt_ray.training.checkpoints.state import State
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.distributed.ranks import from_each_rank, is_sharded, own_rows, rank_and_world

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]


class Saver:
    """Under ddp, rank 0 writes while the run waits.

    Under fsdp, each rank copies its share to the CPU, and a thread writes it while the run goes on.
    """

    def __init__(
        self, config: TrainConfig, tokenizer: Tokenizer | None, spared: Collection[int]
    ) -> None:
        self._config, self._tokenizer, self._spared = config, tokenizer, spared
        self._rank, world = rank_and_world()
        self._in_background = config.parallel == "fsdp"
        self._shards = world if self._in_background else 1
        # The threads need a group of their own, or their messages would mix with the gradients.
        self._group = dist.new_group(backend="gloo") if self._shards > 1 else None
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._is_local = storage.is_local(config.output)
        # Always the same folder, so that the next save clears what a killed one left.
        self._staging = Path(config.output, ".sgt-partial")
        if not self._is_local:
            self._staging = node_folder(quote(config.output, safe="")) / f".partial-{self._rank}"

    def save(self, state: State, weights: Tensors, moments: Tensors) -> None:
        """Every rank calls it."""
        self.wait()
        if self._rank >= self._shards:
            return
        files = {MODEL: self._share(weights), OPTIMIZER: self._share(moments)}
        if self._in_background:
            self._pending = self._thread.submit(self._write, state, files)
        else:
            self._write(state, files)

    def wait(self) -> None:
        """Until the last checkpoint is written. Raises what kept it from that."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _share(self, tensors: Tensors) -> Tensors:
        own = {k: own_rows(t) for k, t in tensors.items() if is_sharded(t) or not self._rank}
        if self._in_background:
            own = {key: tensor.to("cpu", copy=True) for key, tensor in own.items()}
        return {key: tensor.contiguous() for key, tensor in own.items()}

    def _write(self, state: State, files: dict[str, Tensors]) -> None:
        url = history.url_of(self._config.output, state.step)
        owns_staging = not (self._rank and self._is_local)
        try:
            self._together(lambda: self._begin(state.step) if owns_staging else None)
            written = self._together(lambda: self._write_share(url, files))
            checksums = {name: sha256 for some in written for name, sha256 in some.items()}
            state = state.model_copy(update={"checksums": checksums, "shards": self._shards})
            self._together(lambda: None if self._rank else self._commit(state))
        finally:
            if owns_staging:
                shutil.rmtree(self._staging, ignore_errors=True)

    def _together(self, action: Callable[[], T]) -> list[T]:
        """Each writer's result. If one fails, all raise its error, and none is left waiting."""
        outcome: T | Exception
        try:
            with explaining_os_errors():
                outcome = action()
        except Exception as error:
            outcome = error
        results = []
        for one in from_each_rank(outcome, self._shards, self._group):
            if isinstance(one, Exception):
                raise one
            results.append(one)
        return results

    def _begin(self, step: int) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)
        if self._rank:
            return
        if not self._is_local:
            self._make_room(step)
        files = [MODEL, OPTIMIZER, *([TOKENIZER] if self._tokenizer else [])]
        names = [name for file in files for name in shard_names(file, self._shards)]
        (self._staging / LIST).write_text("".join(f"{name}\n" for name in [*names, STATE]))
        self._secure(self._staging / LIST, history.url_of(self._config.output, step))

    def _make_room(self, step: int) -> None:
        """There may be a damaged or unfinished checkpoint of the same step."""
        history.refuse_others_files(self._config.output, range(step, step + 1))
        history.remove(self._config.output, step)

    def _write_share(self, url: str, files: dict[str, Tensors]) -> dict[str, str]:
        """Gives the files' checksums."""
        paths = []
        for name, tensors in files.items():
            paths.append(self._staging / shard_names(name, self._shards)[self._rank])
            try:
                save_file(tensors, paths[-1])
            except SafetensorError as error:
                raise SgtError(
                    f"Cannot write {url}: {error}. Earlier checkpoints are whole."
                ) from None
            # Their library lets only the owner read the file. The folder has the umask's mode.
            with suppress(OSError):  # Some network disks have no modes.
                paths[-1].chmod(self._staging.stat().st_mode & 0o666)
        if self._tokenizer and not self._rank:
            paths.append(self._staging / TOKENIZER)
            paths[-1].write_bytes(self._tokenizer.definition)
        for path in paths:
            self._secure(path, url)
        return {path.name: storage.sha256(storage.stat(str(path))) for path in paths}

    def _secure(self, path: Path, url: str) -> None:
        if self._is_local:
            with path.open("rb") as stream:
                os.fsync(stream)
        else:
            storage.copy(storage.stat(str(path)), f"{url}/{path.name}")

    def _commit(self, state: State) -> None:
        url = history.url_of(self._config.output, state.step)
        (self._staging / STATE).write_bytes(state.to_bytes())
        self._secure(self._staging / STATE, url)
        if self._is_local:
            self._make_room(state.step)
            self._move_to(Path(url))
        history.prune(self._config.output, self._config.keep_checkpoints, self._spared)

    def _move_to(self, folder: Path) -> None:
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            self._staging.rename(folder)
            return
        # It holds files of the user's. So ours arrive one by one, in the order that S3 gets them.
        for path in sorted(
            self._staging.iterdir(), key=lambda p: (p.name != LIST, p.name == STATE)
        ):
            shutil.move(path, folder / path.name)

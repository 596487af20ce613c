"""Writing a checkpoint in the background, so that it appears whole or not at all."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from sgt_ray import storage
from sgt_ray.blocks.manifest import TOKENIZER
from sgt_ray.errors import explaining_os_errors
from sgt_ray.storage.parallel import CONNECTIONS, started
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.checkpoints import history
from sgt_ray.training.checkpoints.checkpoint import MODEL, OPTIMIZER, tensor_shard_names
from sgt_ray.training.checkpoints.history import LIST, STATE
from sgt_ray.training.checkpoints.state import State
from sgt_ray.training.checkpoints.tensor_file import pieces_of
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.distributed.ranks import from_each_rank, rank_and_world, share_of

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]
Pieces = Sequence[bytes | memoryview]


class Saver:
    """A saver writes a run's checkpoints in the background, each rank its share of the tensors.

    On a disk the files grow in a staging folder, which is renamed. To S3 they go straight from
    memory, and state.json last.
    """

    def __init__(
        self,
        config: TrainConfig,
        tokenizer: Tokenizer | None,
        spared: Collection[int],
        before_commit: Callable[[], None],
    ) -> None:
        """Rank 0's thread calls `before_commit`, to store what must be there with a checkpoint."""
        self._config, self._tokenizer, self._spared = config, tokenizer, spared
        self._before_commit = before_commit
        self._rank, self._world = rank_and_world()
        self._pending: Future[None] | None = None
        self._is_local = storage.is_local(config.output)
        # Always the same folder, so that the next save clears what a killed one left.
        self._staging = Path(config.output, ".sgt-partial")

    def save(self, state: State, weights: Tensors, moments: Tensors) -> None:
        """Copy the tensors to host memory, and start a thread that writes them.

        Every rank calls it.

        It first waits for the checkpoint before, if that is still under way.
        """
        self.wait()
        files: dict[str, Pieces] = {}
        for name, tensors in {MODEL: weights, OPTIMIZER: moments}.items():
            shares = {key: share_of(tensor) for key, tensor in tensors.items()}
            copies = {key: _on_host(rows) for key, rows in shares.items() if rows is not None}
            files[tensor_shard_names(name, self._world)[self._rank]] = pieces_of(copies)
        if self._tokenizer and not self._rank:
            files[TOKENIZER] = [self._tokenizer.definition]
        self._pending = started(partial(self._write, state, files))

    @property
    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Wait until the last checkpoint is written, and raise whatever kept it from that."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, state: State, files: dict[str, Pieces]) -> None:
        url = history.url_of(self._config.output, state.step)
        folder = str(self._staging) if self._is_local else url
        try:
            self._together(lambda: None if self._rank else self._begin(folder, state.step))
            written = self._together(lambda: _write_files(folder, files))
            checksums = {name: sha256 for some in written for name, sha256 in some.items()}
            state = state.model_copy(update={"checksums": checksums, "tensor_shards": self._world})
            self._together(lambda: None if self._rank else self._commit(folder, state))
        finally:
            files.clear()
            if self._is_local and not self._rank:
                shutil.rmtree(self._staging, ignore_errors=True)

    def _together(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank, and give the results. If one fails, all raise its error."""
        outcome: T | Exception
        try:
            with explaining_os_errors():
                outcome = action()
        except Exception as error:
            outcome = error
        results = []
        for one in from_each_rank(outcome, self._world, in_background=True):
            if isinstance(one, Exception):
                raise one
            results.append(one)
        return results

    def _begin(self, folder: str, step: int) -> None:
        """Clear the folder, and write the list of the files that are to come."""
        if self._is_local:
            shutil.rmtree(self._staging, ignore_errors=True)
        else:
            self._make_room(step)
        files = [MODEL, OPTIMIZER, *([TOKENIZER] if self._tokenizer else [])]
        names = [name for file in files for name in tensor_shard_names(file, self._world)]
        listed = "".join(f"{name}\n" for name in [*names, STATE])
        storage.write(f"{folder}/{LIST}", listed.encode(), durable=True)

    def _make_room(self, step: int) -> None:
        """Remove any damaged or unfinished checkpoint of the same step."""
        history.refuse_others_files(self._config.output, range(step, step + 1))
        history.remove(self._config.output, step)

    def _commit(self, folder: str, state: State) -> None:
        """Write state.json, which completes the checkpoint, and prune the older ones."""
        self._before_commit()
        storage.write(f"{folder}/{STATE}", state.to_bytes(), durable=True)
        if self._is_local:
            self._make_room(state.step)
            self._move_to(Path(history.url_of(self._config.output, state.step)))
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


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _write_files(folder: str, files: dict[str, Pieces]) -> dict[str, str]:
    """Write the files side by side, and give their checksums."""
    writes = {
        name: started(partial(_write_file, f"{folder}/{name}", files[name])) for name in files
    }
    wait(writes.values())  # After a failure too, or one would write into a folder that is cleared.
    return {name: write.result() for name, write in writes.items()}


def _write_file(url: str, pieces: Pieces) -> str:
    digest, size = hashlib.sha256(), sum(map(len, pieces))
    with storage.create(url, durable=True, size=size, connections=CONNECTIONS) as stream:
        for piece in pieces:
            digest.update(piece)
            stream.write(piece)
    return digest.hexdigest()

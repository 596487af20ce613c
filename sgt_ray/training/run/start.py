"""Where a run starts: from its own checkpoint, another run's, a published model, or nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from sgt_ray import storage
from sgt_ray.allow import Refusal
from sgt_ray.errors import SgtError
from sgt_ray.storage.retry import briefly
from sgt_ray.training.checkpoints import latest
from sgt_ray.training.checkpoints.checkpoint import (
    FOR_RESUMING,
    FOR_WEIGHTS,
    WITHOUT_TENSORS,
    Checkpoint,
)
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.models.pretrained import Pretrained


@dataclass(frozen=True)
class Start:
    """A start is what a run takes over before its first step: a checkpoint, weights, or nothing."""

    own: latest.Latest
    """The newest sound checkpoint in the run's own output, and the damaged ones after it."""
    checkpoint: Checkpoint | None
    """The checkpoint that is resumed, or else `branch_from`.

    It gives the optimizer and the step.
    """
    weights: Checkpoint | Pretrained | None
    """Where the weights come from: `checkpoint`, or else `init_from`. None for random ones."""
    notes: list[str]

    @classmethod
    def find(cls, config: TrainConfig, world: int, check_tensors: bool) -> Self:
        """Look in the output first, then at `branch_from`, and then at `init_from`."""
        files: Sequence[str] = FOR_RESUMING if check_tensors else WITHOUT_TENSORS
        own = latest.newest_sound(config.output, files, world)
        notes = list(own.faults.values())
        if resumed := own.checkpoint:
            return cls(own, resumed, resumed, [*notes, f"Resuming from {resumed.url}"])
        if config.branch_from:
            parent, faults = latest.open_final(config.branch_from, files, world)
            return cls(own, parent, parent, [*notes, *faults, f"Branching from {parent.url}"])
        if notes:
            notes.append("Starting from step 0")
        if not config.init_from:
            return cls(own, None, None, notes)
        weights, faults = find_origin(
            config.init_from, FOR_WEIGHTS if check_tensors else files, world
        )
        return cls(own, None, weights, notes + faults)

    @property
    def resumed(self) -> Checkpoint | None:
        return self.own.checkpoint

    @property
    def is_branch(self) -> bool:
        return bool(self.checkpoint and not self.resumed)

    @property
    def step(self) -> int:
        return self.checkpoint.state.step if self.checkpoint else 0

    def origin(self) -> str | None:
        """Give the digest of the weights that the run's first step started from, if it had any."""
        if self.resumed:
            return self.resumed.state.origin
        return self.weights.digest() if self.weights else None


def find_origin(
    name: str, files: Sequence[str] = WITHOUT_TENSORS, world: int = 1
) -> tuple[Checkpoint | Pretrained, list[str]]:
    """Open what `init_from` names, and list the damaged checkpoints that were passed over."""
    if pretrained := Pretrained.find(name):
        return pretrained, []
    return latest.open_final(name, files, world)


def changed_origin(config: TrainConfig, last: Checkpoint) -> Iterator[Refusal]:
    """Refuse to call a run done whose base is now another model. One that is gone shows nothing."""
    key = "branch_from" if last.state.config.get("branch_from") else "init_from"
    name, now = getattr(config, key), None
    if not (name and last.state.origin) or (storage.is_local(name) and not os.path.isabs(name)):
        return
    with suppress(SgtError, OSError), briefly():
        now = (Pretrained.find(name) or Checkpoint.open(name)).digest()
    if now not in (None, last.state.origin):
        yield Refusal(
            None,
            f"{key}: {name} now holds other weights than {config.output} started from, and no step "
            "of that run is left.",
            "To train from the new ones, choose another `output`.",
        )

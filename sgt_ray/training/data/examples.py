"""What an objective reads, whether it comes from blocks or from a file of rows."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sgt_ray.blocks.manifest import Manifest


class Example(NamedTuple):
    """An example is the ids that become one row of a batch."""

    ids: np.ndarray
    is_target: np.ndarray | None = None
    """For fine-tuning: which of the ids belong to an answer."""
    sources: np.ndarray | None = None
    """For a val split: the number of the source behind each label."""
    starts: np.ndarray | None = None
    """Where several conversations are packed: which of the ids is the first of one."""


class StageSteps(NamedTuple):
    """This is a stage of the data, as a run meets it."""

    name: str
    fingerprint: str
    """Of its data, and that of the stages before it."""
    steps: range
    """Those that serve it for the first time."""


class Examples(Protocol):
    """A run's examples come in an order that depends only on the data, the config and the step."""

    stages: list[StageSteps]
    """Data without stages has one, which has no name."""
    manifest: Manifest | None
    sources: list[str]
    """The names of the val split's sources."""
    longest: int
    """The most ids in an example. Where several are packed together, each counts alone."""
    longest_trained: int
    """The same, without those that are held out."""

    def of_step(self, step: int) -> list[Example]:
        """This rank's examples. There is always one, though it may be empty."""

    def describe(self, step: int) -> str:
        """Where a step's examples are, for a person."""

    @property
    def held_out(self) -> Sequence[Example]:
        """The examples that all the ranks together validate on."""

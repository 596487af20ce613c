"""What a config comes to: its batches, its model's shape, and where it starts from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.checkpoints import choose
from sgt_ray.training.checkpoints.checkpoint import (
    FOR_PLANNING,
    FOR_RESUMING,
    FOR_WEIGHTS,
    Checkpoint,
)
from sgt_ray.training.checkpoints.state import State
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.distributed.ranks import from_each_rank
from sgt_ray.training.models import Shape
from sgt_ray.training.models.configured import shape_of
from sgt_ray.training.models.pretrained import Pretrained
from sgt_ray.training.objectives import Objective, make_objective
from sgt_ray.training.run import fitting, lineage
from sgt_ray.training.run.provenance import Provenance, Training
from sgt_ray.training.schedule import Schedule


@dataclass(frozen=True)
class Run:
    """A run is what a config comes to, once it has been checked against its data and its output."""

    config: TrainConfig
    objective: Objective
    shape: Shape
    """Before any ids that a chat template adds."""
    schedule: Schedule
    choice: choose.Choice
    """Among the output's own checkpoints."""
    start: Checkpoint | None
    """The checkpoint that is resumed, or else `branch_from`. It gives the optimizer and step."""
    weights: Checkpoint | Pretrained | None
    """That, or else `init_from`."""
    gains: list[tuple[int, int]]
    """See `StagedOrder`."""
    held_out: str | None
    earlier: Provenance
    """What the model was trained on before this run."""
    notes: list[str]
    """What to tell the user about the run's data, and where it starts."""

    @classmethod
    def prepare(
        cls, config: TrainConfig, rank: int = 0, world: int = 1, check_tensors: bool = True
    ) -> Self:
        """Refuses whatever does not fit together. It loads no weights, and writes nothing.

        Without `check_tensors` it reads only small files, so it may choose too new a checkpoint.
        """
        choice, start, weights, notes = _checkpoints(config, world, check_tensors)
        is_branch = bool(start and not choice.checkpoint)
        config = lineage.settled(config, start, is_branch) if start else config
        pretrained = weights.tokenizer() if weights else None
        objective, gains = _objective(config, pretrained, start, is_branch, rank, world)
        notes += objective.notes
        if weights:
            shape = weights.shape
            notes += fitting.check_data(config, weights, pretrained, objective)
        else:
            shape = shape_of(config, objective.vocab_size, objective.tokenizer)
        notes += fitting.check_shape(config, shape, objective, pretrained)

        schedule = Schedule.of(config, {stage.name: stage.steps for stage in objective.stages})
        if start:
            notes += lineage.changes(config, start, objective, schedule)
        if start and is_branch and start.state.step >= schedule.steps:
            raise SgtError(
                f"{start.url} has done {start.state.step:,} steps, and the branch would end at "
                f"{schedule.steps:,}. Raise `steps`, add a stage, or name an earlier checkpoint."
            )
        if isinstance(weights, Checkpoint) and not choice.checkpoint:
            notes += lineage.leak_warnings(config, weights, objective, goes_on=bool(start))
        notes += schedule.notes
        held_out = lineage.held_out(weights, objective, goes_on=bool(start))
        earlier = _earlier(weights, goes_on=bool(start))
        return cls(
            config,
            objective,
            shape,
            schedule,
            choice,
            start,
            weights,
            gains,
            held_out,
            earlier,
            notes,
        )

    @property
    def resumed(self) -> Checkpoint | None:
        return self.choice.checkpoint

    @property
    def first_step(self) -> int:
        return self.start.state.step if self.start else 0

    @property
    def steps(self) -> int:
        return self.schedule.steps

    @property
    def forks(self) -> set[int]:
        """The steps after which another ending could start. Their checkpoints are kept."""
        steps = {stage.steps.start for stage in self.objective.stages}
        return (steps | {self.schedule.decay_from or 0}) - {0}

    @property
    def is_finished(self) -> bool:
        return bool(self.resumed) and self.first_step >= self.steps

    @property
    def why_finished(self) -> str:
        left = [
            stage.name for stage in self.objective.stages[1:] if stage.steps.start >= self.steps
        ]
        advice = (
            f" To train on the stage {left[0]!r}, raise `steps` or leave it out." if left else ""
        )
        return f"All {self.steps:,} steps are done already.{advice}"

    def state(self, step: int, shape: Shape, metrics: dict[str, float]) -> State:
        objective, tokenizer = self.objective, self.objective.tokenizer
        keys = ["name", "eos_id", "vocab_size"]
        keys += ["document_bos_id"] if tokenizer and tokenizer.opening else []
        keys += ["config"] if tokenizer and tokenizer.config else []
        stages = [stage.steps for stage in objective.stages]
        return State(
            step=step,
            shape=shape,
            config=self.config.public(),
            data_fingerprint=objective.fingerprint,
            stage_fingerprints=[stage.fingerprint for stage in objective.stages],
            gains=self.gains,
            held_out=self.held_out,
            longest_seq_len=self.weights.state.context
            if isinstance(self.weights, Checkpoint)
            else 0,
            schedule=self.schedule,
            provenance=self.earlier.then(
                Training.of(self.config, step, objective.examples.manifest, stages)
            ),
            tokenizer={key: getattr(tokenizer, key) for key in keys} if tokenizer else None,
            metrics=metrics,
        )


def _objective(
    config: TrainConfig,
    pretrained: Tokenizer | None,
    start: Checkpoint | None,
    is_branch: bool,
    rank: int,
    world: int,
) -> tuple[Objective, list[tuple[int, int]]]:
    """And its gains. Only an objective shows a new one, which then changes its order."""
    known = start.state.gains if start else []
    objective = make_objective(config, pretrained, rank, world, known)
    gains = lineage.gains_after(config, start, objective, is_branch) if start else known
    if gains != known:
        objective = make_objective(config, pretrained, rank, world, gains)
    if len(set(from_each_rank(objective.fingerprint, world))) > 1:
        raise SgtError(
            f"The workers see different data at {config.data_name}. If it was being built again, "
            "run the same command when that is done."
        )
    return objective, gains


def _earlier(weights: Checkpoint | Pretrained | None, goes_on: bool) -> Provenance:
    if not isinstance(weights, Checkpoint):
        return Provenance(base_model=weights.name if weights else None)
    known = lineage.provenance(weights)
    return known.before_the_last_run() if goes_on else known


def _checkpoints(
    config: TrainConfig, world: int, check_tensors: bool
) -> tuple[choose.Choice, Checkpoint | None, Checkpoint | Pretrained | None, list[str]]:
    """A `Run`'s `choice`, `start` and `weights`, and what to say of them."""
    files: Sequence[str] = FOR_RESUMING if check_tensors else FOR_PLANNING
    choice = choose.newest_sound(config.output, files, world)
    notes = list(choice.faults.values())
    if resumed := choice.checkpoint:
        return choice, resumed, resumed, [*notes, f"Resuming from {resumed.url}"]
    if config.branch_from:
        start, faults = choose.named(config.branch_from, files, world)
        return choice, start, start, [*notes, *faults, f"Branching from {start.url}"]
    notes += ["Starting from step 0"] if notes else []
    if not config.init_from:
        return choice, None, None, notes
    weights, faults = find_origin(config.init_from, FOR_WEIGHTS if check_tensors else files, world)
    return choice, None, weights, notes + faults


def find_origin(
    name: str, files: Sequence[str] = FOR_PLANNING, world: int = 1
) -> tuple[Checkpoint | Pretrained, list[str]]:
    """Open what `init_from` names, and list the damaged checkpoints that were passed over."""
    if pretrained := Pretrained.find(name):
        return pretrained, []
    return choose.named(name, files, world)

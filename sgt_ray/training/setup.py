"""What a config comes to: its batches, its model's shape, and where it starts from."""

from dataclasses import dataclass
from typing import Self

import torch

from sgt_ray.errors import SgtError, redact
from sgt_ray.training import choose
from sgt_ray.training.checkpoint import FOR_PLANNING, FOR_RESUMING, FOR_WEIGHTS, Checkpoint, State
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.data.objectives import Objective, make_objective
from sgt_ray.training.models.sgt import Shape, Transformer
from sgt_ray.training.step import from_each_rank


def shape_of(config: TrainConfig, vocab_size: int) -> Shape:
    assert config.model
    sizes = config.model.model_dump()
    sizes["feed_forward"] = config.model.feed_forward or 4 * config.model.width
    return Shape(vocab_size, causal=config.objective != "mlm", **sizes)


@dataclass(frozen=True)
class Run:
    config: TrainConfig
    objective: Objective
    shape: Shape
    choice: choose.Choice
    """Among the output's own checkpoints."""
    weights: Checkpoint | None
    """The checkpoint that is resumed, or else `init_from`."""
    notes: list[str]
    """What to tell the user about where the run starts."""

    @classmethod
    def prepare(
        cls, config: TrainConfig, rank: int = 0, world: int = 1, check_tensors: bool = True
    ) -> Self:
        """Refuses whatever does not fit together. It loads no weights, and writes nothing.

        Without `check_tensors` it reads only small files, so it may choose too new a checkpoint.
        """
        files = FOR_RESUMING if check_tensors else FOR_PLANNING
        choice = choose.newest_sound(config.output, files, world)
        weights = resumed = choice.checkpoint
        notes = list(choice.faults.values())
        if resumed or notes:
            notes.append(f"Resuming from {resumed.url}" if resumed else "Starting from step 0")
        if config.init_from and not resumed:
            needed = FOR_WEIGHTS if check_tensors else FOR_PLANNING
            weights, about_weights = choose.named(config.init_from, needed, world)
            notes += about_weights
        if resumed:
            _refuse_other_settings(config, resumed)
        pretrained = weights.tokenizer() if weights else None
        objective = make_objective(config, pretrained, rank, world)
        if len(set(from_each_rank(objective.fingerprint, world))) > 1:
            raise SgtError(
                f"The workers see different data at {config.data}. If it was being built again, "
                "run the same command when that is done."
            )
        if resumed and resumed.state.data_fingerprint != objective.fingerprint:
            raise SgtError(
                f"{config.output} was trained on other data than {config.data} now holds. Restore "
                "that data, or choose a new `output` with `init_from` set to this one."
            )
        if not weights:
            shape = shape_of(config, objective.vocab_size)
            return cls(config, objective, shape, choice, None, notes)
        shape = weights.state.shape
        if shape.causal == (config.objective == "mlm"):
            kind = "a causal" if shape.causal else "a masked"
            raise SgtError(f"{weights.url} is {kind} LM, which {config.objective} cannot continue.")
        if shape.vocab_size != objective.vocab_size or (
            pretrained and objective.tokenizer and pretrained.sha256 != objective.tokenizer.sha256
        ):
            raise SgtError(f"{weights.url} has another tokenizer than {config.data}.")
        if pretrained and objective.tokenizer and pretrained.opening != objective.tokenizer.opening:
            notes.append(
                f"Warning: {weights.url} was trained with another `bos_token` than {config.data} "
                "has. The model, and its later prompts, will follow the data."
            )
        return cls(config, objective, shape, choice, weights, notes)

    @property
    def resumed(self) -> Checkpoint | None:
        return self.choice.checkpoint

    @property
    def first_step(self) -> int:
        return self.resumed.state.step if self.resumed else 0

    @property
    def steps(self) -> int:
        return self.objective.steps_per_epoch if self.config.steps is None else self.config.steps

    @property
    def warmup_steps(self) -> int:
        given = self.config.warmup_steps
        return min(self.steps // 10, 100) if given is None else given

    @property
    def is_finished(self) -> bool:
        return bool(self.resumed) and self.first_step >= self.steps

    def model(self, device: torch.device) -> Transformer:
        if self.weights:
            return self.weights.model(device)
        torch.manual_seed(self.config.seed)
        with device:
            return Transformer(self.shape)

    def state(self, step: int, metrics: dict[str, float]) -> State:
        tokenizer = self.objective.tokenizer
        keys = ["name", "eos_id", "vocab_size"]
        keys += ["document_bos_id"] if tokenizer and tokenizer.opening else []
        return State(
            step=step,
            shape=self.shape,
            config=self.config.model_dump(mode="json")
            | {
                key: redact(url)
                for key in ("data", "validation_data")
                if (url := getattr(self.config, key))
            },
            data_fingerprint=self.objective.fingerprint,
            tokenizer={key: getattr(tokenizer, key) for key in keys} if tokenizer else None,
            metrics=metrics,
        )


def _refuse_other_settings(config: TrainConfig, resumed: Checkpoint) -> None:
    before = TrainConfig.model_validate(resumed.state.config).fixed()
    for key, value in config.fixed().items():
        if before[key] != value:
            raise SgtError(
                f"{config.output} holds a run with {key}: {before[key]}, not {value}. "
                "Choose another `output`, or restore the setting to resume."
            )

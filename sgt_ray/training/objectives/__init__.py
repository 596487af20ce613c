"""What a run can learn. Each objective owns its batches, its loss and how its model is prompted."""

from collections.abc import Sequence

from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.chat.prompting import Prompting
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.objectives.masked import MaskedLM
from sgt_ray.training.objectives.next_token import NextToken
from sgt_ray.training.objectives.objective import Objective
from sgt_ray.training.objectives.sft import FineTuning

__all__ = ["Objective", "make_objective", "prompting_for"]

_OBJECTIVES: dict[str, type[Objective]] = {"clm": NextToken, "mlm": MaskedLM, "sft": FineTuning}


def make_objective(
    config: TrainConfig,
    base_tokenizer: Tokenizer | None,
    rank: int,
    world: int,
    added_stages: Sequence[tuple[int, int]] = (),
) -> Objective:
    """Open the config's data for its objective. `Objective.of` explains the arguments."""
    return _OBJECTIVES[config.objective].of(config, base_tokenizer, rank, world, added_stages)


def prompting_for(checkpoint: Checkpoint, system: str | None = None) -> Prompting:
    """Say how to prompt a checkpoint, by the objective that trained it."""
    return _OBJECTIVES[checkpoint.state.config["objective"]].prompting(checkpoint, system)

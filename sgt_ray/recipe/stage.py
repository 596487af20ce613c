"""The keys of an entry of the recipe's `stages`."""

from pydantic import Field, NonNegativeFloat, field_validator

from sgt_ray.config import Count, Settings
from sgt_ray.recipe.decides import ForBlocks, ForNeither


class Stage(Settings):
    """A stage is a stretch of the train split that has a mixture of its own."""

    name: ForNeither[str] = Field(min_length=1, examples=["anneal"])
    """The name by which reports and a run's `decay_from` call the stage."""
    tokens: ForBlocks[Count] = Field(gt=0, examples=["6B"])
    """The stage's size."""
    weights: ForBlocks[dict[str, NonNegativeFloat] | None] = Field(
        default=None, examples=[{"edu": 3, "code": 1}]
    )
    """The weight of each source in this stage. Those that it does not name get no tokens. By
    default the sources' own.
    """

    @field_validator("weights")
    @classmethod
    def _some_weight(cls, weights: dict[str, float] | None) -> dict[str, float] | None:
        if weights is not None and not any(weights.values()):
            raise ValueError("give at least one source a weight above 0")
        return weights

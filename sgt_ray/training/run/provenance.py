"""What a model was trained on. Each checkpoint records it, since the data may be gone by export."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from sgt_ray.blocks.manifest import Manifest
from sgt_ray.training.config import TrainConfig


class SourceShare(BaseModel):
    stage: str
    source: str
    share: float
    """Of its stage's tokens."""
    language: str | None
    license: str | None


class RunSummary(BaseModel):
    """One run."""

    objective: str
    data: str
    """The last part of its path."""
    steps: int
    planned_steps: int | None = None
    tokens: int | None
    """None for rows, which differ in length."""
    mixture: list[SourceShare]

    @classmethod
    def of(
        cls,
        config: TrainConfig,
        step: int,
        manifest: Manifest | None,
        stages: Sequence[range],
        planned_steps: int | None,
    ) -> Self:
        """`stages` has the steps of each. Those that the run has not reached are left out."""
        labels = manifest.recipe["sources"] if manifest else {}
        mixture = [
            SourceShare(
                stage=stage.name,
                source=name,
                share=source.used.tokens / stage.tokens,
                language=labels[name]["language"],
                license=labels[name]["license"],
            )
            for stage, steps in zip(
                manifest.stages_of("train") if manifest else (), stages, strict=False
            )
            if steps.start < step
            for name, source in stage.sources.items()
        ]
        return cls(
            objective=config.objective,
            data=config.data_name.rpartition("/")[2],
            steps=step,
            planned_steps=planned_steps,
            tokens=None if config.reads_rows else step * config.global_batch * config.seq_len,
            mixture=mixture,
        )


class Provenance(BaseModel):
    base_model: str | None = None
    """The transformers model that the first run started from."""
    runs: list[RunSummary] = []

    def then(self, run: RunSummary) -> Self:
        return self.model_copy(update={"runs": [*self.runs, run]})

    def before_the_last_run(self) -> Self:
        return self.model_copy(update={"runs": self.runs[:-1]})

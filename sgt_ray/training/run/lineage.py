"""What a checkpoint's model was trained on, in its own run and in those that it started from."""

from contextlib import suppress

from sgt_ray.blocks.manifest import Manifest, fingerprint
from sgt_ray.errors import SgtError
from sgt_ray.migrations.checkpoint_lineage import (
    recover_held_out,
    recover_provenance,
    recover_served_before,
)
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.checkpoints.state import ServedData
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.models.pretrained import Pretrained
from sgt_ray.training.objectives import Objective
from sgt_ray.training.run.provenance import Provenance
from sgt_ray.training.run.resume import shared_stages


def held_out(
    start: Checkpoint | Pretrained | None, objective: Objective, goes_on: bool
) -> str | None:
    """Give the id of a val split that the model is known not to have been trained on.

    `goes_on` says that the objective's data starts with all that the run has seen.
    """
    ours = objective.validation_id
    if not start:
        return ours
    if isinstance(start, Pretrained):  # Nothing says what it has seen.
        return None
    state = start.state
    if not ours:  # Fine-tuning on rows is no training on a build.
        return state.held_out if not objective.examples.sources else None
    if state.held_out == ours:
        return ours
    if state.config["init_from"]:
        return None
    if goes_on or shared_stages(state, objective) == len(state.stage_fingerprints):
        return ours
    return ours if recover_held_out(state, _find_build) == ours else None


def served(checkpoint: Checkpoint) -> list[ServedData]:
    """List the builds that the model was trained on, with its own run's last."""
    state, config = checkpoint.state, TrainConfig.model_validate(checkpoint.state.config)
    if config.reads_rows:
        return served_before(checkpoint)
    keys = config.model_dump(include={"data", "seq_len", "global_batch", "seed"})
    own = ServedData(
        **keys,
        stage_fingerprints=state.stage_fingerprints,
        added_stages=state.added_stages,
        steps=state.step,
    )
    return [*served_before(checkpoint), own]


def served_before(checkpoint: Checkpoint) -> list[ServedData]:
    """List the builds that the model was trained on before the checkpoint's own run."""
    recorded = checkpoint.state.served_before
    return recover_served_before(checkpoint, served) if recorded is None else recorded


def provenance(checkpoint: Checkpoint) -> Provenance:
    """Give the runs that led to the model, as its card lists them."""
    return checkpoint.state.provenance or Provenance(**recover_provenance(checkpoint, _find_build))


def _find_build(url: str, first_stage_fingerprint: str) -> Manifest | None:
    """Read a build's manifest, if its first stage is still the one with that fingerprint."""
    with suppress(SgtError):
        manifest = Manifest.read(url)
        first_stage = manifest.splits["train"].blocks[: manifest.stages_of("train")[0].blocks]
        if fingerprint(first_stage) == first_stage_fingerprint:
            return manifest
    return None

"""Recovers what a checkpoint of version 1 or 2 did not record about how its model was trained.

The run's base and its data may still be there to tell. Reading them takes time, so this is done
when the answer is asked for, and not as the checkpoint is opened.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sgt_ray.errors import SgtError, without_secrets
from sgt_ray.migrations.checkpoint import names_a_file_of_rows

if TYPE_CHECKING:
    from sgt_ray.blocks.manifest import Manifest
    from sgt_ray.training.checkpoints.checkpoint import Checkpoint
    from sgt_ray.training.checkpoints.state import ServedData, State

FindBuild = Callable[[str, str], "Manifest | None"]
"""Gives the manifest at a URL, if the build's first stage still has that fingerprint."""


def recover_served_before(
    checkpoint: "Checkpoint", served: Callable[["Checkpoint"], list["ServedData"]]
) -> list["ServedData"]:
    """Give what the run's base was `served`. Version 3 is the first to record it."""
    base = _base_of(checkpoint)
    return served(base) if base else []


def recover_held_out(state: "State", find_build: FindBuild) -> str | None:
    """Give the id of the val split that the run's data has, if the state is too old to name it."""
    if state.provenance:  # The two fields came together.
        return None
    manifest = find_build(state.config["data"], state.data_fingerprint)
    return manifest.validation_id if manifest else None


def recover_provenance(checkpoint: "Checkpoint", find_build: FindBuild) -> dict[str, Any]:
    """Give the fields of a checkpoint's `Provenance`, which version 1 may lack."""
    state, config = checkpoint.state, checkpoint.state.config
    if state.provenance:
        return state.provenance.model_dump()
    base = _base_of(checkpoint)
    before: dict[str, Any] = recover_provenance(base, find_build) if base else {"runs": []}
    manifest = find_build(config["data"], state.data_fingerprint)
    objective = config["objective"]
    reads_rows = objective == "sft" or (objective == "mlm" and names_a_file_of_rows(config))
    run = {
        "objective": objective,
        "data": without_secrets(config["data"]).rpartition("/")[2],
        "steps": state.step,
        "planned_steps": state.planned_steps,
        "tokens": None if reads_rows else state.step * config["global_batch"] * config["seq_len"],
        "mixture": _first_stage_mixture(manifest) if manifest and state.step else [],
    }
    return before | {"runs": [*before["runs"], run]}


def _first_stage_mixture(manifest: "Manifest") -> list[dict[str, Any]]:
    stage, labels = manifest.stages_of("train")[0], manifest.recipe["sources"]
    return [
        {
            "stage": stage.name,
            "source": name,
            "share": source.used.tokens / stage.tokens,
            "language": labels[name]["language"],
            "license": labels[name]["license"],
        }
        for name, source in stage.sources.items()
    ]


def _base_of(checkpoint: "Checkpoint") -> "Checkpoint | None":
    """Open the checkpoint that the run's `init_from` names, if it is still there."""
    name = checkpoint.state.config["init_from"]
    if name and not f"{checkpoint.url}/".startswith(f"{name}/"):
        with suppress(SgtError, OSError):
            return type(checkpoint).open(name)
    return None

"""How a run follows from a checkpoint: whether it can go on, and what the user should know."""

import json
from contextlib import suppress

from sgt_ray.blocks.manifest import Manifest, fingerprint
from sgt_ray.errors import SgtError
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.checkpoints.state import State
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.models.pretrained import Pretrained
from sgt_ray.training.objectives import Objective
from sgt_ray.training.run.provenance import Provenance, Training
from sgt_ray.training.schedule import Schedule


def settled(config: TrainConfig, start: Checkpoint, is_branch: bool) -> TrainConfig:
    """The config, which may leave its model to the checkpoint. Refuses one of another run."""
    before = TrainConfig.model_validate(start.state.config)
    if not (config.model or config.init_from):
        config = config.model_copy(update={"model": before.model, "init_from": before.init_from})
    old, new = before.fixed(), config.fixed()
    if str(before.init_from).endswith(f"/{config.init_from}"):  # Gone, it reads as a Hub id.
        new["init_from"] = old["init_from"]
    if config.branch_from and not is_branch:
        old["branch_from"], new["branch_from"] = before.branch_from, config.branch_from
    for key in (key for key in new if old[key] != new[key]):
        if is_branch:
            raise SgtError(
                f"{start.url} is of a run with {key}: {old[key]}, not {new[key]}. A branch must "
                "keep that. To take only the weights, use `init_from`."
            )
        raise SgtError(
            f"{config.output} holds a run with {key}: {old[key]}, not {new[key]}. "
            "Choose another `output`, or restore the setting to resume."
        )
    return config


def _fingerprints(state: State) -> list[str]:
    return state.stage_fingerprints or [state.data_fingerprint]


def _shared_stages(state: State, objective: Objective) -> int:
    return sum(stage.fingerprint in _fingerprints(state) for stage in objective.stages)


def gains_after(
    config: TrainConfig, start: Checkpoint, objective: Objective, is_branch: bool
) -> list[tuple[int, int]]:
    """For `StagedOrder`. Refuses data that does not start with what the run has been served."""
    state, shared = start.state, _shared_stages(start.state, objective)
    is_past = not shared or state.step > objective.stages[shared - 1].steps.stop
    if is_past and shared < len(_fingerprints(state)):
        if shared:
            last = dict(state.gains).get(shared, objective.stages[shared - 1].steps.stop)
            raise SgtError(
                f"{start.url} was trained on other data than {config.data_name} now holds, from "
                f"step {last + 1:,} on. Restore that data, or give a new `output` a "
                f"`branch_from` of step {last:,} or earlier."
            )
        advice = (
            "use `init_from`"
            if is_branch
            else "choose a new `output` with `init_from` set to this one"
        )
        raise SgtError(
            f"{start.url if is_branch else config.output} was trained on other data than "
            f"{config.data_name} now holds. Restore that data, or {advice}."
        )
    has_gained = shared < len(objective.stages)
    return [*state.gains, (shared, state.step)] if is_past and has_gained else state.gains


def changes(
    config: TrainConfig, start: Checkpoint, objective: Objective, schedule: Schedule
) -> list[str]:
    """What is not as it was at the checkpoint, and what that does to the learning rate."""
    state, shared = start.state, _shared_stages(start.state, objective)
    before = TrainConfig.model_validate(state.config)
    was = state.schedule or Schedule.of(before, {"": objective.stages[0].steps})
    old, new = before.public() | {"steps": was.steps}, config.public() | {"steps": schedule.steps}
    changed = [
        f"{key} {_shown(old[key])} -> {_shown(new[key])}"
        for key in new
        if old[key] != new[key] and key not in ("output", "branch_from")
    ]
    notes = [f"Changed since step {state.step:,}: {', '.join(changed)}."] if changed else []
    for stage in objective.stages[shared:]:
        steps = f"steps {stage.steps.start + 1:,} to {stage.steps.stop:,}"
        notes.append(f"The data has gained the stage {stage.name!r}, for {steps}.")
        if schedule.steps < stage.steps.stop:
            notes[-1] += f" `steps` ends the run at {schedule.steps:,}."
    if was != schedule and 0 < state.step < schedule.steps:
        last, first = was.rate(state.step - 1), schedule.rate(state.step)
        usual = was.rate(state.step) if state.step < was.steps else last
        jumps = schedule.kind == was.kind == "cosine" and first > 1.01 * usual
        notes.append(
            f"The learning rate goes from {last:.3g} at step {state.step:,} to {first:.3g} at the "
            f"next, and to {schedule.rate(schedule.steps - 1):.3g} at step {schedule.steps:,}."
        )
        if jumps and schedule.steps > was.steps:
            notes[-1] += (
                " A longer cosine makes it jump. `schedule: wsd` can be extended without that."
            )
    return notes


def _shown(value: object) -> str:
    if isinstance(value, bool | dict | list):
        return json.dumps(value).replace('"', "")  # As a config writes it.
    return "none" if value is None else f"{value:,}" if type(value) is int else str(value)


def held_out(
    start: Checkpoint | Pretrained | None, objective: Objective, goes_on: bool
) -> str | None:
    """For `State.held_out`. `goes_on` says that the data starts with all that the run has seen."""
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
    if goes_on or _shared_stages(state, objective) == len(_fingerprints(state)):
        return ours
    manifest = None if state.stage_fingerprints else _manifest_of(state)
    return ours if manifest and manifest.validation_id == ours else None


def leak_warnings(
    config: TrainConfig, start: Checkpoint, objective: Objective, goes_on: bool
) -> list[str]:
    if objective.validation_id in (None, held_out(start, objective, goes_on)):
        return []
    return [
        f"Warning: {start.url} may have been trained on the val split of {config.data_name}, so "
        "the validation loss may be too low. To rule that out, build with `validation_from` set to "
        "the data that it was trained on."
    ]


def provenance(checkpoint: Checkpoint) -> Provenance:
    """The first release did not record it, but the run's data may still be there."""
    if (state := checkpoint.state).provenance:
        return state.provenance
    config, before = TrainConfig.model_validate(state.config), Provenance()
    if config.init_from and not f"{checkpoint.url}/".startswith(f"{config.init_from}/"):
        with suppress(SgtError, OSError):
            before = provenance(Checkpoint.open(config.init_from))
    return before.then(Training.of(config, state.step, _manifest_of(state), [range(1)]))


def _manifest_of(state: State) -> Manifest | None:
    """Of the data of a checkpoint of the first release, if that is still as it was."""
    with suppress(SgtError):
        manifest = Manifest.read(state.config["data"])
        first_stage = manifest.splits["train"].blocks[: manifest.stages_of("train")[0].blocks]
        if fingerprint(first_stage) == state.data_fingerprint:
            return manifest
    return None

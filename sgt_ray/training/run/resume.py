"""Whether a run can go on from a checkpoint, and what to tell the user about the changes."""

import json
from collections.abc import Iterator, Sequence

from sgt_ray.allow import Refusal
from sgt_ray.errors import SgtError
from sgt_ray.migrations.checkpoint import schedule_of_version_1
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.checkpoints.state import Change, State
from sgt_ray.training.config import SCHEDULE_KEYS, STEP_KEYS, TrainConfig
from sgt_ray.training.objectives import Objective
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
    for key in new:
        if old[key] == new[key]:
            continue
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


def shared_stages(state: State, objective: Objective) -> int:
    return sum(stage.fingerprint in state.stage_fingerprints for stage in objective.stages)


def gains_after(
    config: TrainConfig, start: Checkpoint, objective: Objective, is_branch: bool
) -> list[tuple[int, int]]:
    """For `StagedOrder`. Refuses data that does not start with what the run has been served."""
    state, shared = start.state, shared_stages(start.state, objective)
    is_past = not shared or state.step > objective.stages[shared - 1].steps.stop
    if is_past and shared < len(state.stage_fingerprints):
        if shared:
            last = dict(state.gains).get(shared, objective.stages[shared - 1].steps.stop)
            raise SgtError(
                f"{start.url} was trained on other data than {config.data_name} now holds, from "
                f"step {last + 1:,} on. Restore that data, or give a new `output` a "
                f"`branch_from` of step {last:,} or earlier."
            )
        if config.objective == "sft":
            raise SgtError(
                f"{start.url} was trained on other ids than {config.data_name} now gives. The file "
                "has changed, or this release reads its rows more fully or encodes them otherwise, "
                "as its changelog says. Finish the run with the release that began it or, to go "
                f"on from those weights, choose a new `output` with `init_from: {start.url}`."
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
    if is_past and shared < len(objective.stages):
        return [*state.gains, (shared, state.step)]
    return state.gains


def schedule_of(start: Checkpoint, objective: Objective) -> Schedule:
    state, steps_per_epoch = start.state, len(objective.stages[0].steps)
    return state.schedule or Schedule(**schedule_of_version_1(state.config, steps_per_epoch))


def changes(
    config: TrainConfig, start: Checkpoint, was: Schedule, plan: Schedule, workers: int | None
) -> list[Change]:
    """The settings that are not as they were at the checkpoint."""
    state = start.state
    old = TrainConfig.model_validate(state.config).public() | {"steps": was.steps}
    new = config.public() | {"steps": plan.steps}
    if workers and state.workers:
        old["workers"], new["workers"] = state.workers, workers
    return [
        Change(step=state.step, key=key, old=old[key], new=new[key])
        for key in new
        if old[key] != new[key] and key not in ("output", "branch_from", "epochs")
    ]


def listed(changes: Sequence[Change]) -> str:
    return ", ".join(f"{one.key} {_shown(one.old)} -> {_shown(one.new)}" for one in changes)


def what_is_new(
    start: Checkpoint, objective: Objective, was: Schedule, plan: Schedule, changes: list[Change]
) -> list[str]:
    """Tell of the changes, of new stages, and of what they do to the learning rate."""
    done = start.state.step
    notes = [f"Changed since step {done:,}: {listed(changes)}."] if changes else []
    for stage in objective.stages[shared_stages(start.state, objective) :]:
        steps = f"steps {stage.steps.start + 1:,} to {stage.steps.stop:,}"
        notes.append(f"The data has gained the stage {stage.name!r}, for {steps}.")
    if was != plan and 0 < done < plan.steps:
        notes.append(
            f"The learning rate goes from {was.rate(done - 1):.3g} at step {done:,} to "
            f"{plan.rate(done):.3g} at the next, and to {plan.rate(plan.steps - 1):.3g} at step "
            f"{plan.steps:,}."
        )
    return notes


def late_changes(
    last: Checkpoint,
    was: Schedule,
    plan: Schedule,
    changes: Sequence[Change],
    gains: list[tuple[int, int]],
) -> Iterator[Refusal]:
    """Refuse the changes that would have given other weights, now that no step is left for them."""
    done = last.state.step
    keys = set(STEP_KEYS if done else ())
    if plan.steps < done or any(was.rate(step) != plan.rate(step) for step in range(done)):
        keys |= SCHEDULE_KEYS
    if late := [change for change in changes if change.key in keys]:
        yield Refusal(
            None,
            f"{last.url} has done {done:,} steps, so none is left for these changes: "
            f"{listed(late)}. Its weights are those of the old settings.",
            "Choose another `output`, or restore the settings.",
        )
    elif was.steps != done:
        yield Refusal(
            None,
            f"`steps: {done}` leaves nothing to do, and the run was to end at {was.steps:,}.",
            f"Restore `steps`. To use the run as it is, name its checkpoint: {last.url}",
        )
    if gains != last.state.gains:
        yield Refusal(
            None,
            f"`data` has gained a stage, on which a new run of {done:,} steps would train. "
            f"{last.url} spent those steps on another epoch.",
            "Raise `steps` or leave it out, or choose another `output`.",
        )


def _shown(value: object) -> str:
    if isinstance(value, bool | dict | list):
        return json.dumps(value).replace('"', "")  # As a config writes it.
    if value is None:
        return "none"
    return f"{value:,}" if isinstance(value, int) else str(value)

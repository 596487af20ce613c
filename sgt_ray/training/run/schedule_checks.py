"""Whether a schedule does what its keys say, and goes on smoothly from a checkpoint."""

from collections.abc import Iterator, Sequence

from sgt_ray.allow import Refusal
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.data.examples import StageSteps
from sgt_ray.training.schedule import Schedule

_JUMP = 0.05
"""A rate that differs by more than this share from the one before has jumped."""
_USUAL_FINAL_SHARE = TrainConfig.model_fields["final_learning_rate_share"].default


def refusals(
    config: TrainConfig, schedule: Schedule, stages: Sequence[StageSteps]
) -> Iterator[Refusal]:
    """Refuse a schedule that never does what its keys say, or that would repeat the stages."""
    if not schedule.steps:
        return
    for danger, mend in _unkept_promises(config, schedule):
        yield Refusal("incomplete_schedule", danger, mend)
    if len(stages) > 1 and schedule.steps > (end := stages[-1].steps.stop):
        yield Refusal(
            "repeated_stages",
            f"`steps` is {schedule.steps:,}, and the stages of {config.data_name} end at step "
            f"{end:,}. After {stages[-1].name!r} the run would start again with "
            f"{stages[0].name!r}.",
            "Leave `steps` out. To train for longer, build longer stages, with `max_epochs`.",
        )


def _unkept_promises(config: TrainConfig, schedule: Schedule) -> Iterator[tuple[str, str]]:
    """Yield each way in which the rate would not do what the keys say, with its remedy."""
    steps, warmup, decay_from = schedule.steps, schedule.warmup_steps, schedule.decay_from
    decays = schedule.kind == "cosine" or decay_from is not None
    if warmup > steps or (warmup == steps > 1 and decays):
        missed = "reach `learning_rate`" if warmup > steps else "decay"
        yield (
            f"The warm-up takes {warmup:,} steps and the run {steps:,}. It would never {missed}.",
            f"Raise `steps` or, in a new run, set `warmup_steps` to {steps // 10}, for example.",
        )
    if decay_from is None:
        if not decays and schedule.final_share not in (_USUAL_FINAL_SHARE, 1):
            yield (
                "Without `decay_from`, wsd never comes to its `final_learning_rate_share`.",
                "Set both keys or neither.",
            )
        return
    start = f"`decay_from: {config.decay_from}` starts the decay after step {decay_from:,}"
    if decay_from >= steps:
        yield (
            f"{start}, and the run ends at step {steps:,}. So the rate would never decay.",
            "Raise `steps` or leave it out, or change or remove `decay_from`.",
        )
    elif decay_from < warmup:
        yield (
            f"{start}, and the warm-up lasts until step {warmup:,}.",
            "Lower `warmup_steps`, or start the decay later.",
        )


def jump_refusals(
    old_schedule: Schedule, schedule: Schedule, start: Checkpoint
) -> Iterator[Refusal]:
    """Refuse a schedule with another rate at the checkpoint's step, but for a lower peak."""
    done = start.state.step
    if not 0 < done < schedule.steps:
        return
    last, instead = old_schedule.rate(done - 1), schedule.rate(done - 1)
    lowest = last * min(schedule.peak / old_schedule.peak, 1)
    is_in_the_past = (
        schedule.decay_from not in (None, old_schedule.decay_from)
        and (schedule.decay_from or 0) < done
    )
    if (1 - _JUMP) * lowest <= instead <= (1 + _JUMP) * last and not is_in_the_past:
        return
    cause = (
        f"`decay_from` is step {schedule.decay_from:,}, which is past. " if is_in_the_past else ""
    )
    ways = [f"to keep the schedule, restore its keys, with `steps: {old_schedule.steps}`"]
    if last and done >= old_schedule.warmup_steps:
        ways.append(
            f"to decay from the present rate, set `schedule: wsd`, `learning_rate: {last:.3g}` and "
            f"`decay_from: {done}`"
        )
    if old_schedule.decay_from and old_schedule.decay_from < done:
        fork = f"{start.url.rpartition('/')[0]}/step_{old_schedule.decay_from:08}"
        ways.append(f"to decay anew from the peak, give a new `output` `branch_from: {fork}`")
    ways.append(f"to warm up again, give a new `output` `init_from: {start.url}`")
    yield Refusal(
        "learning_rate_jump",
        cause + _what_would_change(old_schedule, schedule, done),
        f"These ways work: {'; '.join(ways)}.",
    )


def _what_would_change(old_schedule: Schedule, schedule: Schedule, done: int) -> str:
    """Name two rates that differ as they are shown. The next step's may be the same as the last."""
    last, instead, following = (
        f"{rate:.3g}"
        for rate in (old_schedule.rate(done - 1), schedule.rate(done - 1), schedule.rate(done))
    )
    if following != last:
        return (
            f"The learning rate would jump from {last} at step {done:,} to {following} at the next."
        )
    if instead != last:
        return (
            f"The new schedule has a learning rate of {instead} at step {done:,}, which the run "
            f"took at {last}."
        )
    return f"The steps up to {done:,} were taken without that decay."


def remarks(schedule: Schedule, stages: Sequence[StageSteps]) -> Iterator[str]:
    """Yield what a run's summary should say of its schedule."""
    if not schedule.steps:
        return
    for stage in stages[1:]:
        if schedule.steps < stage.steps.stop:
            where = "before" if schedule.steps <= stage.steps.start else "within"
            yield (
                f"`steps` ends the run {where} the stage {stage.name!r}. To train on all of it, "
                "raise `steps` or leave it out."
            )
    if schedule.steps > stages[-1].steps.stop:
        epochs = schedule.steps / sum(len(stage.steps) for stage in stages)
        yield f"The run reads its data {epochs:.3g} times."
    if schedule.kind == "wsd" and schedule.decay_from is None:
        yield "The learning rate does not decay in this run: `decay_from` is not set."

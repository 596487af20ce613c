"""Runs that gain a stage, branch, or change their schedule."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray import SgtError
from sgt_ray.blocks.order import Order, StagedOrder
from sgt_ray.training import train
from sgt_ray.training.checkpoints import history
from sgt_ray.training.run.setup import Run
from sgt_ray.training.schedule import Schedule
from tests.helpers import ANNEAL, MAIN
from tests.training.helpers import assert_same_weights, run


def test_an_extended_run_and_a_branch_equal_a_run_that_had_both_stages(staged):
    assert "does not decay" in run(staged.config())[1]
    staged.build(stages=[MAIN, ANNEAL])
    extended = staged.config(decay_from="anneal")
    reports, notes = run(extended)
    assert "steps 12 -> 20, decay_from none -> anneal" in notes
    assert "gained the stage 'anneal', for steps 13 to 20" in notes
    assert "from 0.005 at step 12 to 0.00444 at the next, and to 0.0005 at step 20" in notes
    rates = [report["learning_rate"] for report in reports]
    assert rates == pytest.approx(torch.linspace(0.005, 0.0005, 9)[1:].tolist())

    whole = staged.config("whole", decay_from=12)
    train(whole, quiet=True)
    assert_same_weights(extended, whole)
    assert [entry.step for entry in history.entries(whole.output)] == [20, 12]

    staged.build(stages=[MAIN, ANNEAL | {"weights": {"a": 1}}], output="other")
    other = {"data": str(staged.folder / "other"), "decay_from": "anneal"}
    fork = f"{whole.output}/checkpoints/step_00000012"
    branch, fresh = (
        staged.config("branch", branch_from=fork, model=None, **other),
        staged.config("fresh", **other),
    )
    reports, notes = run(branch)
    assert reports[0]["step"] == 13 and "Branching from" in notes and "Warning" not in notes
    run(fresh)
    assert_same_weights(branch, fresh)
    assert run(branch)[0] == []

    with pytest.raises(SgtError, match=r"other data .* from step 13 on.*`branch_from` of step 12"):
        run(staged.config("late", branch_from=whole.output, **other))
    with pytest.raises(SgtError, match=r"seed: 0, not 1\. A branch must keep that"):
        run(staged.config("seeded", branch_from=fork, seed=1))
    with pytest.raises(SgtError, match="has done 20 steps, and the branch would end at 20"):
        run(staged.config("idle", branch_from=whole.output))


def test_a_run_that_was_in_its_second_epoch_gets_all_of_a_new_stage(staged):
    config = staged.config(steps=15)
    run(config)
    batches = [Run.prepare(config).objective.batch(step).inputs for step in range(15)]
    staged.build(stages=[MAIN, ANNEAL])
    with pytest.raises(SgtError, match=r"has gained a stage.*Raise `steps`"):
        run(config)
    assert "for steps 16 to 23" in run(staged.config(steps=18))[1]
    resumed = Run.prepare(staged.config())
    assert resumed.steps == 23 and history.added_stages(config.output) == [[1, 15]]
    assert all(map(torch.equal, batches, (resumed.objective.batch(n).inputs for n in range(15))))


@given(
    st.lists(st.integers(130, 900), min_size=2, max_size=4),
    st.integers(20, 500),
    st.integers(0, 60),
)
def test_stages_come_in_order_and_a_new_one_moves_no_earlier_batch(sizes, block_tokens, more):
    stages = {f"s{i}": size for i, size in enumerate(sizes)}
    before = StagedOrder(dict(list(stages.items())[:-1]), block_tokens, 4, 16, 0)
    done = before.steps_per_epoch + more
    after = StagedOrder(stages, block_tokens, 4, 16, 0, [(len(sizes) - 1, done)] * bool(more))
    batches = [tuple(after.starts(step).tolist()) for step in range(done + 60)]
    assert batches[:done] == [tuple(before.starts(step).tolist()) for step in range(done)]
    assert len(set(batches)) == len(batches)
    released = Order(sizes[0], block_tokens, 4, 16, 0)
    assert all(batches[step] == tuple(released.starts(step)) for step in after.steps[0])
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    for steps, (start, stop) in zip(after.steps, bounds, strict=True):
        served = [position for step in steps for position in batches[step]]
        assert len(set(served)) == len(served) == (stop - start - 1) // 64 * 16
        assert set(served) <= set(range(start, stop - 4, 4))
    assert after.steps[-1].start == done


def test_wsd_warms_up_holds_and_decays():
    rates = [Schedule("wsd", 2, 0.25, 2, 8, 5).rate(step) for step in range(8)]
    assert rates == [1, 2, 2, 2, 2, 1.5, 1, 0.5]
    assert Schedule("wsd", 2, 0.25, 2, 8).rate(7) == 2


def test_a_short_wsd_run_reaches_its_peak_and_decays(configure):
    short = {"schedule": "wsd", "steps": 8, "warmup_steps": None}
    assert Run.prepare(configure(**short, decay_from=4)).schedule.rate(7) == pytest.approx(0.0005)
    assert Run.prepare(configure(**short | {"steps": 5})).schedule.rate(1) == 0.005


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decay_from": "aneal"}, "has no stage 'aneal', only main, anneal"),
        ({"decay_from": 3, "schedule": "cosine"}, "goes with `schedule: wsd`"),
        ({"decay_from": -3}, "decay_from"),
        ({"branch_from": "run/checkpoints/step_00000005"}, "needs an `output` of its own"),
        ({"global_batch": 80}, "The stage 'anneal' has 2,100 tokens"),
        ({"workers": 2}, "train() runs in 1 process"),
    ],
)
def test_mistakes_are_named(staged, changes, message):
    staged.build(stages=[MAIN, ANNEAL])
    with pytest.raises(SgtError, match=re.escape(message)):
        train(staged.config(**changes))
    assert not Path(staged.folder, "run/checkpoints").exists()

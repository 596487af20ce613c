"""A schedule does what its keys say, and a resumed run's rate does not jump."""

import re

import pytest
import yaml

from sgt_ray import SgtError
from tests.helpers import ANNEAL, MAIN
from tests.training.helpers import run

COSINE = {"schedule": "cosine"}


def rates(config, **options):
    return [report["learning_rate"] for report in run(config, **options)[0]]


@pytest.mark.parametrize(
    ("before", "stop_at", "after"),
    [
        (COSINE, None, {}),  # The new stage stretches it.
        (COSINE, None, {"schedule": "wsd", "decay_from": "anneal"}),
        ({"decay_from": 6}, None, {"decay_from": "anneal"}),
        ({"decay_from": 6}, 10, {"decay_from": None}),
        ({}, None, {"decay_from": 4}),
        ({}, None, {"decay_from": 11, "final_learning_rate_share": 0.9}),
        ({}, None, {"warmup_steps": 18}),
        ({}, 10, {"learning_rate": 5}),
        ({}, 10, COSINE),
    ],
)
def test_a_jump_is_refused_and_the_ways_that_it_names_work(staged, before, stop_at, after):
    last = rates(staged.config(**before), stop_at=stop_at)[-1]
    staged.build(stages=[MAIN, ANNEAL])
    with pytest.raises(SgtError, match=r"would jump.*allow: \[learning_rate_jump\]") as refusal:
        run(staged.config(**before | after))
    ways = [
        yaml.safe_load("\n".join(re.findall(r"`(\w+: [^`]+)`", way)))
        for way in str(refusal.value).partition("To insist")[0].partition("work:")[2].split(";")
    ]
    keep, decay, *others = ways
    assert keep == {"steps": 12} and ("branch_from" in others[0]) == ("decay_from" in before)
    for number, way in enumerate(others):
        assert rates(staged.config(f"new{number}", model=None, **way))
    first, *_, final = rates(staged.config(**decay))
    assert 0.85 * last < first < last and final == pytest.approx(last / 10, rel=0.01)


def test_a_schedule_that_ends_at_the_same_rate_is_not_called_a_jump(configure):
    run(configure(steps=2, learning_rate=3e-4, warmup_steps=0))
    with pytest.raises(SgtError, match=r"rate of 0\.000165 at step 2, which the run took at 3e-05"):
        run(configure(steps=3, learning_rate=3e-4, warmup_steps=0))


def test_a_jump_can_be_insisted_on_and_is_told(configure):
    run(configure(steps=10))
    reports, notes = run(configure(steps=20, clip=2, allow="learning_rate_jump"))
    assert "steps 10 -> 20, clip 1.0 -> 2.0" in notes
    assert f"from 0.0005 at step 10 to {reports[0]['learning_rate']:.3g} at the next" in notes


def test_a_run_keeps_the_warm_up_that_it_began_with(configure):
    keys = {"warmup_steps": None, "checkpoint_every": 4, "log_every": 1}
    run(configure(steps=40, **keys), stop_at=4)
    assert rates(configure(steps=400, **keys), stop_at=5) == [0.005]


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"steps": 21}, "repeated_stages"),
        ({"steps": 100, "decay_from": "anneal"}, "repeated_stages"),
        ({"steps": 12, "decay_from": "anneal"}, "incomplete_schedule"),
        ({"decay_from": 20}, "incomplete_schedule"),
        ({"decay_from": 2, "warmup_steps": 5}, "incomplete_schedule"),
        ({"warmup_steps": 21}, "incomplete_schedule"),
        (COSINE | {"warmup_steps": 20}, "incomplete_schedule"),
        ({"final_learning_rate_share": 0}, "incomplete_schedule"),
    ],
)
def test_a_schedule_that_cannot_do_what_its_keys_say(staged, keys, name):
    staged.build(stages=[MAIN, ANNEAL])
    with pytest.raises(SgtError, match=rf"allow: \[{name}\]"):
        run(staged.config(**keys))
    assert not (staged.folder / "run/checkpoints").exists()
    run(staged.config(**keys, allow=name), stop_at=5)
    # A run that exists goes on as it was, as does one from before there were refusals.
    assert run(staged.config(**keys), stop_at=6)[0][0]["step"] == 6


def test_a_new_stage_does_not_lead_back_to_the_first(staged):
    run(staged.config(steps=40), stop_at=5)
    staged.build(stages=[MAIN, ANNEAL])
    with pytest.raises(SgtError, match="start again with 'main'"):
        run(staged.config(steps=40))


def test_the_summary_tells_of_data_that_is_left_out_or_repeated(staged):
    assert "reads its data 1.5 times" in run(staged.config("again", steps=18))[1]
    staged.build(stages=[MAIN, ANNEAL])
    assert "ends the run before the stage 'anneal'" in run(staged.config(steps=8))[1]
    assert "ends the run within the stage 'anneal'" in run(staged.config(steps=13))[1]

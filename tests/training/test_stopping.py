"""A run that is told to stop finishes its step, saves, and goes on as if it had not stopped."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from sgt_ray import SgtError
from sgt_ray.training import train
from sgt_ray.training.checkpoints import history
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.loss import CrossEntropy
from tests.helpers import ROOT
from tests.training.helpers import ON_LOOPBACK, assert_same_weights, logged, run


class Unhandled(Exception):
    """A signal has reached the handler that the program had before."""


@pytest.fixture(autouse=True)
def own_handlers():
    def handle(number, frame):
        raise Unhandled

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    assert all(signal.signal(number, one) is handle for number, one in before.items())


@pytest.fixture
def during_step(monkeypatch):
    """Has something happen in the middle of a step of the next run."""

    def arrange(step, action):
        calls, loss = iter(range(1, 999)), CrossEntropy.__call__

        def interrupted(*arguments):
            if next(calls) == step:
                monkeypatch.setattr(CrossEntropy, "__call__", loss)
                action()
            return loss(*arguments)

        monkeypatch.setattr(CrossEntropy, "__call__", interrupted)

    return arrange


@pytest.mark.parametrize(
    ("signals", "ending", "cause"),
    [
        ([signal.SIGTERM], SystemExit, "SIGTERM"),
        ([signal.SIGTERM, signal.SIGTERM], SystemExit, "SIGTERM"),
        ([signal.SIGINT], KeyboardInterrupt, "Ctrl-C"),
    ],
)
def test_a_signal_loses_no_step(configure, during_step, capsys, signals, ending, cause):
    calm, config = configure("calm", steps=16), configure(steps=16)
    run(calm)
    during_step(13, lambda: list(map(signal.raise_signal, signals)))
    with pytest.raises(ending):
        train(config)
    said = capsys.readouterr().err
    assert f"{cause} stopped the run after step 13 of 16" in said and "same command" in said
    assert run(config)[0][0]["step"] == 14
    assert_same_weights(config, calm)


def test_a_second_ctrl_c_quits_at_once(configure, during_step):
    during_step(13, lambda: list(map(signal.raise_signal, [signal.SIGINT] * 2)))
    with pytest.raises(KeyboardInterrupt):
        train(config := configure(), quiet=True)
    assert Checkpoint.open(config.output).state.step == 10


def test_a_signal_in_the_last_step_leaves_a_finished_run(configure, during_step):
    during_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(config := configure(steps=3), quiet=True)
    assert Checkpoint.open(config.output).state.is_final


def test_the_time_limit_counts_from_each_start_and_is_no_change_to_the_run(
    configure, during_step, monkeypatch, output
):
    def pass_hours(hours):
        clock = SimpleNamespace(time=lambda: time.time() + 3600 * hours)
        for module in ("config", "stopping"):
            monkeypatch.setattr(f"sgt_ray.training.{module}.time", clock)

    run(calm := configure("calm", steps=8))
    during_step(3, lambda: pass_hours(1.6))
    notes = run(configure(steps=8, output=output, time_limit="1h30m"))[1]
    assert "`time_limit` stopped the run after step 3 of 8" in notes
    during_step(2, lambda: pass_hours(24))
    assert run(configure(steps=8, output=output, time_limit="23h"))[0][-1]["step"] == 8
    assert_same_weights(output, calm)
    assert run(configure(steps=8, output=output, time_limit="1s"))[0] == []


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("23h", 82800), ("1h 30m", 5400), ("1.5d", 129600), ("90s", 90), ("2-00:10:00", 173400)],
)
def test_a_time_limit_is_read_as_people_write_it(configure, written, seconds):
    started, config = time.time(), configure(time_limit=written)
    assert started <= config.deadline() - seconds <= time.time()


@pytest.mark.parametrize("written", [23, "23", "0h", "-1h", "soon", "1h30", "23:00", "5ms"])
def test_a_time_limit_that_could_mean_several_things_is_refused(configure, written):
    with pytest.raises(SgtError, match="time_limit: must be a time with its unit"):
        configure(time_limit=written)


RANK = """
import os, signal, sys, time, datetime, torch.distributed as dist
from sgt_ray.training import train
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.distributed.ranks import wait_for_all

rank, calm, *stopped = sys.argv[1:]
dist.init_process_group("gloo", f"file://{calm}.group", rank=int(rank), world_size=2)
train(calm, quiet=True)
for config in stopped:
    for step, to in [(3, "0"), (10, "1"), (14, "01")]:
        def report(metrics):
            if metrics["step"] == step - 1 and rank in to:
                os.kill(os.getpid(), signal.SIGTERM)
        try:
            train(config, report=report, quiet=True)
        except SystemExit as end:
            print(end.code, Checkpoint.open(config.removesuffix(".yaml")).state.step)
    train(config, quiet=True)

# One rank's check of a checkpoint takes longer than the group's collectives wait.
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=4))
check = Checkpoint.check
Checkpoint.check = lambda *arguments: time.sleep(5) or check(*arguments)
train(calm, quiet=True)
dist.destroy_process_group()
"""


@pytest.mark.process
def test_two_ranks_stop_together_whichever_gets_sigterm_and_wait_out_a_slow_load(configure):
    keys = {"steps": 16, "log_every": 1, "validation_tokens": 64}
    configs = [configure("calm", **keys), configure("ddp", **keys)]
    configs.append(configure("fsdp", parallel="fsdp", **keys))
    paths = [f"{config.output}.yaml" for config in configs]
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    options["env"] = os.environ | ON_LOOPBACK
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, n, *paths], **options) for n in "01"]
    try:
        printed = [rank.communicate(timeout=300)[0].splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert printed == [["143 3", "143 10", "143 14"] * 2] * 2
    calm, ddp, fsdp = configs
    assert_same_weights(ddp, calm)
    assert_same_weights(fsdp, calm, atol=1e-4)
    assert [line["loss"] for line in logged(ddp)] == [line["loss"] for line in logged(calm)]
    assert [entry.step for entry in history.entries(ddp.output)] == [16, 14, 10]

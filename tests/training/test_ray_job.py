"""Training through Ray Train, on a real head."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from sgt_ray import SgtError
from sgt_ray.training import train
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.ray_job import _scaling
from tests.helpers import SGT, sgt, submit, wait_for


def final_loss(config):
    return Checkpoint.open(config.output).state.metrics["val_loss"]


def test_a_killed_worker_and_a_move_to_one_worker_end_at_the_undisturbed_loss(configure, head):
    settings = {"steps": 80, "micro_batch": 2, "learning_rate": 0.001, "keep_checkpoints": 99}
    calm, config = configure("calm", **settings), configure(workers=2, **settings)
    train(calm)
    command = [*SGT, "train", f"{config.output}.yaml", "--address", head.address, "--json"]
    driver = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_for(Path(config.output, "checkpoints/step_00000020").exists, driver)
    for process in psutil.Process(head.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                process.kill()
                break
    stdout, stderr = driver.communicate(timeout=200)
    assert "Restarting from" in stderr and "step 80/80" in stderr and "Traceback" not in stderr
    assert json.loads(stdout)["val_loss"] == pytest.approx(final_loss(calm), abs=1e-4)

    for path in sorted(Path(config.output, "checkpoints").iterdir())[6:]:
        (path / "state.json").unlink()
    job = submit(head, "jobs/train.py", f"{config.output}.yaml", "--set", "workers=1")
    assert job.returncode == 0 and "step_00000060" in job.stdout, job.stdout
    assert final_loss(config) == pytest.approx(final_loss(calm), abs=1e-4)


def test_a_workers_error_comes_back_as_a_message(configure, head, store, tmp_path):
    store.region = "ap-northeast-1"  # Ray Train must find it, though our variable says us-east-1.
    configure(learning_rate=1e30, warmup_steps=0, output=f"{store.root}/run")
    result = sgt("train", tmp_path / "run.yaml", "--address", head.address)
    assert result.returncode == 1 and "is not finite" in result.stderr
    assert "Traceback" not in result.stderr and "Restarting" not in result.stderr


@pytest.mark.process
def test_without_the_extra_the_command_says_how_to_install_it():
    program = (
        "import sys, sgt_ray.cli; sys.modules['torch'] = None; sgt_ray.cli.main(['train', 'x'])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1 and 'pip install ".[train]"' in result.stderr


@pytest.mark.parametrize(
    ("changes", "is_private", "message"),
    [
        ({"workers": 4}, True, r"needs 4 CPU.* has 2"),
        ({"device": "gpu"}, False, "set `device` and"),
    ],
)
def test_asking_for_more_than_there_is_does_not_hang(
    configure, monkeypatch, changes, is_private, message
):
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 2})
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 2}}])
    with pytest.raises(SgtError, match=message):
        _scaling(configure(**changes), None, is_private, print)

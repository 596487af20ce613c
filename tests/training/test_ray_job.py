"""Training through Ray Train: on a real head, and with a stand-in for its trainer."""

import json
import os
import queue
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from sgt_ray import SgtError
from sgt_ray.cluster import Connection, ray_internals
from sgt_ray.training import ray_job, train
from sgt_ray.training.checkpoints import history
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.ray_job import _scaling
from tests.helpers import ANNEAL, MAIN, SGT, submit, wait_for, write_rows
from tests.hub import TOKEN
from tests.training.helpers import CPU, assert_same_weights, logged, run

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def final_loss(config):
    return Checkpoint.open(config.output).state.metrics["val_loss"]


def test_a_killed_worker_sigterm_and_a_move_to_one_worker_end_at_the_undisturbed_loss(
    configure, head
):
    settings = {"steps": 80, "learning_rate": 0.0003, "validation_tokens": 256}
    settings |= {"log_every": 10, "checkpoint_every": 10}
    calm, config = configure("calm", **settings), configure(workers=2, **settings)
    train(calm)
    command = [*SGT, "train", f"{config.output}.yaml", "--address", head.address, "--json"]
    driver = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: history.entries(config.output), driver)
    for process in psutil.Process(head.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                process.kill()
                break
    assert any("Restarting from" in line for line in driver.stderr)
    assert any(line.startswith("step ") for line in driver.stderr)
    driver.terminate()
    stdout, stderr = driver.communicate(timeout=200)
    result = json.loads(stdout)
    assert (driver.returncode, result["stopped_by"]) == (143, "sigterm"), stderr
    assert result["step"] == logged(config)[-1]["step"] < 80 and "Traceback" not in stderr

    assert run(configure(**settings))[0][0]["step"] == result["step"] + 1
    assert final_loss(config) == pytest.approx(final_loss(calm), abs=1e-3)


def test_a_workers_error_comes_back_from_a_job_as_a_message(configure, head, store, tmp_path):
    store.region = "ap-northeast-1"  # Ray Train must find it, though our variable says us-east-1.
    configure(learning_rate=1e30, warmup_steps=0, output=f"{store.root}/run")
    keys = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    job = submit(head, "jobs/train.py", tmp_path / "run.yaml", variables=keys)
    assert job.returncode == 1 and "is not finite" in job.stdout
    assert "Traceback" not in job.stdout and "Restarting" not in job.stdout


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


def test_the_gpus_of_a_node_that_only_scores_are_not_counted(configure, monkeypatch):
    nodes = [{"CPU": 192, "GPU": 8}, {"GPU": 1}]
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": own} for own in nodes])
    assert _scaling(configure(device="auto"), None, False, print).num_workers == 8


@pytest.fixture
def drive(monkeypatch):
    """`sgt train`, with a trainer whose one worker is a thread. Gives the trainers' configs.

    Each of `starts` is called with the work in place of a start of the workers.
    """
    import ray.train.torch

    def drive(config, *starts):
        configs, coming = [], iter(starts)

        def trainer(work, scaling_config, run_config):
            configs.append(run_config)
            return SimpleNamespace(fit=lambda: next(coming, lambda work: work())(work))

        monkeypatch.setattr(ray.train.torch, "TorchTrainer", trainer)
        ray_job.train_on_ray(config, Connection(verbose=True))
        return configs

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 1}}])
    monkeypatch.setattr("ray.util.queue.Queue", lambda actor_options: queue.Queue())
    monkeypatch.setattr("ray.train.get_context", lambda: SimpleNamespace(get_world_rank=int))
    monkeypatch.setattr("ray.train.report", lambda metrics: None)
    monkeypatch.setattr("torch.set_num_threads", lambda threads: None)
    monkeypatch.setattr("sgt_ray.storage.retry.send_notes_to", lambda note: None)
    monkeypatch.setattr(ray.train.torch, "get_device", lambda: CPU)
    monkeypatch.setattr(ray_job, "_this_node", dict)
    monkeypatch.setattr(ray_internals, "get", lambda key: None)
    return drive


def test_a_restart_in_the_second_epoch_does_not_enter_a_stage_that_came_meanwhile(
    staged, drive, monkeypatch
):
    from ray.train import WorkerGroupError

    def die_at_step_16(metrics):
        if metrics["step"] == 16:
            raise WorkerGroupError("A worker died.", {0: RuntimeError()})

    def first_start(work):
        with monkeypatch.context() as patch:
            patch.setattr("ray.train.report", die_at_step_16)
            try:
                work()
            finally:
                staged.build(stages=[MAIN, ANNEAL])

    train(calm := staged.config("calm", steps=20), quiet=True)
    config = staged.config(steps=20)
    assert len(drive(config, first_start)) == 2
    assert_same_weights(config, calm)


def test_a_worker_that_dies_as_it_starts_is_told_of_and_counted(configure, drive, capsys):
    from ray.exceptions import ActorDiedError
    from ray.train import ControllerError
    from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError
    from ray.train.v2._internal.execution.failure_handling import DefaultFailurePolicy

    death = ControllerError(WorkerGroupStartupFailedError("The actor died."))

    def die(work):
        raise death

    [config, _] = drive(configure(steps=1), die)
    assert "A worker failed as it started. Restarting from step 0" in capsys.readouterr().err
    assert DefaultFailurePolicy(config.failure_config).make_decision(death).name == "RAISE"
    with pytest.raises(SgtError, match=r"(?s)failed 3 time.*The actor died"):
        drive(configure("never", max_restarts=2), *[die] * 9)
    death = ActorDiedError()
    with pytest.raises(SgtError, match="controller died"):
        drive(configure("headless"), die)


def test_workers_get_the_hubs_token_for_a_gated_template(configure, drive, hub, tmp_path):
    hub.add("team/gated", {"chat.jinja": TEMPLATE.encode()}, gated=True)
    train(base := configure("base", steps=1, seq_len=64), quiet=True)
    keys = {"objective": "sft", "model": None, "init_from": base.output, "steps": 1, "seq_len": 64}
    keys["data"] = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": "a"}] * 8)
    config = configure(sft={"chat_template": "hf://datasets/team/gated/chat.jinja"}, **keys)

    def on_another_node(work):
        del os.environ["HF_TOKEN"]
        work()

    drive(config, on_another_node)
    assert Checkpoint.open(config.output).state.is_final and os.environ["HF_TOKEN"] == TOKEN


@pytest.mark.ray
def test_a_private_ray_trains_to_s3_with_keys_that_a_program_gives(configure, store, tmp_path):
    """SIGTERM then goes to all its processes, as Slurm sends it."""
    keys = {"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummysecret"}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(
        f"[default]\ncredential_process = cat {tmp_path}/keys.json"
    )
    configure(output=f"{store.root}/run", steps=10**6, checkpoint_every=10**6)
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    driver = psutil.Popen([*SGT, "train", tmp_path / "run.yaml"], env=environment, **pipes)
    try:
        said = []
        assert any(said.append(line) or line.startswith("step ") for line in driver.stderr), said
        for process in [*driver.children(recursive=True), driver]:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        stdout, stderr = driver.communicate(timeout=200)
    finally:
        with suppress(psutil.NoSuchProcess):
            driver.kill()
    step = Checkpoint.open(f"{store.root}/run").state.step
    assert driver.returncode == 143 and f"stopped the run after step {step:,} of" in stdout, stderr

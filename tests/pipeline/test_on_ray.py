"""Real builds on a real Ray, with real deaths."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest

from sgt_ray import SgtError
from sgt_ray.cluster import Connection
from sgt_ray.pipeline.stages import Stages
from sgt_ray.progress import Progress
from tests.helpers import SGT, contents, mtimes, wait_for


@pytest.fixture
def clean(project, inline, monkeypatch):
    """The blocks of an undisturbed build without Ray. Each stage has many jobs."""
    for name in "ab":
        project.add(name, 2000, shards=30)
    project.settings.update(block_tokens=8000, validation_tokens=2000)
    project.build(output="clean", cache="clean-cache")
    monkeypatch.undo()
    project.recipe()
    return contents(project.folder / "clean")


def start(project, address, *options):
    command = [*SGT, "build", project.path, "--address", address, "--json", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def appears(project, pattern, process):
    wait_for(lambda: any(project.folder.glob(pattern)), process)


def test_the_driver_is_killed_in_each_stage(project, clean, head):
    finished = {}
    for pattern, how in [
        ("cache/tokens/*.index", signal.SIGKILL),
        ("cache/scratch/*/runs", signal.SIGKILL),
        ("out/*/block_*.npy", signal.SIGKILL),
        ("out/train/block_00020.npy", signal.SIGINT),
    ]:
        driver = start(project, head.address)
        appears(project, pattern, driver)
        driver.send_signal(how)
        _, stderr = driver.communicate()
        assert driver.returncode != 0 and "Traceback" not in stderr
        assert not (project.output / "manifest.json").exists()
        for done in ("cache/tokens/*.index", "out/*/block_*.npy"):
            finished = mtimes(project.folder, done) | finished

    result = json.loads(start(project, head.address, "--cpus", "1").communicate()[0])
    assert contents(project.output) == clean
    assert result["shards_tokenized"] == 0 and result["blocks_reused"] > 0
    assert finished.items() <= mtimes(project.folder).items()
    assert not list(project.folder.glob("cache/scratch/*")) + list(project.output.glob("*/.*"))


def test_workers_are_killed(project, clean, head):
    def kill_one(stage):
        for process in psutil.Process(head.pid).children(recursive=True):
            with suppress(psutil.Error):
                if stage in " ".join(process.cmdline()):
                    process.kill()
                    return True
        return False

    driver = start(project, head.address)
    appears(project, "cache/tokens/*.index", driver)
    wait_for(lambda: kill_one("(tokenize)"), driver)
    wait_for(lambda: kill_one("(assemble)"), driver)
    _, stderr = driver.communicate()
    assert driver.returncode == 0, stderr
    assert contents(project.output) == clean


def test_a_job_that_keeps_killing_its_worker_fails_by_name(head, tmp_path):
    def work(job):
        with open(tmp_path / job.name, "a") as log:
            log.write("x")
        if job.name == "poison.jsonl":
            os._exit(1)

    row = [SimpleNamespace(name="fine.jsonl"), SimpleNamespace(name="poison.jsonl")]
    with (
        ExitStack() as cleanup,
        pytest.raises(SgtError, match=r"poison.jsonl has killed .* 3 times"),
    ):
        stages = Stages(Connection(head.address), Progress(), cleanup)
        stages.connect()
        list(stages.run("tokenize", work, [row], actors=True))
    assert [(tmp_path / job.name).read_text() for job in row] == ["x", "xxx"]


def test_three_nodes_with_a_head_of_no_cpus_lose_one(project, clean):
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100 << 20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small})
    try:
        nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
        driver = start(project, cluster.address)
        appears(project, "cache/tokens/*.index", driver)
        cluster.remove_node(nodes[0], allow_graceful=False)
        _, stderr = driver.communicate(timeout=200)
    finally:
        cluster.shutdown()
    assert driver.returncode == 0, stderr
    assert contents(project.output) == clean

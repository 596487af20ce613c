"""A cluster whose workers come and go: real demands, put to Ray's real scheduler offline."""

import os
import signal
import subprocess
from collections import Counter

import pytest
import yaml

from tests.helpers import ROOT, SGT, appears, contents, run_inline, start_build, texts_of, wait_for

pytestmark = pytest.mark.ray

SMALL = {"object_store_memory": 100 << 20, "include_dashboard": False}
# What Ray would learn from EC2 about cluster.yaml's instance types.
INSTANCES = {
    "r6i.large": {"CPU": 2},
    "m6i.4xlarge": {"CPU": 16, "memory": 44 << 30},
    "g6.2xlarge": {"CPU": 8, "GPU": 1, "memory": 22 << 30},
    "p5.48xlarge": {"CPU": 192, "GPU": 8, "memory": 1433 << 30},
}


@pytest.fixture
def cluster():
    """A head without CPUs, as in cluster.yaml."""
    from ray.cluster_utils import Cluster

    # As under `ray up`, but the test plays the autoscaler.
    scaled = {"_system_config": {"enable_autoscaler_v2": True}, "no_monitor": True}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **scaled, **SMALL})
    yield cluster
    cluster.shutdown()


def demands(cluster):
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    return get_cluster_resource_state(GcsClient(cluster.address))


def has_every_kind_of_demand(cluster):
    """Both what waits for resources, and what Ray's libraries ask of the autoscaler themselves."""
    state = demands(cluster)
    waiting = state.pending_resource_requests or state.pending_gang_resource_requests
    return (
        waiting and any(c.resource_requests for c in state.cluster_resource_constraints) and state
    )


def launched(state):
    """The nodes that the autoscaler starts for these demands under cluster.yaml, by type."""
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest

    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    types = {
        name: NodeTypeConfig(
            name=name,
            min_worker_nodes=one.get("min_workers", 0),
            max_worker_nodes=one.get("max_workers", 0),
            resources=INSTANCES[one["node_config"]["InstanceType"]] | one["resources"],
            labels=one.get("labels", {}),
        )
        for name, one in config["available_node_types"].items()
    }
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=types,
        max_num_nodes=config["max_workers"],
        resource_requests=state.pending_resource_requests,
        gang_resource_requests=state.pending_gang_resource_requests,
        cluster_resource_constraints=state.cluster_resource_constraints,
    )
    nodes = Counter()
    for launch in ResourceDemandScheduler().schedule(request).to_launch:
        nodes[launch.instance_type] += launch.count
    return nodes


def launched_by(driver, cluster):
    try:
        return launched(wait_for(lambda: has_every_kind_of_demand(cluster), driver, pause=0.5))
    finally:
        driver.send_signal(signal.SIGINT)
        driver.communicate()


def test_a_build_starts_every_cpu_node_and_no_gpu_node(project, cluster):
    (project.folder / "a").mkdir()
    for number in range(300):  # Large enough for a job each. With no worker, none is read.
        with open(project.folder / f"a/{number}.jsonl.gz", "wb") as shard:
            shard.truncate(5 << 20)
    project.recipe(sources={"a": {"path": "a"}})
    assert launched_by(start_build(project, cluster.address), cluster) == {"cpu": 16}
    wait_for(lambda: not demands(cluster).pending_resource_requests)


def test_scoring_on_eight_gpus_starts_eight_small_nodes(project, cluster):
    (project.folder / "f.py").write_text("f = lambda texts: [1] * len(texts)")
    score = {"function": "f.py:f", "min": 0, "gpus": 8}
    project.add("a", 90, shards=9, filters={"score": score})
    for number, shard in enumerate((project.folder / "a").iterdir()):
        os.truncate(shard, (5 << 20) + number)
    project.recipe()
    cluster.add_node(num_cpus=1, **SMALL)
    driver = start_build(project, cluster.address)
    try:
        nodes = wait_for(
            lambda: (some := launched(demands(cluster))).keys() - {"cpu"} and some, driver, 0.5
        )
        assert "gpu" not in nodes
        wait_for(lambda: launched(demands(cluster))["score"] == 8, driver, 0.5)
        assert "gpu" not in launched(demands(cluster))
    finally:
        driver.send_signal(signal.SIGINT)
        driver.communicate()


def test_the_2_6b_config_starts_one_gpu_node_and_nothing_else(project, cluster):
    project.add("a", [" ".join(texts_of("a", 100))] * 200)
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(block_tokens="1M")
    command = [*SGT, "train", ROOT / "recipes/train-2.6b.yaml", "--address", cluster.address]
    command += ["--set", f"data={project.output}", "--set", f"output={project.folder}/run"]
    command += ["--set", "warmup_steps=0"]
    driver = subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert launched_by(driver, cluster) == {"gpu": 1}


HOLDING = """
import os, pathlib, time

def keep(text):
    folder = pathlib.Path({folder!r})
    if text.startswith("hold"):
        (folder / f"{{text}}-{{os.getpid()}}").touch()
        while not (folder / "release").exists():
            time.sleep(0.01)
    return True
"""


def test_late_nodes_get_work_and_so_do_those_that_replace_a_lost_one(project, cluster):
    def holders(name):
        return len(list(project.folder.glob(f"hold {name}-*")))

    (project.folder / "f.py").write_text(HOLDING.format(folder=str(project.folder)))
    for name, count in {"largest": 90, "second": 60}.items():
        texts = [f"hold {name}", *texts_of(name, count)]
        project.add(name, texts, shards=1, filters={"function": "f:keep"})
    project.recipe()
    driver = start_build(project, cluster.address)
    try:
        assert "no CPU workers yet" in driver.stderr.readline()
        label = {"sgt-ray/training-only": "true"}
        cluster.add_node(num_cpus=2, num_gpus=1, labels=label, **SMALL)
        node = cluster.add_node(num_cpus=1, **SMALL)
        appears(project, "hold largest-*", driver)
        assert not holders("second")  # The GPU node has been there all along.

        cluster.add_node(num_cpus=1, **SMALL)
        appears(project, "hold second-*", driver)  # It has not been queued behind the largest.
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(num_cpus=1, **SMALL)
        wait_for(lambda: holders("largest") == 2, driver)
        (project.folder / "release").touch()
        _, stderr = driver.communicate(timeout=200)
    finally:
        driver.kill()
    assert driver.returncode == 0, stderr
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(output="clean", cache="clean-cache")
    assert contents(project.output) == contents(project.folder / "clean")

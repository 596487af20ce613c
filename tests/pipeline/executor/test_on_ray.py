"""Real builds on a real Ray, with real deaths."""

import json
import os
import re
import signal
from contextlib import suppress

import psutil
import pytest
import requests

from sgt_ray import SgtError
from sgt_ray.pipeline.executor.nodes import label_selector
from tests.helpers import (
    appears,
    contents,
    mtimes,
    sgt,
    start_build,
    wait_for,
)


def test_the_driver_is_killed_and_then_interrupted(project, clean, head):
    finished = {}
    for pattern, how in [
        ("cache/scratch/*/spills", signal.SIGKILL),
        ("out/train/block_00008.npy", signal.SIGINT),
    ]:
        driver = start_build(project, head.address)
        appears(project, pattern, driver)
        driver.send_signal(how)
        _, stderr = driver.communicate()
        assert driver.returncode != 0 and "Traceback" not in stderr
        assert not (project.output / "manifest.json").exists()
        for done in ("cache/tokens/*.index", "out/*/block_*.npy"):
            finished = mtimes(project.folder, done) | finished

    result = json.loads(start_build(project, head.address, "--cpus", "1").communicate()[0])
    assert contents(project.output) == clean
    assert result["shards_tokenized"] == 0 and result["blocks_reused"] > 0
    assert finished.items() <= mtimes(project.folder).items()
    assert not list(project.folder.glob("cache/scratch/*")) + list(project.output.glob("*/.*"))


def test_workers_are_killed(project, clean, head):
    def kill_one(step):
        for process in psutil.Process(head.pid).children(recursive=True):
            with suppress(psutil.Error):
                if step in " ".join(process.cmdline()):
                    process.kill()
                    return True
        return False

    driver = start_build(project, head.address)
    appears(project, "cache/tokens/*.index", driver)
    wait_for(lambda: kill_one("(tokenize)"), driver)
    wait_for(lambda: kill_one("(assemble)"), driver)
    _, stderr = driver.communicate()
    assert driver.returncode == 0, stderr
    assert contents(project.output) == clean


def test_only_gpu_nodes_are_used_where_there_are_no_others(monkeypatch):
    def node(name, **resources):
        return {"NodeID": name, "Alive": True, "Resources": resources, "Labels": {}}

    monkeypatch.setattr("ray.nodes", lambda: [node("head"), node("g", CPU=8, GPU=1)])
    assert "ray.io/node-id" not in label_selector()
    monkeypatch.setattr("ray.nodes", lambda: [node("c", CPU=2), node("g", CPU=8, GPU=1)])
    assert label_selector()["ray.io/node-id"] == "!in(g)"


def test_a_folder_that_the_nodes_do_not_share_is_refused(project, head, monkeypatch):
    project.add("a", 10)
    monkeypatch.chdir(project.folder)
    # Each process has its own /proc/self, so the workers cannot see the driver's folder.
    with pytest.raises(SgtError, match=r"does not see the driver's output.*s3://"):
        project.build(address=head.address, output="/proc/self/cwd/private")
    assert not list(project.folder.glob("*/tokens/*"))


def test_keys_reach_the_workers_of_the_callers_ray_and_metrics_leave_them(
    project, clean, head, hub, bucket
):
    import ray

    hub.page_size = 1000
    hub.add("o/data", contents(project.folder, "[ab]/*"), private=True)
    sources = {name: {"path": f"hf://datasets/o/data/{name}"} for name in "ab"}
    cache, output = f"s3://{bucket.name}/cache", "hf://datasets/o/blocks"
    with ray.init(head.address):
        project.build(sources=sources, cache=cache, output=output)
        metrics = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics"
        wanted = re.compile(r'ray_sgt_documents_total{.*source="b".*} 2000')
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        wait_for(lambda: wanted.search(requests.get(metrics, headers=token).text))
    files = hub.repos["o/blocks"].files
    assert all(files[name] == clean[name] for name in clean if name.endswith(".npy"))


@pytest.mark.ray
def test_a_filter_that_ends_its_process_gives_one_clear_error(project):
    (project.folder / "f.py").write_text("import os\nkeep = lambda text: os._exit(3)")
    project.add("a", 5, shards=1, filters={"function": "f:keep"})
    result = sgt("build", project.recipe())
    said = "".join(line for line in result.stderr.splitlines(True) if line[:9] != "tokenize ")
    assert (result.returncode, result.stdout) == (1, "")
    message = r"The worker for \S*000.jsonl.gz has died 3 times.*kept.\n.*filter function"
    assert re.fullmatch(f"error: {message}.*\n", said), said


def test_workers_wait_out_an_outage_and_say_so(project, clean, head, store, bucket):
    for name, content in contents(project.folder, "[ab]/*").items():
        bucket.put_object(Key=name, Body=content)
    project.recipe(sources={name: {"path": f"{store.root}/{name}"} for name in "ab"})
    driver = start_build(project, head.address)
    assert driver.stderr.readline().startswith("tokenize")
    store.faults = [None] * 10**6
    assert any(line.startswith("Waiting for storage") and "s3://" in line for line in driver.stderr)
    store.faults = []
    assert driver.wait(200) == 0
    assert contents(project.output, "*/*.npy").items() <= clean.items()

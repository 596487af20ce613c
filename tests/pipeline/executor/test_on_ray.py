"""Real builds on a real Ray, with real deaths."""

import json
import os
import re
import signal
import subprocess
import threading
from contextlib import suppress

import psutil
import pytest
import requests

from sgt_ray import SgtError
from sgt_ray.pipeline.executor.nodes import label_selector
from sgt_ray.progress import Progress
from tests.helpers import SGT, contents, mtimes, run_inline, sgt, texts_of, wait_for


@pytest.fixture
def clean(project):
    """The blocks of an undisturbed build without Ray. Each step has many jobs."""
    for name in "ab":
        project.add(name, 2000, shards=30)
    project.settings.update(block_tokens=8000, validation_tokens=2000)
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(output="clean", cache="clean-cache")
    project.recipe()
    return contents(project.folder / "clean")


def start(project, address, *options):
    command = [*SGT, "build", project.path, "--address", address, "--json", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs, as a test run may be, hand on that they ignore Ctrl-C.
    return subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    )


def appears(project, pattern, process):
    wait_for(lambda: any(project.folder.glob(pattern)), process)


def test_the_driver_is_killed_in_each_step(project, clean, head):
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
    def kill_one(step):
        for process in psutil.Process(head.pid).children(recursive=True):
            with suppress(psutil.Error):
                if step in " ".join(process.cmdline()):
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


def test_only_the_job_that_kills_its_worker_is_tried_again_and_then_named(project, head):
    (project.folder / "f.py").write_text(
        "import os\n"
        "def keep(text):\n"
        f"    with open({str(project.folder)!r} + '/' + text, 'a') as log: log.write('x')\n"
        "    return text == 'fine' or os._exit(1)"
    )
    project.add("large", ["".join(texts_of("large", 500))], shards=1)  # So the others share a row.
    project.add("a", ["fine"], filters={"function": "f:keep"})
    project.add("b", ["bad"], filters={"function": "f:keep"})
    with pytest.raises(SgtError, match=r"b/000.jsonl.gz has died 3 times"):
        project.build(address=head.address)
    assert [(project.folder / name).read_text() for name in ("fine", "bad")] == ["x", "xxx"]


def actors_on(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    titles = []
    for process in raylet.children(recursive=True):
        with suppress(psutil.Error):
            titles.append(" ".join(process.cmdline()))
    return sum("MapBatches" in title for title in titles)


def test_a_cluster_grows_from_no_workers_spares_its_gpu_node_and_loses_a_node(project, clean):
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100 << 20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small})
    try:
        driver = start(project, cluster.address)
        assert "no CPU workers yet" in driver.stderr.readline()
        label = {"sgt-ray/training-only": "true"}
        gpu = cluster.add_node(num_cpus=2, num_gpus=1, labels=label, **small)
        nodes = [cluster.add_node(num_cpus=1, **small)]
        appears(project, "cache/tokens/*.index", driver)
        assert (actors_on(gpu), actors_on(nodes[0])) == (0, 1)
        nodes.append(cluster.add_node(num_cpus=1, **small))
        cluster.remove_node(nodes[0], allow_graceful=False)
        _, stderr = driver.communicate(timeout=200)
    finally:
        cluster.shutdown()
    assert driver.returncode == 0, stderr
    assert contents(project.output) == clean


def test_only_gpu_nodes_are_used_where_there_are_no_others(monkeypatch):
    def node(name, **resources):
        return {"NodeID": name, "Alive": True, "Resources": resources, "Labels": {}}

    monkeypatch.setattr("ray.nodes", lambda: [node("head"), node("g", CPU=8, GPU=1)])
    assert "ray.io/node-id" not in label_selector()
    monkeypatch.setattr("ray.nodes", lambda: [node("c", CPU=2), node("g", CPU=8, GPU=1)])
    assert label_selector()["ray.io/node-id"] == "!in(g)"


@pytest.mark.parametrize("setting", ["cache", "output"])
def test_a_folder_that_the_nodes_do_not_share_is_refused(project, head, monkeypatch, setting):
    project.add("a", 10)
    monkeypatch.chdir(project.folder)
    # Each process has its own /proc/self, so the workers cannot see the driver's folder.
    with pytest.raises(SgtError, match=f"does not see the driver's {setting}.*s3://"):
        project.build(address=head.address, **{setting: "/proc/self/cwd/private"})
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


HANGING = """
import pathlib, time

def keep(text):
    while text == "stuck" and not pathlib.Path({release!r}).exists():
        time.sleep(0.01)
    return True
"""


def test_a_stalled_step_names_the_shard_that_it_waits_for(project, head, monkeypatch):
    import ray

    release, notes = project.folder / "release", []
    (project.folder / "f.py").write_text(HANGING.format(release=str(release)))
    # With a quota, the driver samples a shard first.
    texts = [f"document {i}" for i in range(99)]
    project.add("a", [*texts[:40], "stuck", *texts[41:]], shards=3, filters={"function": "f:keep"})

    def note(self, text):
        notes.append(text)
        if re.search(r"waits for \S*/001.jsonl.gz \(process \d+ on \S+\)\.$", text):
            release.touch()

    monkeypatch.setattr("sgt_ray.progress._STALL_SECONDS", 0.2)
    monkeypatch.setattr(Progress, "note", note)
    giving_up = threading.Timer(60, release.touch)
    giving_up.start()
    with ray.init(head.address):  # In this process, where the minute is shortened.
        project.build(total_tokens=1100)
    giving_up.cancel()
    assert any(re.match(r"tokenize .* waits for \S*/001.jsonl.gz \(process", n) for n in notes)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("sys.exit(3)", r"\S*000.jsonl.gz, row 1: the filter \S+ called sys.exit\(3\)\..*kept"),
        (
            "os._exit(3)",
            r"The worker for \S*000.jsonl.gz has died 3 times.*kept.\n.*filter function",
        ),
    ],
)
def test_a_filter_that_ends_its_process_gives_one_clear_error(project, ending, message):
    (project.folder / "f.py").write_text(f"import os, sys\nkeep = lambda text: {ending}")
    project.add("a", 5, shards=1, filters={"function": "f:keep"})
    result = sgt("build", project.recipe())
    said = "".join(line for line in result.stderr.splitlines(True) if line[:9] != "tokenize ")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"error: {message}.*\n", said), said

"""Ray's own processes die under real commands."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.helpers import SGT, contents, run_inline, wait_for

pytestmark = pytest.mark.ray


@pytest.fixture
def clean(project):
    """The blocks of an undisturbed build without Ray."""
    project.add("a", 2000, shards=8)
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(output="clean", cache="clean-cache")
    project.recipe()
    return contents(project.folder / "clean")


@contextmanager
def running(*command, **environment):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with psutil.Popen(command, text=True, env=os.environ | environment, **pipes) as driver:
        try:
            yield driver
        finally:
            with suppress(psutil.NoSuchProcess):
                driver.kill()


def kill(driver, name):
    """Kills one of the driver's descendants, once it exists. Gives all its descendants."""

    def find():
        with suppress(psutil.NoSuchProcess):
            return [child for child in driver.children(recursive=True) if child.name() == name]

    (victim,) = wait_for(find, driver)
    family = driver.children(recursive=True)
    victim.kill()
    return family


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.name())
    return found


def assert_ended(processes):
    """A killed process takes a moment to go. One that was left behind stays for a minute."""
    deadline = time.monotonic() + 15
    wait_for(lambda: not alive(processes) or time.monotonic() > deadline)
    assert alive(processes) == []


def the_error(driver, input=None):
    """A failed command ends with one line, and has said nothing before it but its progress."""
    stdout, stderr = driver.communicate(input, timeout=120)
    *before, error = stderr.splitlines() or [""]
    assert (driver.returncode, stdout) == (1, ""), stderr
    assert not re.search(r"(?i)error|traceback|exception|ray", "\n".join(before)), stderr
    assert error.startswith("error: ") and "same command" in error, stderr
    return error


def test_a_build_names_a_death_once_and_resumes(project, clean, inline):
    with running(*SGT, "build", project.path, "--cpus", "1") as driver:
        wait_for(lambda: any(project.folder.glob("out/train/block_*.npy")), driver)
        family = kill(driver, "raylet")
        assert "raylet" in the_error(driver)
    assert_ended(family)
    assert not (project.output / "manifest.json").exists()

    project.build()
    assert contents(project.output) == clean


CALLER = """
import sys, sgt_ray
try:
    sgt_ray.build(sys.argv[1], cpus=1, quiet=True)
except sgt_ray.SgtError as error:
    print(error)
sgt_ray.build(sys.argv[1], cpus=1, quiet=True)
"""


def test_a_caller_gets_an_exception_and_can_resume_in_the_same_process(project, clean):
    with running(sys.executable, "-c", CALLER, project.path) as driver:
        kill(driver, "gcs_server")  # At once, and so while Ray starts.
        stdout, stderr = driver.communicate(timeout=120)
    assert (driver.returncode, stderr) == (0, "")
    assert re.fullmatch(r"Ray .*gcs_server.*\n", stdout)
    assert contents(project.output) == clean


def test_a_ray_that_cannot_start_says_why(project, tmp_path):
    project.add("a", 1)
    too_long_for_a_socket = str(tmp_path / ("x" * 110))
    with running(*SGT, "build", project.recipe(), RAY_TMPDIR=too_long_for_a_socket) as driver:
        assert re.search(r"could not start .* path length .* RAY_TMPDIR", the_error(driver))


def test_a_joined_cluster_that_goes_away_is_named(project, clean):
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=small)
    try:
        with running(*SGT, "build", project.path, "--address", cluster.address) as driver:
            wait_for(lambda: any(project.folder.glob("cache/tokens/*")), driver)
            cluster.head_node.kill_raylet()
            assert f"cluster at {cluster.address} was lost" in the_error(driver)
    finally:
        cluster.shutdown()


def test_a_killed_build_takes_its_ray_along(project, clean):
    with running(*SGT, "build", project.path, "--cpus", "1") as driver:
        wait_for(lambda: any(project.folder.glob("cache/tokens/*")), driver)
        family = driver.children(recursive=True)
        assert "raylet" in alive(family)
        driver.kill()
    assert_ended(family)

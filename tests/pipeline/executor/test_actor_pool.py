"""A private Ray keeps one set of actors for a whole build."""

from contextlib import suppress

import psutil
import pytest

from tests.helpers import appears, contents, start_build, wait_for

NAMING = """
import os, pathlib

def keep(text):
    pathlib.Path({folder!r}, f"actor-{{os.getpid()}}").touch()
    return True
"""


def workers_of(driver):
    found = set()
    for process in psutil.Process(driver.pid).children(recursive=True):
        with suppress(psutil.Error):
            if process.name().startswith("ray::") and process.status() != psutil.STATUS_ZOMBIE:
                found.add(process.pid)
    return found


@pytest.mark.ray
def test_the_same_actors_do_every_step_though_one_is_killed(project, clean):
    (project.folder / "f.py").write_text(NAMING.format(folder=str(project.folder)))
    for source in project.settings["sources"].values():
        source["filters"] = {"function": "f:keep"}
    project.recipe(scratch_limit="30kB", shuffle_in_memory=False)  # Many waves, of many jobs.
    driver = start_build(project, "local", "--cpus", "2")
    appears(project, "cache/scratch/**/spill_*", driver)
    workers = workers_of(driver)
    tokenizing = {int(path.name.partition("-")[2]) for path in project.folder.glob("actor-*")}
    assert len(workers) == 2 and tokenizing <= workers

    def kill_one():
        with suppress(psutil.Error, ValueError):
            psutil.Process(min(workers_of(driver))).kill()
            return True

    appears(project, "out/train/block_*.npy", driver)
    wait_for(kill_one, driver)
    _, stderr = driver.communicate(timeout=200)
    assert driver.returncode == 0, stderr
    assert "merge" in stderr and contents(project.output) == clean

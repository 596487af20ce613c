"""A private Ray keeps one set of actors for a whole build."""

from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from sgt_ray.pipeline.executor import warm_pool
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
def test_the_same_actors_do_every_step_though_they_are_killed_and_tickets_run_out(project, clean):
    (project.folder / "f.py").write_text(NAMING.format(folder=str(project.folder)))
    for source in project.settings["sources"].values():
        source["filters"] = {"function": "f:keep"}
    project.recipe(scratch_limit="30kB", shuffle_in_memory=False)  # Many waves, of many jobs.
    driver = start_build(project, "local", "--cpus", "2")
    appears(project, "cache/scratch/**/run_*", driver)
    workers = workers_of(driver)
    tokenizing = {int(path.name.partition("-")[2]) for path in project.folder.glob("actor-*")}
    assert len(workers) == 2 and tokenizing <= workers

    def kill_one():
        with suppress(psutil.Error, ValueError):
            psutil.Process(min(workers_of(driver))).kill()
            return True

    appears(project, "out/train/block_*.npy", driver)
    wait_for(kill_one, driver)  # Between two sets of tickets there is none.
    _, stderr = driver.communicate(timeout=200)
    assert driver.returncode == 0, stderr
    assert "merge" in stderr and contents(project.output) == clean


def test_a_ticket_that_has_answered_takes_no_other_row(monkeypatch):
    """An actor may die just after it answers. Ray runs the ticket again, and ignores the result."""
    entries = {}
    store = SimpleNamespace(get=entries.get, put=lambda key, it, **_: entries.update({key: it}))
    monkeypatch.setattr(warm_pool, "store", lambda: store)
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_actor_id=lambda: 7))
    (rows := warm_pool._Rows("test/")).add(0, bytes.upper, [b"a", b"b"])
    assert rows(b"first") == (0, b"A")
    rows.finish(0)

    restarted = warm_pool._Rows("test/")
    assert restarted(b"first") == (None, [])
    assert restarted(b"second") == (1, b"B")
    assert warm_pool._Rows("test/")(b"third") == (1, b"B")  # That answer never arrived.


def test_the_requests_do_not_grow_with_the_actors(monkeypatch):
    def requests_of(actors):
        entries, asked, context = {}, [], SimpleNamespace()
        get = lambda key: asked.append(key) or entries.get(key)  # noqa: E731
        store = SimpleNamespace(get=get, put=lambda key, it, **_: entries.update({key: it}))
        monkeypatch.setattr(warm_pool, "store", lambda: store)
        monkeypatch.setattr("ray.get_runtime_context", lambda: context)
        pool = [warm_pool._Rows("many/") for _ in range(actors)]
        pool[0].add(0, bytes.upper, [b"a"] * 400)
        for row in range(400):
            context.get_actor_id = lambda row=row: row % actors
            assert pool[row % actors](b"%d" % row) == (row, b"A")
        return len(asked)

    assert requests_of(40) < 1.1 * requests_of(2)

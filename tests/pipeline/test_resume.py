import errno
import os
import shutil

import pytest

from sgt_ray import SgtError, storage
from sgt_ray.pipeline.shuffle.assemble import Assemble
from sgt_ray.storage import local
from tests.helpers import contents, mtimes

pytestmark = pytest.mark.usefixtures("inline")


def interrupt(project, monkeypatch, after=2, **settings):
    calls, assemble = iter(range(100)), Assemble.__call__

    def dying(self, job):
        if next(calls) == after:
            raise KeyboardInterrupt
        return assemble(self, job)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Assemble, "__call__", dying)
        project.build(**settings)


@pytest.mark.parametrize("cache_is_gone", [False, True])
def test_a_finished_build_is_left_as_it_is(built, inline, cache_is_gone):
    before = mtimes(built.output)
    if cache_is_gone:
        shutil.rmtree(built.folder / "cache")
    assert built.build().blocks_written == 0
    assert mtimes(built.output) == before
    assert not any(inline.values())


def test_an_interrupted_build_redoes_no_block(built, monkeypatch, capsys):
    interrupt(built, monkeypatch, output="again")
    again = built.folder / "again"
    assert not (again / "manifest.json").exists()
    done = mtimes(again, "*/block_*")
    assert built.build(output="again").blocks_reused == 2
    assert "Reusing 2 of" in capsys.readouterr().err
    assert done.items() <= mtimes(again).items()
    assert contents(again) == contents(built.output)


@pytest.mark.parametrize("partial", [False, True])
def test_another_recipes_build_is_replaced_only_on_request(built, monkeypatch, partial):
    if partial:
        interrupt(built, monkeypatch, seed=9, overwrite=True)
    (built.output / "train/notes.txt").write_text("mine")
    before = mtimes(built.output)
    with pytest.raises(SgtError, match=r"another recipe.*--overwrite"):
        built.build(block_tokens="1M")
    assert mtimes(built.output) == before
    built.build(block_tokens="1M", overwrite=True)
    names = sorted(path.name for path in built.output.glob("train/*"))
    assert names == ["block_00000.npy", "block_00000.parquet", "notes.txt"]


def test_what_a_crash_left_is_cleared_away(built, monkeypatch):
    interrupt(built, monkeypatch, output="again")
    left = [f"cache/scratch/sgt-{0:032}/spills/spill_00000", "again/train/.0123.sgt-partial"]
    for name in [*left, "cache/scratch/not-ours/notes.txt"]:
        storage.write(f"{built.folder}/{name}", b"x")
    built.build(output="again")
    assert not any((built.folder / name).exists() for name in left)
    assert (built.folder / "cache/scratch/not-ours/notes.txt").exists()


@pytest.mark.parametrize("where", ["/tokens/", "/spills/", "block_00001.npy", "manifest.json"])
@pytest.mark.parametrize(
    ("code", "advice"), [(errno.ENOSPC, "disk is full"), (errno.EACCES, "Grant")]
)
def test_a_full_or_unwritable_disk_leaves_a_resumable_state(
    built, monkeypatch, where, code, advice
):
    replace = os.replace

    def refusing(source, target):
        if where in target:
            raise OSError(code, os.strerror(code), source)
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SgtError, match=f"{where}.*{advice}"):
        patch.setattr(os, "replace", refusing)
        built.build(output="again", cache="cold")
    built.build(output="again", cache="cold")
    assert contents(built.folder / "again") == contents(built.output)


def test_passing_errors_are_retried_with_backoff_but_not_for_ever(built, monkeypatch, no_waiting):
    failures, read_into = [OSError(errno.EIO, "flaky")] * 3, local.read_into

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return read_into(*arguments)

    monkeypatch.setattr(local, "read_into", flaky)
    built.build(output="again")
    assert len(no_waiting) == 3 and no_waiting == sorted(no_waiting)
    assert contents(built.folder / "again") == contents(built.output)
    failures += [OSError(errno.EIO, "broken")] * 99
    with pytest.raises(SgtError, match=r"broken\nThat failed \d+ times"):
        built.build(output="never")

import errno
import gzip
import json
import os
import shutil

import pytest

from sgt_ray import SgtError, storage, verify
from sgt_ray.pipeline.shuffle.assemble import Assemble
from sgt_ray.storage import local
from tests.helpers import byte_tokenizer, contents, flip, jsonl, mtimes

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def built(project, inline):
    project.add("a", 150, shards=3)
    project.add("b", 100)
    project.build()
    for names in inline.values():
        names.clear()
    return project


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


def test_new_labels_change_only_the_manifest(built):
    before = mtimes(built.output, "*/*")
    built.settings["sources"]["a"]["license"] = "MIT"
    assert built.build().manifest.recipe["sources"]["a"]["license"] == "MIT"
    assert "MIT" in (built.output / "manifest.json").read_text()
    assert mtimes(built.output, "*/*") == before


def test_an_interrupted_build_redoes_no_block(built, monkeypatch, capsys):
    interrupt(built, monkeypatch, output="again")
    again = built.folder / "again"
    assert not (again / "manifest.json").exists()
    done = mtimes(again, "*/block_*")
    assert built.build(output="again").blocks_reused == 2
    assert "Reusing 2 of" in capsys.readouterr().err
    assert done.items() <= mtimes(again).items()
    assert contents(again) == contents(built.output)


def test_only_changed_and_added_files_are_tokenized_again(built, inline):
    (built.folder / "a/000.jsonl.gz").write_bytes(gzip.compress(jsonl(["changed"])))
    (built.folder / "a/001.jsonl.gz").unlink()
    (built.folder / "b/new.jsonl").write_bytes(jsonl(["added"]))
    built.build()
    assert sorted(map(os.path.basename, inline["tokenize"])) == ["000.jsonl.gz", "new.jsonl"]
    built.build(output="fresh", cache="fresh-cache")
    assert contents(built.output) == contents(built.folder / "fresh")
    assert {"changed", "added"} <= set(built.texts())


def test_a_change_that_keeps_size_and_date_is_noticed(project):
    project.add_file("a.jsonl", jsonl(["old"]))
    project.build()
    before = (project.folder / "a.jsonl").stat()
    project.add_file("a.jsonl", jsonl(["new"]))
    os.utime(project.folder / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    project.build()
    assert project.texts() == ["new"]


def test_another_tokenizer_under_the_same_name_is_noticed(built, inline):
    (built.folder / "bytes.json").write_text(json.dumps(byte_tokenizer(extra=1)))
    with pytest.raises(SgtError, match="another recipe"):
        built.build()
    assert built.build(overwrite=True).shards_tokenized == 5


@pytest.mark.parametrize("suffix", ["tokens", "index"])
@pytest.mark.parametrize(
    "damage", [lambda p: flip(p, 200), lambda p: os.truncate(p, 100), os.unlink]
)
def test_a_damaged_cache_entry_is_rebuilt(built, inline, suffix, damage):
    for path in sorted(built.folder.glob(f"cache/tokens/*.{suffix}"))[:2]:
        damage(path)
    built.build(output="again")
    assert len(inline["tokenize"]) == 2
    assert contents(built.folder / "again") == contents(built.output)


@pytest.mark.parametrize("name", ["block_00001.npy", "block_00001.parquet"])
@pytest.mark.parametrize("damage", [lambda p: flip(p, 200), os.unlink])
def test_a_damaged_block_is_mended_alone(built, inline, name, damage):
    before = contents(built.output, "**/*.*")
    damage(built.output / "train" / name)
    built.build()
    assert (inline["tokenize"], inline["assemble"]) == ([], ["train/block_00001.npy"])
    assert contents(built.output, "**/*.*") == before


def test_rot_that_changes_no_date_is_mended_once_verify_has_found_it(built):
    block = built.output / "train/block_00002.npy"
    before = block.stat()
    flip(block, 500)
    os.utime(block, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not verify(built.output).ok
    assert built.build().blocks_written == 1
    assert verify(built.output).ok


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer.json"])
def test_other_damaged_files_are_written_again(built, name):
    before = contents(built.output, name)
    (built.output / name).write_text("{")
    assert built.build().blocks_written == 0
    assert contents(built.output, name) == before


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


def test_a_recipe_that_fails_does_not_cost_the_old_build(built):
    with pytest.raises(SgtError, match="too small"):
        built.build(total_tokens="1M", overwrite=True)
    assert verify(built.output).ok


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "train/block_00000.npy"])
def test_files_that_are_not_ours_are_never_touched(project, name):
    project.add("a", 10)
    (project.output / "train").mkdir(parents=True)
    (project.output / name).write_text("mine")
    with pytest.raises(SgtError, match=name):
        project.build()
    if name == "notes.txt":
        project.build(overwrite=True)
    else:
        with pytest.raises(SgtError, match="Move them"):
            project.build(overwrite=True)
    assert (project.output / name).read_text() == "mine"


def test_a_second_build_may_share_the_cache_but_not_the_output(built, monkeypatch):
    assemble, nested = Assemble.__call__, []

    def with_a_rival(self, job):
        if not nested:
            nested.append(job)
            with pytest.raises(SgtError, match="Another build is writing"):
                built.build(output="first", seed=2, overwrite=True)
            built.build(output="second")
        return assemble(self, job)

    monkeypatch.setattr(Assemble, "__call__", with_a_rival)
    built.build(output="first")
    assert contents(built.folder / "first") == contents(built.output)
    assert contents(built.folder / "second") == contents(built.output)


def test_what_a_crash_left_is_cleared_away(built, monkeypatch):
    interrupt(built, monkeypatch, output="again")
    left = [f"cache/scratch/sgt-{0:032}/runs/run_00000", "again/train/.0123.sgt-partial"]
    for name in [*left, "cache/scratch/not-ours/notes.txt"]:
        storage.write(f"{built.folder}/{name}", b"x")
    built.build(output="again")
    assert not any((built.folder / name).exists() for name in left)
    assert (built.folder / "cache/scratch/not-ours/notes.txt").exists()


@pytest.mark.parametrize("where", ["/tokens/", "/runs/", "block_00001.npy", "manifest.json"])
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
    assert no_waiting == [0.5, 1, 2]
    assert contents(built.folder / "again") == contents(built.output)
    failures += [OSError(errno.EIO, "broken")] * 8
    with pytest.raises(SgtError, match=r"broken\nThat failed 7 times"):
        built.build(output="never")

import os

import pytest

from sgt_ray import SgtError, verify
from sgt_ray.pipeline.shuffle.assemble import Assemble
from tests.helpers import contents, flip, mtimes

pytestmark = pytest.mark.usefixtures("inline")


def test_new_labels_change_only_the_manifest(built):
    before = mtimes(built.output, "*/*")
    built.settings["sources"]["a"]["license"] = "MIT"
    assert built.build().manifest.recipe["sources"]["a"]["license"] == "MIT"
    assert "MIT" in (built.output / "manifest.json").read_text()
    assert mtimes(built.output, "*/*") == before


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

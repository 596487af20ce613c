import gzip
import json
import os

import pytest

from sgt_ray import SgtError
from tests.helpers import byte_tokenizer, contents, flip, jsonl

pytestmark = pytest.mark.usefixtures("inline")


def test_only_changed_and_added_files_are_tokenized_again(built, inline):
    (built.folder / "a/000.jsonl.gz").write_bytes(gzip.compress(jsonl(["changed"])))
    (built.folder / "a/001.jsonl.gz").unlink()
    (built.folder / "b/new.jsonl").write_bytes(jsonl(["added"]))
    built.build(overwrite=True)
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
    project.build(overwrite=True)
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

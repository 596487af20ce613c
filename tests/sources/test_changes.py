"""Files that change under a build, or that it reaches more than once."""

import os

import numpy as np
import pytest

from sgt_ray import SgtError
from sgt_ray.tokenizer import Encoder
from tests.helpers import EOS, jsonl
from tests.hub import SIGNATURE

pytestmark = pytest.mark.usefixtures("inline")

LINES = [f"{i:099}" for i in range(20_000)]


def overwrite(path, offset, content):
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(content)


def keeping_the_date(path):
    before = path.stat()
    overwrite(path, 10**6, b"7")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replaced(path):
    path.with_name("new").write_bytes(jsonl(LINES[::-1]))
    path.with_name("new").replace(path)


CHANGES = {
    "cut at a line's end": lambda path: os.truncate(path, len(jsonl(LINES[:10_000]))),
    "cut within a line": lambda path: os.truncate(path, 10**6 + 5),
    "appended to": lambda path: overwrite(path, path.stat().st_size, jsonl(["more"])),
    "edited": lambda path: overwrite(path, 10**6, b"7"),
    "edited, keeping the date": keeping_the_date,
    "replaced": replaced,
    "removed": os.unlink,
}


def once_before(monkeypatch, owner, method, action):
    original = getattr(owner, method)

    def first(*arguments, **options):
        monkeypatch.setattr(owner, method, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, first)


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_while_it_is_read_stops_the_build(project, monkeypatch, change):
    project.add_file("a.jsonl", jsonl(LINES))
    once_before(monkeypatch, Encoder, "encode", lambda: CHANGES[change](project.folder / "a.jsonl"))
    with pytest.raises(SgtError, match=r"a.jsonl changed while it was in use"):
        project.build(on_bad_row="skip", block_tokens="1M")
    assert not list(project.folder.glob("cache/tokens/*"))


@pytest.mark.parametrize("touch", [lambda p: p.chmod(0o400), lambda p: os.link(p, f"{p}.backup")])
def test_a_new_link_or_mode_is_no_change(project, monkeypatch, touch):
    project.add_file("a.jsonl", jsonl(LINES))
    once_before(monkeypatch, Encoder, "encode", lambda: touch(project.folder / "a.jsonl"))
    assert project.build(block_tokens="1M").manifest.splits["train"].documents == len(LINES)


def test_a_file_that_changes_after_it_was_listed_stops_the_build(project, monkeypatch):
    project.add("a", ["the smaller shard, which is read first here"])
    project.add_file("b.jsonl", jsonl(["old"] * 99))
    path = project.folder / "b.jsonl"
    once_before(monkeypatch, Encoder, "encode", lambda: overwrite(path, 10, b"new"))
    with pytest.raises(SgtError, match=r"b.jsonl changed while it was in use"):
        project.build()


def test_a_token_file_that_shrinks_stops_the_build(project, monkeypatch):
    path = project.folder / "a.npy"
    np.save(path, np.array([1, 2, 3, EOS] * 300_000, np.uint16))
    project.settings["sources"]["a"] = {"path": "a.npy"}
    chunks = iter(range(10**6))
    frombuffer = np.frombuffer

    def shrinking(*arguments):
        if next(chunks) == 3:
            os.truncate(path, 128 + (1 << 20))
        return frombuffer(*arguments)

    monkeypatch.setattr("sgt_ray.sources.tokens.np.frombuffer", shrinking)
    with pytest.raises(SgtError, match=r"a.npy changed while it was in use"):
        project.build(block_tokens="1M")
    assert not list(project.folder.glob("cache/tokens/*"))


def test_a_remote_file_that_changes_while_it_is_read(project, monkeypatch, bucket, hub):
    bucket.put_object(Key="a.jsonl", Body=jsonl(LINES))
    hub.web = {"a.jsonl": jsonl(LINES)}
    for path, change in {
        f"s3://{bucket.name}/a.jsonl": lambda: bucket.put_object(Key="a.jsonl", Body=b"{}"),
        f"{hub.url}/web/a.jsonl?Signature={SIGNATURE}": lambda: hub.web.update({"a.jsonl": b"{}"}),
    }.items():
        once_before(monkeypatch, Encoder, "encode", change)
        with pytest.raises(SgtError, match=r"a.jsonl changed while it was in use"):
            project.build(sources={"a": {"path": path}}, block_tokens="1M")

import gzip
import json
import lzma

import pytest

from sgt_ray import Recipe, SgtError, verify
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from sgt_ray.report.page import write_report
from tests.helpers import contents, index, size_of

pytestmark = pytest.mark.usefixtures("inline")

TEXT = "# 見出し\n\n\tindented\nend\n"


def folder_of(project, files, name="notes", **settings):
    for path, content in files.items():
        (project.folder / name / path).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name / path).write_bytes(content)
    project.settings["sources"][name] = {"path": name, "format": "text", **settings}


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.md", TEXT.encode(), "utf-8"),
        ("Makefile", TEXT.encode("utf-8-sig"), "utf-8"),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("cp932"), "cp932"),
        ("mac.txt", TEXT.replace("\n", "\r").encode(), "utf-8"),
        ("notepad.txt", TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        ("a.py.gz", gzip.compress(TEXT.encode(), mtime=0), "utf-8"),
        ("a.json.xz", lzma.compress(TEXT.encode()), "utf-8"),
    ],
)
def test_a_file_is_the_same_document_however_it_was_saved(project, name, content, encoding):
    folder_of(project, {name: content, "empty": b"", ".git/HEAD": b"ref"}, encoding=encoding)
    assert project.build().manifest.sources["notes"].skipped == {"empty": 1}
    assert project.texts() == [TEXT]


def test_a_name_that_is_not_utf8_is_refused_before_any_work(project, inline):
    folder_of(project, {"a.txt": b"a", "\udc93\udcfa.txt": b"b"})
    with pytest.raises(SgtError, match=r"not UTF-8, such as .*notes/\\x93\\xfa.txt"):
        project.build()
    assert not inline["tokenize"]


@pytest.fixture
def many(project, monkeypatch):
    monkeypatch.setattr("sgt_ray.sources.text._USUAL_BUNDLE", 200_000)
    monkeypatch.setattr("sgt_ray.sources.text._LEAST_BUNDLE", 40_000)
    files = {f"{i % 7}/{i}.txt": f"file {i}".encode() for i in range(600)}
    folder_of(project, files)
    return {f"{project.folder}/notes/{name}": content.decode() for name, content in files.items()}


def test_files_share_tasks_and_each_document_leads_back_to_its_file(project, inline, many):
    others = project.add("rows", 9, shards=1)
    guess = estimate(Recipe.load(project.recipe()), None, Progress()).sources["notes"]
    assert (guess.shards, guess.tokens) == (600, pytest.approx(size_of(many.values()), rel=0.05))
    built = project.build(validation_tokens=0)
    assert 3 < len(inline["tokenize"]) == len(list(project.folder.glob("cache/*/*.index"))) < 30
    assert (built.shards_tokenized, built.manifest.sources["notes"].shards) == (601, 600)
    places = [(row["shard"], row["row"]) for row in index(project.output)]
    assert dict(zip(places, project.texts(), strict=True)) == {
        **{(name, 1): text for name, text in many.items()},
        **{(f"{project.folder}/rows/000.jsonl.gz", i): text for i, text in enumerate(others, 1)},
    }
    assert verify(project.output, sample=50).faults == []
    assert write_report(project.output)


def test_a_new_or_changed_file_redoes_only_its_bundle(project, inline, many):
    project.build()
    inline["tokenize"].clear()
    folder_of(project, {"0/new.txt": b"new", "5/5.txt": b"FILE 5"})
    project.build(overwrite=True)
    assert len(inline["tokenize"]) == 2
    assert sorted(project.texts()) == sorted({*many.values(), "new", "FILE 5"} - {"file 5"})


def test_a_quota_takes_the_same_files_wherever_they_lie(project, monkeypatch, bucket):
    monkeypatch.setattr("sgt_ray.sources.text._USUAL_BUNDLE", 30_000)
    monkeypatch.setattr("sgt_ray.sources.text._LEAST_BUNDLE", 6000)
    folder_of(project, files := {f"{i % 7}/{i}.txt": b"file %d" % i for i in range(60)})
    for name, content in files.items():
        bucket.put_object(Key=name, Body=content)
    project.settings["min_shards"] = 1
    assert project.build(total_tokens=90).manifest.sources["notes"].shards_read < 40
    remote = {"notes": {"path": f"s3://{bucket.name}", "format": "text"}}
    project.build(total_tokens=90, output="remote", sources=remote)
    assert contents(project.output, "*/*.npy") == contents(project.folder / "remote", "*/*.npy")


@pytest.mark.parametrize(
    ("content", "reason", "cause"),
    [
        (b"\x89PNG\0\0", "not_text", "holds zero bytes"),
        ("a".encode("utf-16-le"), "not_text", "holds zero bytes"),
        ("a".encode("utf-16"), "invalid_encoding", "not utf-8 text.*`encoding:`"),
    ],
)
def test_a_file_that_is_no_text_stops_the_build_or_is_listed(project, content, reason, cause):
    folder_of(project, {"a": "é".encode(), "b": content, "c": b"c"})
    with pytest.raises(SgtError, match=f"notes/b: {cause}"):
        project.build()
    built = project.build(on_bad_row="skip", allow=["undecodable_rows"])
    assert built.manifest.sources["notes"].skipped == {reason: 1}
    reject = json.loads((project.output / "rejects.jsonl").read_text())
    assert (reject["shard"], reject["row"]) == (f"{project.folder}/notes/b", 1)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a": b"a", "b": "日本".encode("cp932"), "c": "語".encode("cp932")}, "b: not utf-8 text"),
        ({"a.gz": gzip.compress(b"x" * 9999)}, "a.gz: longer than 999 bytes"),
        ({"a": b"x" * 1000}, "a: longer than 999 bytes"),
        ({"a": b"a", "b": b"version https://git-lfs.github.com/"}, "b: a Git LFS pointer"),
        (dict.fromkeys("abcd", b"a"), "has 4 text files, and a source can have 3"),
    ],
)
def test_faults_that_are_never_skipped(project, monkeypatch, files, cause):
    monkeypatch.setattr("sgt_ray.sources.text.MOST_FILES", 3)
    folder_of(project, files)
    with pytest.raises(SgtError, match=cause):
        project.build(on_bad_row="skip", max_line_bytes=999)


def test_a_single_txt_is_a_document_only_with_the_format_and_without_urls(project, bucket):
    bucket.put_object(Key="a.txt", Body=b"listed")
    project.add_file("urls.txt", f"# Books\ns3://{bucket.name}/a.txt\n".encode(), format="text")
    project.build()
    assert project.texts() == ["listed"]
    project.add_file("book.txt", b"https://example.com/\nis where it came from", format="text")
    project.build(overwrite=True)
    assert project.texts() == ["https://example.com/\nis where it came from"]
    project.add_file("book.txt", b"Once")
    with pytest.raises(SgtError, match=r"line 1: .*list of URLs.*`format: text`"):
        project.build(overwrite=True)

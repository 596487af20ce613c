"""A curation gives the same bytes whatever happens, and loses or leaks nothing."""

import gzip
import io
import json
import signal
import subprocess

import pyarrow.parquet as pq
import pytest

from sgt_ray import Recipe, SgtError, build, curate, storage, verify
from sgt_ray.publish.upload import publish
from tests.helpers import SGT, documents, flip, mtimes, run_inline, succeed, wait_for
from tests.web import archive, in_three_encodings, page, prose, response

HOLDING = """
import pathlib, time

def scores(texts):
    folder = pathlib.Path(__file__).parent
    while any("{last}" in text for text in texts) and (folder / "hold").exists():
        (folder / "held").touch()
        time.sleep(0.05)
    return [len(text) for text in texts]
"""


def result(folder):
    files = storage.walk(str(folder))
    return {name: storage.read(file.url) for name, file in files.items() if name[0] != "."}


@pytest.fixture
def crawl(project):
    (project.folder / "f.py").write_text("f = lambda texts: [len(text) for text in texts]")
    (project.folder / "crawl").mkdir()
    for name, first in {"a": 0, "b": 4}.items():
        pages = (page(prose(n), "Cookies are used.") for n in range(first, first + 6))
        (project.folder / f"crawl/{name}.warc.gz").write_bytes(archive(map(response, pages)))
    filters = {"repeated_lines": 3, "score": {"function": "f.py:f", "top": 0.9}}
    project.settings |= {"dedup": True, "sources": {"web": {"path": "crawl", "filters": filters}}}
    return project


def test_a_crash_at_any_write_changes_no_byte(crawl, inline, monkeypatch):
    writes, create = [], storage.create

    def dying(url, **options):
        writes.append(url)
        if len(writes) == last:
            raise KeyboardInterrupt
        return create(url, **options)

    monkeypatch.setattr(storage, "create", dying)
    last = 0
    crawl.curate("calm")
    for number in range(1, len(writes) + 1, 4):
        writes.clear()
        last = number
        with pytest.raises(KeyboardInterrupt):
            crawl.curate(f"text{number}", cache=f"cache{number}")
        crawl.curate(f"text{number}", cache=f"cache{number}")
        again, calm = result(crawl.folder / f"text{number}"), result(crawl.folder / "calm")
        assert again.pop("recipe.yaml") and calm.pop("recipe.yaml") and again == calm
    assert not list(crawl.folder.glob("cache*/builds/*/work/*"))


def test_a_second_run_does_only_what_is_missing(crawl, inline):
    crawl.curate()
    before, times = result(crawl.text), mtimes(crawl.text)
    inline.clear()
    crawl.curate()
    assert not inline and mtimes(crawl.text) == times
    next(crawl.text.glob("data/*/*")).unlink()
    crawl.curate()
    assert result(crawl.text) == before and "extract" not in inline


def test_damage_in_the_cache_changes_no_byte(crawl, inline):
    crawl.curate("calm")
    for path in crawl.folder.glob("cache/text/*.scores"):
        flip(path, 40)
    flip(next(crawl.folder.glob("cache/text/*.pages")), 200)
    with pytest.raises(SgtError, match=r"\.pages was damaged, and is removed"):
        crawl.curate()
    crawl.curate()
    assert result(crawl.text) == result(crawl.folder / "calm")


def test_a_finished_result_and_the_users_edits_stay(crawl, inline):
    crawl.curate()
    with open(crawl.text / "recipe.yaml", "a") as recipe:
        recipe.write("seed: 5\n")
    before = result(crawl.text)
    with pytest.raises(SgtError, match="Pass --overwrite"):
        crawl.curate(format="jsonl")
    assert result(crawl.text) == before
    crawl.curate(format="jsonl", overwrite=True)
    assert [path.name for path in crawl.text.glob("data/*/*")] == ["part-00000.jsonl.gz"]
    assert Recipe.load(crawl.text / "recipe.yaml").seed == 5


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("recipe.yaml", {"redistribute": False}),
        ("recipe.yaml", {"weight": 2}),
        ("recipe.yaml", None),
        ("README.md", {"license": "cc-by-nc-4.0"}),
        ("README.md", {"filters": {"min_characters": 5}}),
        ("README.md", None),
    ],
)
def test_an_edited_file_that_would_go_stale_is_refused_before_any_work(
    crawl, inline, name, changes
):
    crawl.curate()
    with open(crawl.text / name, "a") as file:
        file.write("# Mine.\n")
    crawl.curate()
    before = result(crawl.text)
    if changes:
        crawl.settings["sources"]["web"] |= changes
    else:
        crawl.add("new", 3)
    inline.clear()
    with pytest.raises(SgtError, match=f"{name} has your edits, and would no longer fit"):
        crawl.curate(overwrite=True)
    assert result(crawl.text) == before and before[name].endswith(b"# Mine.\n") and not inline
    (crawl.text / name).unlink()
    crawl.curate(overwrite=True)
    assert result(crawl.text)[name] + b"# Mine.\n" != before[name]


def test_an_edited_recipe_that_lists_a_source_now_empty_is_refused(project, inline):
    project.add("a", 3)
    project.add("b", 3)
    project.curate()
    with open(project.text / "recipe.yaml", "a") as file:
        file.write("seed: 5\n")
    project.settings["sources"]["a"]["filters"] = {"min_characters": 9999}
    with pytest.raises(SgtError, match="has your edits"):
        project.curate(overwrite=True)


@pytest.mark.parametrize(
    "name", ["README.md", "recipe.yaml", "report.html", "data/web/mine.parquet"]
)
def test_a_file_of_the_users_is_never_replaced(crawl, inline, name):
    storage.write(f"{crawl.text}/{name}", b"mine")
    with pytest.raises(SgtError, match=f"{name} is in the way"):
        crawl.curate(overwrite=True)
    assert result(crawl.text) == {name: b"mine"} and not inline["tokenize"]


@pytest.mark.parametrize("to", ["out", "cache", "crawl", "."])
def test_it_needs_a_folder_of_its_own(crawl, inline, to):
    with pytest.raises(SgtError, match="a folder of its own"):
        crawl.curate(to)


def test_a_result_within_a_source_is_not_read_as_more_of_it(project, inline):
    texts = project.add("a", 9)
    project.curate("a/clean")
    project.curate("a/again")
    project.build()
    assert (
        sorted(project.texts())
        == sorted(texts)
        == sorted(r["text"] for r in project.kept("a/again"))
    )


def test_pruning_spares_pages_and_scores_while_a_result_needs_them(crawl, inline):
    crawl.curate()
    cached = set(crawl.folder.glob("cache/text/*"))
    crawl.add("other", 3)
    other = crawl.recipe(sources={"other": {"path": "other"}})
    succeed("cache", other, "--prune")
    assert set(crawl.folder.glob("cache/text/*")) == cached and len(cached) == 4
    storage.remove_folder(str(crawl.text))
    succeed("cache", other, "--prune")
    assert not list(crawl.folder.glob("cache/text/*"))


def test_to_and_through_s3(crawl, inline, bucket):
    crawl.curate()
    root = f"s3://{bucket.name}"
    curate(crawl.recipe(cache=f"{root}/cache"), f"{root}/text")
    remote, local = result(f"{root}/text"), result(crawl.text)
    assert f"path: {root}/text/data/web".encode() in remote.pop("recipe.yaml")
    assert local.pop("recipe.yaml") and remote == local


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_publishing_sends_the_text_and_the_card_and_no_path(crawl, inline, hub, format):
    crawl.curate(format=format)
    assert all(row["original"] for row in crawl.kept())
    assert publish(crawl.text, "team/text").blocks_uploaded == 1
    repo = hub.repos["team/text"]
    [data] = repo.files.keys() - {"README.md", ".sgt-curated.json"}
    if format == "parquet":
        rows = pq.read_table(io.BytesIO(repo.files[data])).to_pylist()
    else:
        rows = list(map(json.loads, gzip.decompress(repo.files[data]).splitlines()))
    names = ["local:web/" + row["shard"].rpartition("/")[2] for row in crawl.kept()]
    assert rows == [
        row | {"shard": name, "original": None}
        for row, name in zip(crawl.kept(), names, strict=True)
    ]
    assert repo.private and str(crawl.folder) not in str(repo.files)

    commits = len(repo.history)
    assert publish(crawl.text, "team/text").blocks_skipped == 1 and len(repo.history) == commits
    crawl.curate(format=format, dedup=False, overwrite=True)
    with pytest.raises(SgtError, match="holds other curated text"):
        publish(crawl.text, "team/text")
    before = repo.files[data]
    publish(crawl.text, "team/text", overwrite=True)
    assert repo.files[data] != before


def test_publishing_has_the_guards_that_blocks_have(crawl, inline, hub):
    crawl.curate()
    hub.add("team/open", {})
    hub.add("team/taken", {"data/train.parquet": b"theirs"}, private=True)
    with pytest.raises(SgtError, match="is public"):
        publish(crawl.text, "team/open")
    with pytest.raises(SgtError, match="is in the way"):
        publish(crawl.text, "team/taken", overwrite=True)
    crawl.settings["sources"]["web"]["redistribute"] = False
    crawl.curate()
    with pytest.raises(SgtError, match="redistribute: false"):
        publish(crawl.text, "team/new", public=True)
    assert "team/new" not in hub.repos and not hub.repos["team/open"].files
    assert Recipe.load(crawl.text / "recipe.yaml").unshareable == ["web"]
    flip(next(crawl.text.glob("data/*/*")), 99)
    with pytest.raises(SgtError, match="missing or damaged"):
        publish(crawl.text, "team/new")


def test_japanese_in_three_encodings_goes_through_curate_a_kill_build_and_verify(project, head):
    records, texts = in_three_encodings(12)
    (project.folder / "crawl").mkdir()
    for name, some in {"a": records[:9], "b": records[9:]}.items():
        (project.folder / f"crawl/{name}.warc.gz").write_bytes(archive(some))
    (project.folder / "f.py").write_text(HOLDING.format(last=texts[-1][-60:]))
    filters = {"language": "ja", "score": {"function": "f.py:scores", "min": 0}}
    project.settings["sources"] = {"web": {"path": "crawl", "filters": filters}}
    command = [*SGT, "curate", project.recipe(), "--to", project.text, "--address", head.address]
    (project.folder / "hold").touch()
    driver = subprocess.Popen(command)
    wait_for((project.folder / "held").exists, driver)
    driver.send_signal(signal.SIGKILL)
    driver.wait()
    (project.folder / "hold").unlink()
    again = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert again.returncode == 0 and "Reusing the extracted pages of 2" in again.stderr, (
        again.stderr
    )
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.curate("calm", cache="calm-cache")
        assert result(project.text) == result(project.folder / "calm")
        output = build(project.text / "recipe.yaml").output
    assert sorted(documents(output)) == sorted(texts) and verify(output, sample=12).ok

"""A build takes the documents that the user meant, each once and at its share."""

import gzip
import json
import os
import zipfile

import pytest

from sgt_ray import Recipe, SgtError, build
from sgt_ray.blocks.manifest import Manifest
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from tests.helpers import index, jsonl, parquet, succeed, texts_of

pytestmark = pytest.mark.usefixtures("inline")


def write(project, files):
    """Each file holds its own name, unless it comes with its content."""
    for name in files:
        (path := project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[name] if isinstance(files, dict) else jsonl([name]))


def read(project, path, **settings):
    project.build(overwrite=True, sources={"a": {"path": path}}, **settings)
    return sorted(project.texts())


def planned(project, **settings):
    return estimate(Recipe.load(project.recipe(**settings)), None, Progress())


def refused(project, name, **settings):
    """The refusal, which `plan` gives too, and which `allow` overrules."""
    with pytest.raises(SgtError, match=rf"allow: \[{name}\]") as refusal:
        project.build(**settings)
    assert not list(project.output.glob("*/*"))
    assert any(f"allow: [{name}]" in one for one in planned(project, **settings).refusals)
    assert any(name in one for one in project.build(allow=[name], **settings).warnings)
    return str(refusal.value)


def test_test_and_validation_files_are_left_out_unless_the_path_names_them(project):
    write(project, ["d/train-0.jsonl", "d/test-0.jsonl", "d/en/validation/0.jsonl"])
    counts = project.build(sources={"a": {"path": "d"}}).manifest.sources["a"]
    assert project.texts() == ["d/train-0.jsonl"]
    assert counts.files_left_out == {"evaluation_split": 2}
    assert read(project, "d/**/*.jsonl") == ["d/train-0.jsonl"]
    assert read(project, ["d", "d/test-*"]) == ["d/test-0.jsonl", "d/train-0.jsonl"]
    assert read(project, "d/en/validation") == ["d/en/validation/0.jsonl"]
    with pytest.raises(SgtError, match="only files named like a test or validation split"):
        read(project, "d/en")


@pytest.mark.parametrize(
    "names",
    [
        "train/0.jsonl test/0.jsonl validation/0.jsonl",
        "train.jsonl test.jsonl dev.jsonl",
        "train_data/0.jsonl test_data/0.jsonl validation-set/0.jsonl",
        "wiki_train/0.jsonl wiki_dev/0.jsonl",
        "wiki/train/0.jsonl wiki/test/0.jsonl wiki/old.jsonl.zip",
    ],
)
def test_what_init_writes_leaves_them_out_too(project, names):
    write(project, [f"data/{name}" for name in names.split()])
    succeed("init", project.folder / "data", "--to", project.path)
    build(Recipe.load(project.path, ["tokenizer=bytes.json", "output=out"]))
    assert project.texts() == [f"data/{names.split()[0]}"]


def test_a_path_exempts_only_the_split_that_it_names(project):
    write(project, ["dev/train.jsonl", "dev/test.jsonl", "validation/val-0.jsonl"])
    assert read(project, "dev") == ["dev/train.jsonl"]
    assert read(project, "validation") == ["validation/val-0.jsonl"]


def test_a_name_that_may_mean_a_split_is_for_the_user_to_judge(project):
    write(project, ["d/news.jsonl", "d/web-dev-blogs.jsonl"])
    assert "web-dev-blogs.jsonl" in refused(project, "unread_files", sources={"a": {"path": "d"}})
    assert read(project, ["d", "d/web-dev*"]) == ["d/news.jsonl", "d/web-dev-blogs.jsonl"]


@pytest.mark.parametrize("second", ["data/latest", "data/v1/a.jsonl.gz"])
def test_what_init_writes_reads_nothing_twice(project, second):
    write(project, {"data/v1/a.jsonl": jsonl(["once"])})
    if second.endswith(".gz"):
        write(project, {second: gzip.compress(jsonl(["once"]))})
    else:
        (project.folder / second).symlink_to("v1")
    succeed("init", project.folder / "data", "--to", project.path)
    build(Recipe.load(project.path, ["tokenizer=bytes.json", "output=out"]))
    assert project.texts() == ["once"]


@pytest.mark.parametrize("ending", ["txt", "md"])
def test_nor_are_many_small_files_passed_over(project, ending):
    write(project, {f"d/{i}.{ending}": b"a short text" for i in range(200)})
    write(project, {"d/a.jsonl": jsonl(["one"]), "d/.old/b.jsonl": jsonl(["two"])})
    assert "200 file(s)" in refused(project, "unread_files", sources={"a": {"path": "d"}})
    assert Manifest.read(str(project.output)).sources["a"].files_left_out["hidden"] == 1


def test_shards_of_another_kind_are_read_and_metadata_is_not(project):
    shards = {f"d/{i}.json": jsonl([f"json {i}"]) for i in range(5)}
    others = {"d/small.jsonl": jsonl(["small"]), "d/more.csv": b"text\ncell\n"}
    write(project, shards | others | {"d/stats.csv": b"n\n5\n", "d/info.json": b'{"rows": 5}'})
    assert read(project, "d") == ["cell", *(f"json {i}" for i in range(5)), "small"]


@pytest.mark.parametrize(
    "name", ["metal.zip", "b.jsonl.lz4", "part-00001", "news_summary.json", "book.txt"]
)
def test_a_file_that_may_hold_data_is_not_passed_over_unasked(project, name):
    content = json.dumps({"content": "words " * 500}).encode()
    write(project, {"d/a.jsonl": jsonl(["one"]), f"d/{name}": content, "d/README.md": content})
    project.settings["sources"]["a"] = {"path": "d"}
    message = refused(project, "unread_files")
    assert name in message and "README" not in message
    assert read(project, "d/*.jsonl") == ["one"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_linked_file_is_read_once(project, link):
    texts = project.add("a", 10)
    link(project.folder / "a/000.jsonl.gz", project.folder / "a/latest.jsonl.gz")
    assert project.build().manifest.sources["a"].files_left_out == {"link": 1}
    assert sorted(project.texts()) == sorted(texts)
    assert len(read(project, "a", allow=["repeated_files"])) == 15


def test_so_is_a_linked_folder(project):
    write(project, ["d/2026/a.jsonl"])
    (project.folder / "d/latest").symlink_to("2026")
    assert read(project, "d") == read(project, "d/*/*.jsonl") == ["d/2026/a.jsonl"]


def test_sources_that_share_files_are_refused(project, bucket):
    write(project, ["d/a.jsonl", "d/inner/b.jsonl"])
    bucket.put_object(Key="data/c.jsonl", Body=jsonl(["c"]))
    root = f"s3://{bucket.name}"
    paths = {"a": "d", "b": "d/inner", "c": f"{root}/data", "d": f"{root}/*/*"}
    project.settings["sources"] = {name: {"path": path} for name, path in paths.items()}
    message = refused(project, "repeated_files")
    assert "b.jsonl in 'a' and" in message and "c.jsonl in 'c' and" in message
    project.build(overwrite=True, dedup=True)
    assert sorted(project.texts()) == ["c", "d/a.jsonl", "d/inner/b.jsonl"]


@pytest.mark.parametrize(
    "copy",
    [{"d/a.jsonl.gz": gzip.compress(jsonl(["x"]))}, {"d/more/a.parquet": parquet({"text": ["x"]})}],
)
def test_so_is_a_file_in_two_forms(project, copy):
    write(project, {"d/a.jsonl": jsonl(["x"])} | copy)
    refused(project, "repeated_files", sources={"a": {"path": "d"}})


def test_but_not_other_data_under_the_same_name(project):
    write(project, {"d/web/0.jsonl": jsonl(["x"]), "d/books/0.parquet": parquet({"text": ["y"]})})
    assert read(project, "d") == ["x", "y"]


def test_nor_two_columns_of_one_file(project):
    project.add_file("a.jsonl", b'{"text": "one", "title": "two"}')
    titles = {"path": "a.jsonl", "text_field": "title"}
    assert not project.build(sources={"a": {"path": ["a.jsonl", "*.jsonl"]}, "b": titles}).warnings
    assert sorted(project.texts()) == ["one", "two"]


def test_an_earlier_output_is_no_input(project):
    project.add_file("a.jsonl", jsonl(["long enough", "no"]), filters={"min_characters": 5})
    project.build(output="earlier", cache="earlier-cache")
    assert read(project, "**/*.jsonl") == ["long enough", "no"]


@pytest.mark.parametrize(
    ("recipe", "source", "shards"),
    [(None, None, 8), ("all", None, 20), ("all", 3, 3), (99, None, 20)],
)
def test_a_small_quota_draws_on_several_shards(project, recipe, source, shards):
    project.add("a", [f"{i:09}" for i in range(4000)], shards=20)
    project.settings["sources"]["a"] |= {"min_shards": source} if source else {}
    settings = {"total_tokens": 1500} | ({"min_shards": recipe} if recipe else {})
    project.build(**settings)
    assert len({row["shard"] for row in index(project.output)}) == shards
    assert planned(project, cache="cold", **settings).sources["a"].shards_to_read == shards


def books(count=4, size=9000):
    return [f"book {i} " + "x" * size for i in range(count)]


@pytest.mark.parametrize(
    ("size", "total", "share"), [(20_000, {}, "0.0%"), (1500, {"total_tokens": 9000}, "16.8%")]
)
def test_a_source_that_would_miss_its_share_is_refused(project, size, total, share):
    project.add("web", 400, weight=90)
    project.add("books", books(size=size), weight=10)
    assert f"books would be {share} of train" in refused(project, "missed_shares", **total)


def test_so_is_a_val_split_far_from_its_size(project):
    project.add("books", books())
    assert "9,008 tokens, and not 500" in refused(
        project, "uneven_validation", validation_tokens=500
    )


def test_or_from_its_shares(project):
    project.add("web", 4000, weight=9)
    project.add("books", books(30, 900), weight=1)
    assert "books would be" in refused(project, "uneven_validation", validation_tokens=1500)


@pytest.mark.parametrize("later", [[], [{"name": "late", "tokens": 900, "weights": {"b": 1}}]])
def test_a_forgotten_weight_is_refused(project, inline, later):
    project.add("a", 100, weight=1)
    project.add("b", 100)
    project.settings["stages"] = [{"name": "main", "tokens": 900}, *later]
    with pytest.raises(SgtError, match=r"'b'.*`weight: 0`"):
        project.build()
    assert not inline["tokenize"]
    project.settings["sources"]["b"]["weight"] = 0
    assert not project.build().warnings


def test_plan_gives_all_refusals_at_once_and_fails(project, capsys):
    project.add("a", texts_of("a", 50), weight=1)
    zipfile.ZipFile(project.folder / "a/more.zip", "w").close()
    project.settings["sources"] |= {"b": {"path": "a", "weight": 1}, "c": {"path": "a"}}
    with pytest.raises(SgtError) as refusal:
        succeed("plan", project.recipe(stages=[{"name": "main", "tokens": 2000}]))
    assert all(word in str(refusal.value) for word in ("unread_files", "repeated_files", "'c'"))
    assert "to read" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["all", "lossy"])
def test_allow_takes_only_its_names(project, name):
    project.add("a", 5)
    with pytest.raises(SgtError, match=r"allow.*lossy_tokenizer"):
        project.build(allow=[name])

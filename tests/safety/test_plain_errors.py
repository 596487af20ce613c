"""A mistake is refused by its real cause, and what is no mistake passes."""

import json
import shutil
import tracemalloc

import pytest

from sgt_ray import Recipe, SgtError, build, storage, verify
from sgt_ray.pipeline.output.folder import Output
from tests.helpers import byte_tokenizer, in_process, parquet, texts_of, write_rows

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize("keys", [{}, {"near_duplicates": True, "validation_tokens": 300}])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_shard_whose_texts_all_encode_to_nothing(project, keys, in_memory):
    strip = {"type": "Strip", "strip_left": True, "strip_right": True}
    (project.folder / "bytes.json").write_text(json.dumps(byte_tokenizer() | {"normalizer": strip}))
    project.add("a", [*[" "] * 50, *texts_of("a", 50), *["\n"] * 50], shards=3)
    built = project.build(**keys, shuffle_in_memory=in_memory, allow="lossy_tokenizer")
    assert built.manifest.sources["a"].skipped["empty"] == 100 and verify(project.output).ok


def test_a_stage_that_is_added_after_a_move_blames_the_move(project, tmp_path_factory):
    (project.folder / "words.txt").write_text("spam")
    project.add("a", 100, filters={"blocklist": "words.txt"})
    stages = [{"name": "x", "tokens": 1000}, {"name": "y", "tokens": 1000}]
    project.build(stages=stages[:1])
    project.recipe(stages=stages)
    moved = shutil.copytree(project.folder, tmp_path_factory.mktemp("moved") / "project")
    with pytest.raises(SgtError, match=f"read 'a' from {project.folder}/a.*was moved") as refusal:
        build(moved / "recipe.yaml")
    assert "tokenizer" not in str(refusal.value)
    (project.folder / "bytes.json").write_text(json.dumps(byte_tokenizer(1)))
    with pytest.raises(SgtError, match="has another `tokenizer`"):
        project.build(stages=stages)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b'text\n"a" b\n', "the line's end expected after"), (b"text,\xff\na,b,c\n", "3 cell")],
)
def test_a_csv_error_shows_no_placeholder(project, content, words):
    project.add_file("a.csv", content)
    with pytest.raises(SgtError, match=words) as refusal:
        project.build()
    assert "\\ud" not in ascii(str(refusal.value))


@pytest.mark.parametrize("result", ["dict(enumerate(t))", "set(range(len(t)))", "'1' * len(t)"])
def test_a_score_function_that_gives_no_list(project, result):
    (project.folder / "f.py").write_text(f"def score(t):\n    return {result}\n")
    project.add("a", 9, filters={"score": {"function": "f.py:score", "min": 1}})
    with pytest.raises(SgtError, match="and not a list"):
        project.build()


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    ("cells", "value"), [([0, 1], "spam"), ([0, 1], True), ([True, False], "no")]
)
def test_a_where_that_could_never_match(project, name, cells, value):
    rows = [{"text": text, "label": cell} for text, cell in zip("ab", cells, strict=True)]
    content = {
        "a.parquet": parquet({"text": ["a", "b"], "label": cells}),
        "a.jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "a.csv": f"text,label\na,{cells[0]}\nb,{cells[1]}\n".encode(),
    }[name]
    project.add_file(name, content, filters={"where": {"label": {"not": [value, "NA"]}}})
    project.build(allow="unmatched_where", output="insisted")
    with pytest.raises(SgtError, match=r"compares 'label' with.*allow: \[unmatched_where\]"):
        project.build()


def test_a_column_of_text_may_hold_anything_later(project):
    rows = [{"text": "a", "title": "1"}] * 1200 + [{"text": "b", "title": "unknown"}]
    where = {"title": {"not": "unknown"}}
    project.add_file("a.jsonl", "\n".join(map(json.dumps, rows)).encode(), filters={"where": where})
    assert project.build().manifest.sources["only"].skipped == {"where": 1}


@pytest.mark.parametrize(
    "name", ["~", "~root", " ", "null", "<<", "*", "[ab]", "a\u2028b", "$HOME"]
)
@pytest.mark.parametrize("is_beside", [False, True])
def test_init_writes_a_path_that_leads_to_the_folder(tmp_path, capsys, name, is_beside):
    data = tmp_path / name
    for folder in (data, tmp_path / "a"):
        folder.mkdir()
        write_rows(folder / "rows.jsonl", [{"text": "Some words to read."}])
    in_process(capsys, "init", tmp_path if is_beside else data, "--to", tmp_path / "first.yaml")
    [path] = Recipe.load(tmp_path / "first.yaml").sources[name].path
    assert [file.url for file in storage.match(path)] == [f"{data}/rows.jsonl"]


def test_init_writes_a_path_that_leads_to_a_folder_in_s3(tmp_path, capsys, bucket):
    bucket.put_object(Key="data/[ab]/rows.jsonl", Body=b'{"text": "Some words to read."}')
    in_process(capsys, "init", f"s3://{bucket.name}/data", "--to", tmp_path / "first.yaml")
    [path] = Recipe.load(tmp_path / "first.yaml").sources["[ab]"].path
    assert [file.url for file in storage.match(path)] == [
        f"s3://{bucket.name}/data/[ab]/rows.jsonl"
    ]


@pytest.mark.parametrize("table", ["id,body\n1,{}\n2,{}", "body\n{}\n{}"])
@pytest.mark.parametrize("fence", ["```csv", "\ufeff\r\n```"])
def test_a_fence_around_a_csv_is_no_part_of_it(project, capsys, table, fence):
    texts = ["The first of the two texts in this table", "And the second of them"]
    (data := project.folder / "data").mkdir()
    (data / "a.csv").write_text(f"{fence}\n{table.format(*texts)}\n```\n\n")
    in_process(capsys, "init", data, "--to", file := project.folder / "first.yaml")
    build(Recipe.load(file, ["tokenizer=bytes.json", "output=out"]))
    assert sorted(project.texts()) == sorted(texts)


def test_init_keeps_the_addresses_of_machines_in_code(tmp_path, capsys):
    (tmp_path / "data/src").mkdir(parents=True)
    (tmp_path / "data/src/a.py").write_text("x = 1")
    in_process(capsys, "init", tmp_path / "data", "--to", file := tmp_path / "first.yaml")
    file.write_text(file.read_text().replace("# filters", "filters"))
    assert Recipe.load(file).sources["src"].filters.mask_pii == ["email", "phone"]


def test_a_label_changes_only_under_the_lock(project):
    project.add("a", 20)
    project.build()
    project.settings["sources"]["a"]["license"] = "MIT"
    before = (project.output / "manifest.json").read_bytes()
    with (
        storage.lock(f"{project.output}/.sgt-lock"),
        pytest.raises(SgtError, match="Another build"),
    ):
        project.build()
    assert (project.output / "manifest.json").read_bytes() == before
    assert project.build().manifest.recipe["sources"]["a"]["license"] == "MIT"


def test_skipped_rows_take_the_driver_next_to_no_memory(project, monkeypatch):
    monkeypatch.setattr("sgt_ray.sources.shard.PART_BYTES", 200_000)
    project.add_file("a.jsonl", b'{"text": "a"}\n{"x": 1}\n[]\n' * 20_000)
    keys = {"on_bad_row": "skip", "max_bad_row_share": 1, "dedup": True}
    project.build(**keys, output="first")
    peaks, finish = [], Output.finish
    monkeypatch.setattr(
        Output, "finish", lambda *a: peaks.append(tracemalloc.get_traced_memory()[1]) or finish(*a)
    )
    tracemalloc.start()
    try:
        project.build(**keys)
    finally:
        tracemalloc.stop()
    rows = [json.loads(line)["row"] for line in (project.output / "rejects.jsonl").open()]
    assert rows == [row for row in range(1, 60_001) if row % 3 != 1]
    assert peaks[0] < 200 * len(rows) and verify(project.output).ok


@pytest.mark.parametrize(
    ("own_groups", "files"),
    [
        ("0::/\n", {"memory.max": "37000\n"}),
        ("0::/job/step\n", {"job/memory.max": "37000", "job/step/memory.max": "max"}),
        ("3:cpu:/\n2:memory:/docker/1\n", {"memory/memory.limit_in_bytes": "37000"}),
    ],
)
def test_the_memory_guard_knows_the_containers_limit(project, monkeypatch, own_groups, files):
    for name, content in (files | {"own": own_groups}).items():
        storage.write(f"{project.folder}/cgroup/{name}", content.encode())
    monkeypatch.setattr("sgt_ray.memory_limit._GROUPS", project.folder / "cgroup")
    monkeypatch.setattr("sgt_ray.memory_limit._OWN_GROUPS", project.folder / "cgroup/own")
    project.add("a", 1500)
    with pytest.raises(SgtError, match="can plan 1,000"):
        project.build()

"""Parquet and Arrow."""

import io
import random

import pyarrow as pa
import pytest
from pyarrow import feather

from sgt_ray import Recipe, SgtError, storage, verify
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from tests.helpers import by_row, parquet

pytestmark = pytest.mark.usefixtures("inline")

CELLS = ["日本", None, "007", "日本", ""]
TYPES = {
    str(kind): pa.array(CELLS, kind)
    for kind in (
        *(pa.string(), pa.large_string(), pa.string_view()),
        *(pa.binary(), pa.large_binary(), pa.binary_view()),
    )
} | {
    "categorical": pa.array(CELLS).dictionary_encode(),
    "categorical bytes": pa.array(CELLS, pa.binary()).dictionary_encode(),
    "json": pa.array(CELLS, pa.json_()),
}


def arrow(columns, form=pa.ipc.new_stream, **options):
    table, content = pa.table(columns), io.BytesIO()
    with form(content, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)
    return content.getvalue()


WRITERS = {
    "a.parquet": parquet,
    "bare.parquet": lambda columns: parquet(columns, store_schema=False),
    "a.arrow": arrow,
    "a.feather": lambda columns: arrow(columns, pa.ipc.new_file, compression="zstd"),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kind", TYPES)
def test_text_in_any_type_of_column(project, name, kind):
    project.add_file(name, WRITERS[name]({"n": range(5), "text": TYPES[kind]}))
    assert project.build().manifest.sources["only"].skipped == {"empty": 2}
    assert by_row(project) == {1: "日本", 3: "007", 4: "日本"}


@pytest.mark.parametrize("name", WRITERS)
def test_nested_bytes_in_another_encoding(project, name):
    pages = [{"n": 1, "body": {"raw": "日本".encode("cp932")}}, None, {"n": 2, "body": None}]
    content = WRITERS[name]({"page": pages})
    project.add_file(name, content, text_field="page.body.raw", encoding="cp932")
    project.build()
    assert by_row(project) == {1: "日本"}


def test_a_folder_as_datasets_saves_it_gives_only_its_training_split(project):
    files = {"dataset_dict.json": b"{}", "train/cache-0a1b.arrow": arrow({"indices": [0]})}
    for split in ("train", "test"):
        files |= {f"{split}/{name}.json": b"{\n}" for name in ("state", "dataset_info")}
        files[f"{split}/data-00000-of-00001.arrow"] = arrow({"text": [split]})
        (project.folder / "saved" / split).mkdir(parents=True)
    for name, content in files.items():
        (project.folder / "saved" / name).write_bytes(content)
    project.build(sources={"a": {"path": "saved"}})
    assert project.texts() == ["train"]
    assert verify(project.output, sample=2).faults == []
    project.build(sources={"a": {"path": "saved/test"}}, overwrite=True)
    assert project.texts() == ["test"]


WHOLE = arrow({"text": list("abcd")})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WHOLE[:-20], "truncated"),
        (arrow({"text": list("ab")})[:-8], "its stream has no end"),
        (WHOLE + WHOLE, "more follows"),
        (WHOLE.replace(b"\1\0\0\0\2\0\0\0", b"\1\0\0\x7f\2\0\0\0"), "corrupt"),
        (arrow({"body": ["a"]}), r"no column 'text'.*\['body'\]"),
        (arrow({"text": [["a"]]}), "holds list<item: string>, not strings"),
    ],
)
def test_a_faulty_arrow_file_is_always_an_error(project, content, cause):
    project.add_file("a.arrow", content)
    with pytest.raises(SgtError, match=f"a.arrow: .*{cause}"):
        project.build(on_bad_row="skip")


def test_parquet_reads_only_the_columns_that_are_needed(project, monkeypatch):
    meta = [{"n": n, "html": random.Random(n).randbytes(2_000_000)} for n in (1, 2)]
    project.add_file("a.parquet", parquet({"text": ["a", "b"], "meta": meta}))
    project.settings["sources"]["only"]["filters"] = {"where": {"meta.n": 2}}
    sizes, read = [], storage.local._Unchanged.read

    def counting(self, *size):
        sizes.append(len(content := read(self, *size)))
        return content

    monkeypatch.setattr(storage.local._Unchanged, "read", counting)
    project.build()
    assert project.texts() == ["b"] and 0 < sum(sizes) < 1_000_000


def test_plan_reads_only_a_sample_of_one_large_batch(project, monkeypatch):
    monkeypatch.setattr("sgt_ray.forecast.estimate._SAMPLE_BYTES", 3000)
    content = io.BytesIO()
    feather.write_feather(pa.table({"text": [f"{i:099}" for i in range(9000)]}), content)
    project.add_file("a.feather", content.getvalue())
    source = estimate(Recipe.load(project.recipe()), None, Progress()).sources["only"]
    assert not source.exact and source.tokens == pytest.approx(900_000, rel=0.01)

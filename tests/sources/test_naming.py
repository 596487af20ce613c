import numpy as np
import pytest

from sgt_ray import SgtError, verify
from sgt_ray.sources.naming import shards_among
from sgt_ray.sources.splits import evaluation_files
from sgt_ray.storage import File
from tests.helpers import EOS


@pytest.mark.parametrize(
    ("names", "format", "chosen"),
    [
        ("a.jsonl.gz b.json stats.csv c.arrow", None, "a.jsonl.gz"),
        ("a.json stats.csv", None, "a.json"),
        ("state.json", None, "state.json"),
        ("city.json state.json", None, "city.json state.json"),
        ("0.bin README.md LICENSE meta.json", "tokens", "0.bin"),
        ("part-0.npy part-0.csv.gz", None, "part-0.npy"),
        ("a.csv b.tsv.gz README.md", None, "a.csv b.tsv.gz"),
        ("a.csv b.json", "csv", "a.csv"),
        ("a.csv b.py", "text", "a.csv b.py"),
        ("a.txt", None, ""),
    ],
)
def test_which_files_of_a_folder_are_its_shards(names, format, chosen):
    files = [File(f"/{name}", 1, "") for name in names.split()]
    assert [file.name[1:] for file in shards_among(files, format)] == chosen.split()


@pytest.mark.parametrize(
    ("format", "splits", "others"),
    [
        (
            "jsonl",
            "test-00000.parquet c4-validation.00000.json.gz dev.csv en/val_1.jsonl split=eval/0",
            "train.jsonl latest.jsonl medieval.csv developers/0.jsonl value.csv",
        ),
        (
            "jsonl",
            "holdout.jsonl testdata.jsonl devtest.csv wikiTest.jsonl wiki_valid-01.jsonl.gz",
            "a.jsonl dev.to.jsonl web-dev-blogs.jsonl unit-tests.jsonl val-d-isere.jsonl",
        ),
        ("jsonl", "test_questions.jsonl wiki_dev/0.jsonl", "wiki_train/0.jsonl contest.jsonl"),
        ("text", "test.en valid.en", "train.en train.py test.py"),
        ("text", "corpus_test.txt corpus-valid.txt", "corpus.txt a.go a_test.go"),
        ("text", "test/0.md", "train/0.md docs/testing.md docs/dev-guide.md"),
        ("text", "test/pos/0.txt wiki.valid.raw test.txt", "tests/a.py a_test.go a/test.txt"),
        ("text", "ja/test/0.md wiki_test.txt valid-00.txt", "ja/train/0.md latest.md"),
    ],
)
def test_names_of_evaluation_splits(format, splits, others):
    def found(names):
        files = [File(f"s3://test/dev/set/{name}", 1, "") for name in names.split()]
        chosen, _ = evaluation_files(files, "s3://test/dev/set", format == "text")
        return {file.url.removeprefix("s3://test/dev/set/") for file in chosen}

    assert found(others) == set()
    assert found(f"{others} {splits}") == set(splits.split())


@pytest.mark.parametrize("suffix", ["npy", "bin"])
@pytest.mark.parametrize(("dtype", "wrong"), [("uint16", "uint32"), ("uint32", "uint16")])
def test_token_files_without_a_header_need_the_right_dtype(project, inline, suffix, dtype, wrong):
    texts = ["the first of the documents", "and one that runs over two files"]
    tokens = np.array([token for text in texts for token in [*text.encode(), EOS]], dtype)
    (project.folder / "dolma").mkdir()
    for number, part in enumerate([tokens[:40], tokens[:0], tokens[40:]]):
        part.tofile(project.folder / f"dolma/part-{number}.{suffix}")
    for settings in ({"format": "tokens"}, {"dtype": wrong}):
        with pytest.raises(SgtError, match=f"part-0.{suffix}: .*`dtype"):
            project.build(sources={"a": {"path": "dolma", **settings}})
    project.build(sources={"a": {"path": "dolma", "dtype": dtype}})
    assert sorted(project.texts()) == sorted(texts)
    assert verify(project.output, sample=2).faults == []

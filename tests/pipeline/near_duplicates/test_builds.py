"""`near_duplicates` in whole builds."""

import json
import os
import random
from itertools import combinations

import pyarrow.parquet as pq
import pytest

from sgt_ray import Recipe, SgtError, verify
from sgt_ray.report.page import write_report
from tests.helpers import contents, flip, index, mtimes, succeed

pytestmark = pytest.mark.usefixtures("inline")


def page(rng, size=600, letters="abcdefghijklmnopqrstuvwxyz "):
    return "".join(rng.choices(letters, k=size))


def edited(rng, text, edits=2):
    letters = list(text)
    for place in rng.sample(range(len(text)), edits):
        letters[place] = rng.choice("0123456789")
    return "".join(letters)


def jaccard(*texts):
    a, b = map(ngrams, texts)
    return len(a & b) / len(a | b)


def ngrams(text):
    bare = text.replace(" ", "") + "\0\0\0"
    return {gram for at in range(len(bare)) if len(gram := bare[at : at + 12].encode()[:12]) == 12}


def matches(project):
    return pq.read_table(project.output / "matches.parquet").to_pylist()


@pytest.fixture
def mirrored(project):
    """`a` has 60 pages and copies of ten of them. `b` has copies of thirty, and 20 of its own."""
    rng = random.Random(0)
    pages = [page(rng) for _ in range(80)]
    project.add("a", pages[:60] + [edited(rng, text) for text in pages[:10]], shards=4)
    project.add("b", [edited(rng, text) for text in pages[:30]] + pages[59:], shards=3)
    project.settings["near_duplicates"] = True
    return pages


@pytest.mark.parametrize(("setting", "limit"), [(True, 0.8), (0.9, 0.9), (0.6, 0.6)])
def test_recall_against_brute_force(project, setting, limit):
    rng = random.Random(1)
    pages = [page(rng, rng.choice([200, 900]), "あいうえおバパスabc ") for _ in range(600)]
    copies = [edited(rng, text, rng.randrange(1, len(text) // 9)) for text in pages]
    project.add("a", pages + copies, shards=5)
    project.build(near_duplicates=setting, block_tokens="1M")
    kept = set(project.texts())
    assert kept >= set(pages)
    judged = [(jaccard(a, b), b not in kept) for a, b in zip(pages, copies, strict=True)]
    alike = [is_dropped for similarity, is_dropped in judged if similarity >= limit]
    unlike = [is_dropped for similarity, is_dropped in judged if similarity < limit - 0.15]
    assert len(alike) > 20 and sum(alike) >= 0.93 * len(alike)
    assert len(unlike) > 20 and not any(unlike)
    assert all(is_dropped for similarity, is_dropped in judged if similarity > limit + 0.12)


def test_the_earliest_copy_stays_and_each_drop_is_traced(project, mirrored):
    sources = project.build().manifest.sources
    assert sorted(project.texts()) == sorted(mirrored)
    assert sources["a"].skipped == {"near_duplicate": 10}
    assert sources["b"].skipped == {"near_duplicate": 30, "duplicate": 1}
    places = [(row["shard"], row["row"]) for row in index(project.output)]
    texts = dict(zip(places, project.texts(), strict=True))
    rows = matches(project)
    originals = [texts[row["match_shard"], row["match_row"]] for row in rows]
    assert originals == mirrored[:10] + mirrored[:30]
    assert (rows[10]["shard"], rows[10]["row"]) == (f"{project.folder}/b/000.jsonl.gz", 1)
    assert all(row["reason"] == "near_duplicate" and row["similarity"] > 0.85 for row in rows)
    assert verify(project.output, sample=9).faults == []


def test_the_report_shows_overlap_clusters_and_pairs(project, mirrored):
    project.add("c", [f"<script>{mirrored[0]}"])
    project.build()
    write_report(project.output)
    report = (project.output / "report.html").read_text()
    assert "<tr><td>b<td>30 (58.82%)<td>0 (0.00%)<td>0 (0.00%)" in report
    assert "a/000.jsonl.gz, row 1<td>3\n" in report
    assert f"<pre>{mirrored[0][:400]}</pre>" in report and "<script>" not in report


def test_quotas_are_met_and_no_copy_of_a_validation_document_is_trained_on(project):
    rng = random.Random(2)
    pages = [page(rng, 300) for _ in range(100)]
    project.add("a", [edited(rng, text, 1) for text in pages * 3], shards=30, weight=1)
    project.add("b", [page(rng, 300) for _ in range(100)], shards=10, weight=1)
    built = project.build(near_duplicates=True, total_tokens=40_000, validation_tokens=6000)
    assert built.manifest.splits["train"].tokens == 40_000
    assert built.manifest.sources["a"].used.tokens == pytest.approx(20_000, abs=301)
    assert built.manifest.sources["a"].epochs <= 1
    texts = project.texts() + project.texts("val")
    assert max(jaccard(*pair) for pair in combinations(texts, 2)) < 0.5


def test_neither_tokens_nor_signatures_are_made_twice(project, mirrored, capsys):
    project.build(near_duplicates=None)
    assert project.build(overwrite=True).shards_tokenized == 0
    before = mtimes(project.folder, "cache/tokens/*")
    assert sum(path.suffix == ".minhash" for path in before) == 7
    project.build(overwrite=True, near_duplicates=1)
    assert (
        len(project.texts()) > 110
        and mtimes(project.folder, "cache/tokens/*").items() > before.items()
    )

    project.build(overwrite=True, sources={"a": {"path": "a"}})
    succeed("cache", project.path, "--prune")
    assert len(list(project.folder.glob("cache/tokens/*.minhash"))) == 4


def test_a_new_seed_repeats_no_search(project, mirrored, inline):
    project.build()
    expected, searched = matches(project), len(inline["minhash"])
    project.build(overwrite=True, seed=5)
    assert matches(project) == expected != [] and len(inline["minhash"]) == searched


@pytest.mark.parametrize("tokenizer", ["bytes.json", "google-bert/bert-base-uncased"])
def test_signing_while_tokenizing_equals_signing_the_cache(project, monkeypatch, tokenizer):
    monkeypatch.setattr("sgt_ray.documents._BATCH_CHARACTERS", 300)
    monkeypatch.setattr("sgt_ray.pipeline.tokenize.segments._SEGMENT_TOKENS", 200)
    monkeypatch.setattr("sgt_ray.pipeline.near_duplicates.signature_files._MOST_DOCUMENTS", 7)
    project.add("a", [f"Café {n} \ud800 " * (n % 9) + "\u200b" for n in range(60)])
    project.settings |= {"tokenizer": tokenizer, "allow": ["lossy_tokenizer"]}
    project.build(cache="later")
    project.build(cache="later", near_duplicates=True, overwrite=True)
    monkeypatch.delattr("sgt_ray.pipeline.near_duplicates.signature_files.SignatureFile.make")
    project.build(cache="at_once", near_duplicates=True, output="other")
    later, at_once = (
        contents(project.folder / name, "*/*.minhash") for name in ("later", "at_once")
    )
    assert later == at_once and len(later) > 3


def test_neither_the_jobs_sizes_nor_damage_change_the_result(project, mirrored, monkeypatch):
    def result(output):
        project.build(output=output)
        return contents(project.folder / output, "**/*.[np][pa][yr]*")

    expected = result("whole")
    assert "matches.parquet" in expected
    first, second, *_ = sorted(project.folder.glob("cache/tokens/*.minhash"))
    whole = first.read_bytes()
    flip(first, 3)
    for verdicts in project.folder.glob("cache/tokens/*.verdicts"):
        flip(verdicts, 3)
    second.unlink()
    flip(second.with_name(second.name.replace("0.minhash", "tokens")), 3)
    assert result("mended") == expected and first.read_bytes() == whole

    project.settings["cache"] = "other"
    for name, value in {
        "documents._BATCH_CHARACTERS": 1500,
        "pipeline.tokenize.segments._SEGMENT_TOKENS": 2000,
        "pipeline.near_duplicates.signature_files._MOST_DOCUMENTS": 7,
        "pipeline.near_duplicates.step._DOCUMENTS_IN_A_JOB": 20,
        "pipeline.near_duplicates.step._BUCKETS_IN_A_PARTITION": 300,
        "pipeline.near_duplicates.groups._DOCUMENTS_IN_A_JOB": 9,
    }.items():
        monkeypatch.setattr(f"sgt_ray.{name}", value)
    assert result("in_pieces") == expected


@pytest.mark.parametrize("texts", [["a", "b", "ab", "abc"], ["abcde", "abcdf", "x" * 9]])
def test_short_documents_stay(project, texts):
    project.add("a", texts)
    project.build(near_duplicates=True)
    assert sorted(project.texts()) == sorted(texts) and matches(project) == []


def test_a_text_file_is_named_and_a_cache_can_be_in_s3(project, bucket):
    (project.folder / "notes").mkdir()
    text = page(random.Random(3))
    for name, content in {"a": "Other.", "b": text, "c": f"Mirror: {text}"}.items():
        (project.folder / f"notes/{name}.txt").write_text(content)
    notes = {"notes": {"path": "notes", "format": "text"}}
    project.build(sources=notes, near_duplicates=True, cache=f"s3://{bucket.name}/cache")
    [row] = matches(project)
    assert (row["shard"][-5:], row["match_shard"][-5:], row["row"]) == ("c.txt", "b.txt", 1)
    assert json.loads((project.output / "dropped.jsonl").read_text())["text"][:8] == "Mirror: "


@pytest.mark.parametrize("damage", [lambda path: flip(path, 60), os.unlink])
def test_the_report_names_a_list_of_matches_that_is_damaged(project, mirrored, damage):
    project.build()
    damage(project.output / "matches.parquet")
    with pytest.raises(SgtError, match=r"matches.parquet is missing or damaged"):
        write_report(project.output)


@pytest.mark.parametrize("value", [0.2, 80, "often"])
def test_a_similarity_that_cannot_serve_is_refused(project, value):
    project.add("a", 2)
    with pytest.raises(SgtError, match="near_duplicates: "):
        Recipe.load(project.recipe(near_duplicates=value))

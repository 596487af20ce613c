"""What `sgt curate` keeps, lists and shows."""

import html
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from sgt_ray import Recipe, SgtError, build, verify
from sgt_ray.sources import pages
from tests.helpers import documents, in_process, jsonl, write_rows
from tests.web import archive, japanese, page, prose, record, response

pytestmark = pytest.mark.usefixtures("inline")

QUESTION = "Which of these rivers flows through the oldest market town of the northern hills?"
SCORER = """
log = open(__file__ + ".log", "a", buffering=1)

def lengths(texts):
    log.writelines(repr(text) + "\\n" for text in texts)
    return [len(text) for text in texts]
"""


@pytest.fixture
def messy(project, monkeypatch):
    """Sources of three formats, in several parts, with something for each rule to drop."""
    monkeypatch.setattr("sgt_ray.sources.shard.PART_BYTES", 3000)
    monkeypatch.setattr("sgt_ray.curation.tables.GROUP_CHARACTERS", 1500)
    monkeypatch.setattr("sgt_ray.curation.writer._FILE_BYTES", 6000)
    texts = [prose(number) for number in range(40)]
    texts += [texts[3], texts[7].upper(), "", "short", f"{prose(50)} {QUESTION}", japanese(0)]
    texts += [
        f"{prose(51)} Write to ann@example.org.",
        f"{prose(52)} Casino!",
        f"\ud800 {prose(53)}",
    ]
    (project.folder / "a.jsonl").write_bytes(jsonl(texts) + b"not json\n" + jsonl([prose(54)]))
    crawl = [
        record(b"", "warcinfo"),
        response(page(texts[5])),
        response(page(prose(60)), "http://me:pw@b.org/"),
    ]
    (project.folder / "b.warc.gz").write_bytes(archive([*crawl, response("", status=301)]))
    (project.folder / "c").mkdir()
    for number, text in enumerate([prose(70), texts[9], ""]):
        (project.folder / f"c/{number}.txt").write_text(text)
    (project.folder / "words.txt").write_text("casino")
    write_rows(project.folder / "exam.jsonl", [{"question": QUESTION}])
    filters = {"mask_pii": True, "min_characters": 20, "blocklist": "words.txt", "language": "en"}
    project.settings |= {
        "near_duplicates": True,
        "decontaminate": "exam.jsonl",
        "on_bad_row": "skip",
    }
    project.settings["sources"] = {
        "a": {"path": "a.jsonl", "filters": filters, "license": "mit | <b>"},
        "the b/..": {"path": "b.warc.gz"},
        "test": {"path": "c", "format": "text"},
    }
    project.originals = texts
    return project


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_building_from_the_text_gives_the_documents_of_the_original(messy, format):
    curated = messy.curate(format=format, validation_tokens=3000, allow=["uneven_validation"])
    original = build(messy.path)
    again = build(messy.text / "recipe.yaml")
    for split in ("train", "val"):
        assert documents(again.output, split) == messy.texts(split)
    assert sorted(row["text"] for row in messy.kept()) == sorted(messy.texts() + messy.texts("val"))
    for name, counts in curated.sources.items():
        skipped = Counter(original.manifest.sources[name].skipped)
        skipped["duplicate"] += skipped.pop("validation_copy", 0)
        assert counts.dropped == +skipped
    assert verify(again.output, sample=99).ok


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_the_twins_of_a_val_document_stay_out_of_train_after_curating_too(project, format):
    texts = [f"{prose(number, 2)} Write to ann{number}@example.org." for number in range(60)]
    project.add("masked", texts, filters={"mask_pii": True})
    project.add("plain", texts, 3)
    write_rows(
        project.folder / "c.jsonl", [{"q": prose(-n, 1), "a": prose(-n, 3)} for n in range(99, 160)]
    )
    project.settings["sources"] |= {name: {"path": "c.jsonl", "text_field": name} for name in "qa"}
    project.curate(format=format)  # The val split is asked for only afterwards.
    original = project.build(validation_tokens=6000)
    again = build(Recipe.load(project.text / "recipe.yaml", ["validation_tokens=6000"]))
    assert all(one.skipped["validation_copy"] for one in original.manifest.sources.values())
    for split in ("train", "val"):
        assert documents(again.output, split) == project.texts(split)


def test_every_row_is_kept_or_listed_with_its_rule_value_and_limit(messy):
    messy.curate()
    kept, dropped = messy.kept(), messy.dropped()
    places = sorted((Path(row["shard"]).name, row["row"]) for row in kept + dropped)
    rows = {"0.txt": 1, "1.txt": 1, "2.txt": 1, "a.jsonl": 51, "b.warc.gz": 4}
    assert places == [(name, row) for name, count in rows.items() for row in range(1, count + 1)]
    for row in kept:
        if row["source"] == "a" and row["row"] <= 40:
            assert row["text"] == messy.originals[row["row"] - 1]
    assert [row["url"] for row in kept if row["url"]] == ["http://b.org/"]
    why = {
        r["row"]: (r["reason"], r["value"], r["limit"], r["detail"])
        for r in dropped
        if r["source"] == "a"
    }
    near = 98 / 128
    assert why.pop(45)[:2] == ("contaminated", 1) and why.pop(50)[0] == "invalid_json"
    assert why == {
        41: ("duplicate", 1, near, None),
        42: ("near_duplicate", 1, near, f"{messy.folder}/a.jsonl, row 8"),
        43: ("empty", None, None, None),
        44: ("too_short", 5, 20, None),
        46: ("language", None, None, "ja"),
        48: ("blocklist", None, None, "casino"),
    }


def test_files_are_of_even_size_and_datasets_opens_the_folder(messy, tmp_path):
    import datasets
    import pyarrow.parquet as pq

    messy.curate()
    sizes = [
        sum(map(len, pq.read_table(p)["text"].to_pylist())) for p in messy.text.glob("data/a/*")
    ]
    assert len(sizes) == 5 and max(sizes) - min(sizes) < 2 * max(map(len, messy.originals))
    messy.curate("lines", "jsonl")
    for folder in ("text", "lines"):
        options = {"split": "train", "cache_dir": tmp_path / "datasets"}
        loaded = datasets.load_dataset(str(messy.folder / folder), **options)
        assert sorted(map(str, loaded)) == sorted(map(str, messy.kept()))
    assert len(datasets.load_dataset(str(messy.text), "test", **options)) == 1


def test_the_report_shows_both_sides_of_each_limit_and_nothing_that_was_held_back(project):
    (project.folder / "f.py").write_text(
        "f = lambda text: None if 'PRIVATE' in text else text.replace('SECRET', '')"
    )
    (project.folder / "d.txt").write_text("bad.org")
    rows = [{"text": f"<i>{'x' * n} SECRET ann@example.org"} for n in range(60)]
    rows += [
        {"text": "PRIVATE"},
        {"text": "SECRET", "consent": False},
        {"text": "SECRET", "url": "bad.org"},
    ]
    write_rows(
        project.folder / "a.jsonl",
        [
            {"consent": True, "url": "a.org/?to=ann%40example.org&tel=090-1234-5678"} | row
            for row in rows
        ],
    )
    filters = {"where": {"consent": True}, "url_blocklist": "d.txt", "transform": "f.py:f"}
    filters |= {
        "mask_pii": True,
        "min_characters": 50,
        "quality": {"preset": "code", "min_syntax_share": 0.04},
    }
    project.curate(sources={"a": {"path": "a.jsonl", "filters": filters}})
    report = (project.text / "report.html").read_text()
    everything = report + str(project.kept()) + str(project.dropped())
    assert not re.search("SECRET|PRIVATE|ann[@%]|1234-5678", everything) and "<i>" not in report
    sections = {re.search("<b>(.*?)</b>", one)[1]: one for one in report.split("<details")[1:]}
    assert {"where", "url_blocklist", "transform", "quality:max_line_length"} < sections.keys()
    short = sections["too_short"]
    shown = re.findall(
        r"(Passed|Dropped): a.jsonl, row \d+ \((\d+)\)</p>\s*<pre>(.*?)</pre>", short
    )
    sides = [("Passed", n) for n in (50, 51, 52)] + [("Dropped", n) for n in (49, 48, 47)]
    assert [(side, int(value)) for side, value, _ in shown] == sides
    assert all(len(html.unescape(text)) == int(value) for _, value, text in shown)
    bars = [tuple(map(int, bar)) for bar in re.findall(r"(\d+) passed, (\d+) dropped", short)]
    dropped = sum(row["reason"] == "too_short" for row in project.dropped())
    assert (
        list(map(sum, zip(*bars, strict=True))) == [60 - dropped, dropped] and "limit 50" in short
    )
    for row in project.dropped():
        if row["reason"].startswith("quality"):
            assert row["value"] < row["limit"]


def test_nothing_is_extracted_or_scored_twice_whatever_changes(project, monkeypatch):
    extracted, main_text = [], pages.main_text
    monkeypatch.setattr(pages, "main_text", lambda *a: extracted.append(1) or main_text(*a))
    texts = [prose(number, number + 1) for number in range(12)]
    texts[5] += " Casino."
    texts[6] += f" {QUESTION}"
    project.add_file("a.warc.gz", archive(response(page(text)) for text in [*texts, texts[9]]))
    (project.folder / "f.py").write_text(SCORER)
    (project.folder / "words.txt").write_text("casino")
    write_rows(project.folder / "exam.jsonl", [{"question": QUESTION}])
    log = project.folder / "f.py.log"

    def scored(score, settings=None, **filters):
        log.write_text("")
        filters["score"] = {"function": "f.py:lengths"} | score
        project.settings["sources"]["only"]["filters"] = filters
        project.curate(overwrite=True, **settings or {})
        assert all(row["score"] == len(row["text"]) for row in project.kept())
        return sorted(texts.index(eval(line)) for line in log.read_text().splitlines())

    strict = {"min_characters": len(texts[4]), "blocklist": "words.txt"}
    assert scored({"min": 0}, **strict) == [4, *range(6, 12)]
    assert scored({"min": len(texts[8])}, {"decontaminate": "exam.jsonl"}, **strict) == []
    assert len(project.kept()) == 5
    assert scored({"top": 0.5}, min_characters=len(texts[2])) == [2, 3, 5]
    assert len(extracted) == 13
    (project.folder / "f.py").write_text(f"{SCORER}# Another function.")
    assert scored({"min": 0}) == list(range(12))


def test_scores_are_given_again_when_a_file_that_they_rest_on_changes(project):
    (project.folder / "f.py").write_text(
        "import pathlib\n"
        "f = lambda texts: [int(pathlib.Path(__file__).with_name('n').read_text())] * len(texts)"
    )
    project.add("a", 4, filters={"score": {"function": "f.py:f", "min": 0}})
    (project.folder / "n").write_text("1")
    project.curate()
    project.curate("from-the-cache")
    (project.folder / "n").write_text("2")
    with pytest.raises(SgtError, match="/n has changed"):
        project.curate("from-the-cache")
    project.curate(overwrite=True)
    assert {row["score"] for row in project.kept()} == {2}


@pytest.mark.parametrize(("top", "count"), [(0.1, 10), (0.35, 35), (0.001, 1), (1, 100)])
def test_top_keeps_the_best_share_of_the_whole_source_also_among_equals(project, top, count):
    (project.folder / "f.py").write_text("f = lambda texts: [int(text) // 20 for text in texts]")
    project.add(
        "a", list(map(str, range(100))), 4, filters={"score": {"function": "f.py:f", "top": top}}
    )
    project.curate()
    best = sorted(number // 20 for number in range(100))[-count:]
    assert sorted(row["score"] for row in project.kept()) == best
    assert all(row["value"] <= row["limit"] == best[0] for row in project.dropped())


@pytest.mark.parametrize("job_bytes", [300, 10**9])
def test_repeated_lines_are_counted_exactly_in_each_source(project, monkeypatch, job_bytes):
    monkeypatch.setattr("sgt_ray.curation.repeated_lines._BYTES_IN_A_JOB", job_bytes)
    rng = random.Random(0)
    lines = [[f"line {int(rng.paretovariate(0.5))}" for _ in range(3)] for _ in range(90)]
    project.add("a", ["\n".join(own) for own in lines], 5, filters={"repeated_lines": 3})
    project.add("b", ["line 1\nline 2"] * 3, filters={"repeated_lines": 3})
    curated = project.curate()
    counts = Counter(line for own in lines for line in set(own))
    assert {3, 4} <= set(counts.values())
    left = ["\n".join(line for line in own if counts[line] <= 3) for own in lines]
    assert [row["text"] for row in project.kept()] == [*filter(None, left), *["line 1\nline 2"] * 3]
    assert curated.sources["a"].dropped == {"repeated_lines": left.count("")}
    assert all(row["value"] > row["limit"] == 3 for row in project.dropped())
    report = (project.text / "report.html").read_text()
    shown = re.findall(r"(Passed|Dropped): .*? \((\d+)\)</p>\s*<pre>(line \d+)<", report)[:6]
    assert shown == [(side, str(counts[line]), line) for side, _, line in shown]
    assert [int(count) for _, count, _ in shown] == [3, 3, 3, 4, 4, 4]


def test_repeated_lines_spare_braces_and_a_page_that_was_copied(project):
    texts = [f"{prose(n)}\n\nWe use cookies. \n\nf() {{\n{n}\n}}" for n in range(4)]
    texts += [f"{prose(9)}\nSay {'hi' * n}\nWe use cookies." for n in range(5)]
    texts.append("We use cookies.\nWe use cookies.\nTiny")
    project.add("a", texts, filters={"repeated_lines": 4, "min_characters": 9})
    project.curate(near_duplicates=True)
    kept = [f"{prose(n)}\n\nf() {{\n{n}\n}}" for n in range(4)] + [f"{prose(9)}\nSay "]
    assert [row["text"] for row in project.kept()] == kept
    assert [row["reason"] for row in project.dropped()] == ["near_duplicate"] * 4 + ["too_short"]


@pytest.mark.parametrize(
    "filters", [{"repeated_lines": 6}, {"score": {"function": "f.py:f", "top": 0.1}}]
)
def test_a_build_refuses_what_only_curate_takes(project, inline, filters, capsys):
    (project.folder / "f.py").write_text("f = lambda texts: [1] * len(texts)")
    project.add("a", 9, filters=filters)
    with pytest.raises(SgtError, match="Run `sgt curate"):
        project.build()
    assert not inline["tokenize"] and not project.output.exists()
    assert "Only `sgt curate`" in str(in_process(capsys, "plan", project.path)["warnings"])


def test_repeated_lines_are_refused_for_code(project):
    project.add("a", 9, language="code", filters={"repeated_lines": 6})
    with pytest.raises(SgtError, match="would ruin code"):
        project.curate()


def test_a_source_of_which_nothing_stays_is_still_explained(project, capsys):
    project.add("a", 9, filters={"min_characters": 9999})
    project.add("b", 9)
    result = in_process(capsys, "curate", project.recipe(dedup=True), "--to", project.text)
    assert [one["documents"] for one in result["sources"].values()] == [0, 9]
    assert "No document of 'a'" in result["warnings"][0] and len(project.dropped()) == 9
    assert list(build(project.text / "recipe.yaml").manifest.sources) == ["b"]

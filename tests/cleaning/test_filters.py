import json

import pytest

from sgt_ray import SgtError, verify
from sgt_ray.progress import Progress
from tests.helpers import kept, texts_of

pytestmark = pytest.mark.usefixtures("inline")


def test_lengths_are_in_characters_and_drops_keep_a_few_examples(project):
    texts = ["日本語", "four", "fives", *"abcdefgh"]
    result = kept(project, texts, min_characters=3, max_characters=4)
    assert result == (["four", "日本語"], {"too_long": 1, "too_short": 8})
    examples = map(json.loads, (project.output / "dropped.jsonl").read_text().splitlines())
    assert [(e["row"], e["text"]) for e in examples] == [(3, "fives"), (4, "a"), (5, "b"), (6, "c")]
    assert verify(project.output, sample=2).faults == []


def test_lists_of_headings_go_and_prose_stays(project):
    prose = [
        'Title\r\nHe said, "It rains."\r\n',
        "見出し\n「雨が降っている。」",
        "标题\n\n\n今天下雨吗？",
    ]
    menus = ["Home\nAbout us\nContact\nHi.", "トップ\n会社概要\nお問い合わせ", "\n"]
    assert kept(project, prose + menus, min_sentence_share=0.5) == (
        sorted(prose),
        {"few_sentences": 3},
    )


def test_a_blocklist_knows_words_in_spaced_and_unspaced_languages(project):
    (project.folder / "words.txt").write_text(
        "\ufeffAss\r\n\r\n 広告 \r\nＳＰＡＭ\r\nété\nカジノ", "utf-8"
    )
    clean = ["a class of assets", "広い告知", "sociétés", "spammy"]
    blocked = [
        "class ASS!",
        "動画広告費",
        "これはspamです",
        "ＳＰＡＭ",
        "un ÉTÉ chaud",
        "ｶｼﾞﾉ",
        "ＡＳＳ",
    ]
    assert kept(project, clean + blocked, blocklist="words.txt") == (
        sorted(clean),
        {"blocklist": 7},
    )


@pytest.mark.parametrize(
    "function", ["mine:keep", "mine.keep", "mine.py:keep", "keyword:iskeyword"]
)
def test_a_users_function(project, function):
    (project.folder / "mine.py").write_text("def keep(text):\n    return len(text) == 2")
    assert kept(project, ["if", "maybe"], function=function) == (["if"], {"function": 1})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def keep(text): 1 / 0", "row 1: the filter .* raised ZeroDivisionError"),
        ("def keep(text): pass", "gave None, not True or False"),
        ("import numpy\ndef keep(text): return numpy.ones(2) > 0", "row 1: .* gave array"),
        ("def other(text): pass", "Cannot load the filter .*keep"),
    ],
)
def test_a_faulty_function_is_named(project, code, message):
    (project.folder / "mine.py").write_text(code)
    with pytest.raises(SgtError, match=message):
        kept(project, ["text"], function="mine:keep")


@pytest.mark.parametrize(
    ("name", "content"),
    [("words.txt", "17"), ("mine.py", "keep = lambda text: ' 17 ' not in text")],
)
def test_a_changed_filter_file_invalidates_its_source_alone(project, inline, name, content):
    (project.folder / "words.txt").write_text("absent")
    (project.folder / "mine.py").write_text("keep = bool")
    project.add("a", 20, filters={"blocklist": "words.txt", "function": "mine:keep"})
    project.add("b", 20)
    project.build()
    inline["tokenize"].clear()
    (project.folder / name).write_text(content)
    project.build(overwrite=True)
    assert [path.split("/")[-2] for path in inline["tokenize"]] == ["a", "a"]
    assert len(project.texts()) == 39


def test_a_source_listed_twice_dedups_to_once(project):
    texts = project.add("a", texts_of("a", 50) * 2)[:50]
    project.settings["sources"]["again"] = {"path": "a"}
    sources = project.build(dedup=True).manifest.sources
    assert sorted(project.texts()) == sorted(texts)
    assert [source.skipped for source in sources.values()] == [
        {"duplicate": 50},
        {"duplicate": 100},
    ]
    assert verify(project.output).faults == []


def test_quotas_are_met_after_dedup(project):
    shared = [f"{i:049}" for i in range(100)]
    project.add("first", shared, weight=1)
    mostly_shared = [
        text for i in range(400) for text in (shared[i % 100],) * 3 + (f"{i:x<49}{i:050}",)
    ]
    project.add("second", mostly_shared, shards=40, weight=1, min_shards=1)
    second = project.build(dedup=True, total_tokens=10_000).manifest.sources["second"]
    assert (second.used.tokens, second.shards_read) == (5000, 5)
    assert len(set(project.texts())) == 150


def test_equal_filter_files_each_serve_their_own_source(project):
    for name in ("cat", "dog"):
        project.add(
            name, [f"{name} 1", f"{name} 2", "bird"], filters={"function": f"{name}/f.py:keep"}
        )
        (project.folder / name / "f.py").write_text(
            "keep = lambda text: text[:3] == __file__[-8:-5]"
        )
    project.build()
    assert sorted(project.texts()) == ["cat 1", "cat 2", "dog 1", "dog 2"]


def test_a_filter_that_hangs_as_it_loads_is_named(project, monkeypatch):
    release, notes = project.folder / "release", []
    (project.folder / "f.py").write_text(
        "import os, time\n"
        "for _ in range(1000):\n"
        f"    os.path.exists({str(release)!r}) or time.sleep(0.01)\n"
        "keep = bool"
    )
    monkeypatch.setattr("sgt_ray.progress._STALL_SECONDS", 0.05)
    monkeypatch.setattr(Progress, "note", lambda self, text: (notes.append(text), release.touch()))
    kept(project, ["text"], function="f:keep")
    assert notes[0].endswith("It waits for the filters of 'a' to load.")

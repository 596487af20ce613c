"""`decontaminate`."""

import gzip
import json
import random
import shutil
import unicodedata

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray import SgtError, build, verify
from sgt_ray.cleaning.exams import finder
from sgt_ray.cleaning.exams.folding import fold
from sgt_ray.cleaning.exams.wording import wordings
from sgt_ray.publish.card import write_card
from sgt_ray.report.page import write_report
from tests.helpers import EOS, parquet
from tests.sources.test_columns import arrow

pytestmark = pytest.mark.usefixtures("inline")

LONG = (
    "A ferry leaves the island with 140 passengers and 12 cars. At the first stop a quarter of the "
    "passengers get off, and 31 board. At the second stop half of the cars drive ashore, each with "
    "two people inside. How many passengers are aboard when the ferry reaches the mainland?"
)
SHORT, KANA = "Who built the old Straße bridge?", "ガラスのコップが割れる音は？"
CODE = 'def spread(xs):\n    """Return the gap between the largest and smallest of xs."""\n'
ITEMS = [LONG, SHORT, KANA, CODE]
FILLER = "Nothing of note happened that day. 特に何もない一日でした。\n" * 30
WIDE = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
NARROW = {ord(unicodedata.normalize("NFKC", chr(code))): code for code in range(0xFF61, 0xFFA0)}
FORMS = [
    str,
    str.upper,
    "\r\n\t".join,
    lambda text: text.replace("？", ""),
    lambda text: "".join(text.split()),
    lambda text: text.translate(WIDE),
    lambda text: unicodedata.normalize("NFKD", text).translate(NARROW),
]


def found(items, texts):
    judged = wordings(items, False)
    result = finder.Finder(judged).find(texts)
    return [sorted(one.wording for one in result.get(i, ())) for i in range(len(texts))]


def words(rng, count):
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(count))


@given(st.lists(st.text("aßﬁＡ１ｶﾞガ한é𠮷?+-. \n\0\x01\ud800😀", max_size=9), max_size=4))
def test_folding_equals_its_plain_version(texts):
    def plain(text):
        letters = unicodedata.normalize("NFKD", text).casefold()
        return "".join(one for one in letters if one.isalnum() or one in "?+")

    folded = [unicodedata.normalize("NFKD", one.decode()) for one in fold(texts)]
    assert folded == list(map(plain, texts))


@pytest.mark.parametrize("form", FORMS)
def test_an_item_is_found_in_any_form(form):
    assert found(ITEMS, [FILLER + form(item) + FILLER for item in ITEMS]) == [[0], [1], [2], [3]]


def test_most_of_a_long_item_is_enough_but_a_short_one_must_be_whole():
    changed = LONG.replace("140", "260").replace("ferry", "boat")
    assert found(ITEMS, [LONG[:200], LONG[70:], changed]) == [[0]] * 3
    parts = [LONG[:120], LONG[150:], SHORT[:-8], KANA[1:], KANA[:-3] + "話は？", FILLER]
    assert found(ITEMS, parts) == [[]] * 6


def test_pieces_that_are_scattered_or_in_two_documents_do_not_add_up():
    assert (
        found(ITEMS, [LONG[:125] + FILLER + LONG[125:250], LONG[:125], LONG[125:250]]) == [[]] * 3
    )


@pytest.mark.parametrize("count", [2, 5, 200])
def test_what_items_share_matches_nothing(count):
    rng = random.Random(0)
    instruction = f"Answer this with care. {words(rng, 40)}\n{'-' * 70}\n"
    table = "+---+---+\n" * 20 + " " * 90 + "0, " * 60
    questions = [words(rng, 8 + i % 20) for i in range(count)]
    items = [
        f"{instruction}{question}\nExplain each step of your reasoning, then give the answer."
        for question in questions
    ]
    items[0] += table
    assert found(items, [instruction, table, instruction + words(rng, 30)]) == [[]] * 3
    assert found(items, [items[1], questions[1]]) == [[1], [1]]


def test_an_instruction_of_only_five_items_matches_nothing():
    rng = random.Random(0)
    instruction = words(rng, 50)
    items = [f"{instruction * (i < 5)} {words(rng, 10)}" for i in range(60)]
    assert found(items, [instruction, items[0]]) == [[], [0]]


def test_a_question_is_unusable_if_it_is_very_short_or_a_stock_phrase():
    items = ["川の魚は？", "その魚は", "What is this?", *["Which of these is true?"] * 5]
    judged = wordings(items, False)
    assert [bool(one.stretches) for one in judged] == [True] + [False] * 7
    assert found(items[:1], ["あの川の魚は？と聞いた", "あの川の魚はうまい"]) == [[0], []]


@pytest.mark.parametrize("template", ["{0} Is the answer {1}?", "# language: x{1}\n{0}", "{1}{0}"])
def test_versions_of_one_question_are_no_instruction(template):
    rng = random.Random(0)
    questions = [words(rng, 30) for _ in range(30)]
    items = [template.format(question, k) for question in questions for k in range(6)]
    assert found(items, questions) == [[*range(i, i + 6)] for i in range(0, 180, 6)]


@pytest.mark.parametrize("template", ["Q: {}\nA:", "質問：{}\n回答：", f"{LONG}\n\n{{}}\nAnswer:"])
def test_a_short_question_is_found_without_its_template(template):
    rng = random.Random(0)
    questions = [words(rng, 3) for _ in range(7)]
    items = list(map(template.format, questions))
    assert found(items, [*questions, template.format("")]) == [*([i] for i in range(7)), []]


def test_one_of_the_choices_does_not_stand_for_an_item():
    items = [f"国は？\nA: {i}\nB: {words(random.Random(i), 3)}" for i in range(9)]
    assert found(items, [items[0], items[0].partition("B:")[2]]) == [[0], []]


def test_hangul_is_found_whether_or_not_it_is_composed():
    question = "이 나라에서 가장 긴 강은 무엇입니까?"
    assert found([question], [unicodedata.normalize("NFD", question)]) == [[0]]


def test_items_that_start_alike_are_told_apart():
    rng = random.Random(0)
    items = [f"Write a function to {words(rng, i % 9 + 1)}" for i in range(300)]
    assert found(items, [*items, items[0][:-3]]) == [*([i] for i in range(300)), []]


def test_an_item_is_found_across_the_excerpts_of_a_long_document(monkeypatch):
    monkeypatch.setattr(finder, "_EXCERPT", 500)
    monkeypatch.setattr(finder, "_OVERLAP", 100)
    texts = [FILLER[:cut] + SHORT + FILLER for cut in range(460, 510)]
    assert found(ITEMS, texts) == [[1]] * 50


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


CSV = f"id,Question\r\n1,{SHORT.replace('ß', 'ss')}\r\n2,{KANA}\r\n"
FILES = {
    "a.jsonl.gz": (gzip.compress(as_jsonl({"question": q} for q in (SHORT, KANA))), {}),
    "a.jsonl": (as_jsonl({"x": {"y": q}} for q in (SHORT, KANA)), {"fields": "x.y"}),
    "a.parquet": (parquet({"prompt": [SHORT, KANA], "text": [FILLER] * 2}), {}),
    "a.arrow": (arrow({"problem": [SHORT, KANA]}), {}),
    "a.csv": (f"Our exam,\r\n{CSV}".encode("utf-8-sig"), {}),
    "b.csv": (CSV.encode("cp932"), {"encoding": "cp932"}),
    "c.csv": (
        f"Our exam,2024,\nid,question,a\n1,{SHORT},x\n2,{KANA},y\n".encode(),
        {"fields": "question"},
    ),
    "lists.jsonl": (as_jsonl({"turns": ["Hello", q]} for q in (SHORT, KANA)), {}),
    "chat.parquet": (
        parquet({"Chat": [[{"role": "user", "content": q}] for q in (SHORT, KANA)]}),
        {"fields": "chat"},
    ),
    "uneven.jsonl": (as_jsonl([{"a": SHORT}, {"b": KANA}]), {"fields": ["a", "b"]}),
    "constant.jsonl": (as_jsonl({"prompt": FILLER[:60], "input": q} for q in (SHORT, KANA)), {}),
    "two.parquet": (parquet({"a": [SHORT, "Yes"], "b": ["No", KANA]}), {"fields": ["a", "b"]}),
}


@pytest.mark.parametrize("name", FILES)
def test_an_exam_is_read_from_any_format(project, name):
    content, settings = FILES[name]
    (project.folder / name).write_bytes(content)
    project.add("a", [f"Quiz: {SHORT}", FILLER, f"問：{KANA}"])
    manifest = project.build(decontaminate=[{"path": name, **settings}]).manifest
    assert project.texts() == [FILLER] and manifest.sources["a"].skipped == {"contaminated": 2}
    assert (manifest.exams[0].items, manifest.exams[0].found) == (2, 2)


def test_rows_without_a_question_are_counted_and_the_card_names_the_exam(project):
    rows = [{"canary": 1}, {"question": None}, {"question": LONG}, {"question": 7}]
    (project.folder / "my_exam.jsonl").write_bytes(as_jsonl(rows))
    project.add("a", [LONG, FILLER, FILLER])
    manifest = project.build(decontaminate="my_exam.jsonl", dedup=True).manifest
    assert (manifest.exams[0].items, manifest.exams[0].unusable) == (4, 3)
    removed = "- 1 exact copies\n- 1 that held an item of my&#95;exam.jsonl\n"
    assert removed in write_card(manifest, "hf://datasets/a/b")


def test_a_file_of_an_exam_is_not_passed_over_for_its_columns(project):
    (project.folder / "exam").mkdir()
    for name, column in {"1": "question", "2": "q"}.items():
        (project.folder / f"exam/{name}.jsonl").write_bytes(as_jsonl([{column: LONG}]))
    project.add("a", 2)
    with pytest.raises(
        SgtError, match=r"2.jsonl has no text in the columns \['question'\].*\['q'\]"
    ):
        project.build(decontaminate="exam")


def test_each_drop_is_listed_with_what_it_matched(project, bucket, monkeypatch):
    monkeypatch.setattr("sgt_ray.sources.shard.PART_BYTES", 2000)
    bucket.put_object(Key="1.jsonl", Body=as_jsonl({"question": q} for q in ("Why?", LONG, CODE)))
    (project.folder / "2.jsonl").write_bytes(as_jsonl([{"question": f"<b>{SHORT}"}]))
    texts = [FILLER, FILLER + "!", f"{FILLER}{LONG[:200]} <b>{SHORT}", FILLER + "?", LONG]
    project.add_file("a.jsonl", as_jsonl({"text": text} for text in texts))
    first, second = f"s3://{bucket.name}/1.jsonl", f"{project.folder}/2.jsonl"
    manifest = project.build(decontaminate=[first, second]).manifest
    counts = [(one.items, one.unusable, one.found, one.documents) for one in manifest.exams]
    assert counts == [(3, 1, 1, 2), (1, 0, 1, 1)]
    rows = pq.read_table(project.output / "matches.parquet").to_pylist()
    listed = [(row["row"], row["match_shard"], row["match_row"], row["similarity"]) for row in rows]
    assert listed == [(3, second, 1, 1), (5, first, 2, 1)]
    assert rows[0]["other_matches"] == [{"source": first, "shard": first, "row": 2}]
    write_report(project.output)
    report = (project.output / "report.html").read_text()
    assert "2 document(s) of only" in report and f"<pre>{LONG}</pre>" in report
    assert report.count(LONG[:200]) == 4 and "<b>" not in report
    assert verify(project.output, sample=3).faults == []


def test_token_files_are_searched_too(project):
    (project.folder / "exam.jsonl").write_bytes(as_jsonl([{"question": KANA}]))
    np.save(project.folder / "a.npy", np.array([*KANA.encode(), EOS, *b"clean", EOS], np.uint16))
    project.build(sources={"a": {"path": "a.npy"}}, decontaminate="exam.jsonl")
    assert project.texts() == ["clean"]


def test_an_exam_counts_by_its_content(project):
    project.add("a", [SHORT, KANA, FILLER], shards=1, path=str(project.folder / "a"))
    exam, elsewhere = project.folder / "exam.jsonl", project.folder / "job"
    exam.write_bytes(as_jsonl([{"question": SHORT}]))
    places = {"output": str(project.output), "cache": str(project.folder / "cache")}
    project.build(decontaminate="exam.jsonl", **places)
    elsewhere.mkdir()
    for name in ("exam.jsonl", "recipe.yaml", "bytes.json"):
        shutil.copy(project.folder / name, elsewhere)
    assert build(elsewhere / "recipe.yaml").blocks_written == 0
    exam.write_bytes(as_jsonl([{"question": KANA}]))
    assert build(project.path, overwrite=True).shards_tokenized == 1
    assert sorted(project.texts()) == sorted([SHORT, FILLER])


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (as_jsonl([{"id": 1, "q": LONG}]), {}, r"none of the usual columns.*\['id', 'q'\]"),
        (as_jsonl([{"q": LONG}]), {"fields": ["x"]}, r"has no column 'x'.*\['q'\]"),
        (as_jsonl([{"question": "Why?"}]), {}, "long and varied enough"),
        (as_jsonl([{"question": LONG}]) + b"{", {}, "Row 2: invalid JSON"),
        (b'[{"question": "a"}', {}, "item 2 of its JSON array: the file ends too early"),
        (b"", {}, "not JSON Lines"),
        (b"", {"path": "absent.jsonl"}, "decontaminate: .*absent.jsonl matches no file"),
    ],
)
def test_a_faulty_exam_is_named_before_any_work(project, inline, content, settings, message):
    (project.folder / "exam.jsonl").write_bytes(content)
    project.add("a", 2)
    with pytest.raises(SgtError, match=message):
        project.build(decontaminate=[{"path": "exam.jsonl", **settings}])
    assert not inline["tokenize"]


def test_nor_is_one_that_lacks_the_next_likeliest_columns(project):
    (project.folder / "exam").mkdir()
    for name, row in {"1": {"question": "?", "prompt": LONG}, "2": {"question": "!"}}.items():
        (project.folder / f"exam/{name}.jsonl").write_bytes(as_jsonl([row]))
    project.add("a", 2)
    with pytest.raises(SgtError, match=r"2.jsonl has no text in the columns \['prompt'\]"):
        project.build(decontaminate="exam")

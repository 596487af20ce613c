"""The rules judge real text rightly, whatever its script and however it was wrapped or escaped."""

import html
import json
import random
import textwrap
import unicodedata

import pytest

from sgt_ray import SgtError
from sgt_ray.cleaning.quality import broken_rules
from tests.cleaning.test_exams import FILLER
from tests.cleaning.test_quality import JUNK, KANJI, NOUNS, PROSE
from tests.helpers import kept, write_rows

pytestmark = pytest.mark.usefixtures("inline")


def test_mask_pii_takes_a_list_of_kinds(project):
    text = "jo@example.org, 03-1234-5678, ping 93.184.216.34"
    for kinds, result in [
        (["phone", "email"], "[EMAIL], [PHONE], ping 93.184.216.34"),
        ("ip", "jo@example.org, 03-1234-5678, ping [IP]"),
        ([], text),
    ]:
        assert kept(project, [text], mask_pii=kinds)[0] == [result]
    with pytest.raises(SgtError, match="mask_pii: must be true, or a list from email, ip, phone"):
        kept(project, [text], mask_pii=["mail"])


@pytest.mark.parametrize(
    ("word", "found_in", "not_in"),
    [
        ("कम", ["यह कम है", "कम।"], ["कमीज़", "रकम", "हुक्कम", "ईकम", "किकम"]),
        ("كتب", ["هو كتب هنا", "هذه كتبٌ"], ["مكتب", "يَكتب"]),
        ("กา", ["นกกาบิน"], ["กา่"]),
        (
            "cafe",
            ["Cafe!", "hot\u200bcafe", "1️⃣cafe", "ＣＡfe", "ca\xadfe"],
            ["cafe\u0301", "café", "cafe\xadteria"],
        ),
        ("café", ["CAFE\u0301 au lait"], ["cafés"]),
        ("straße", ["STRASSE"], ["Hauptstraße"]),
        ("buy now", ["buy\nnow", "buy\u3000now", "Buy \r\n  now", "buy\xa0now"], ["buy, now"]),
        ("激安\u3000通販", ["激安 通販です", "激安\n通販"], ["激安の通販"]),
        ("ハス", ["蓮はハスです", "ﾊｽ"], ["ハズ", "ハス\u3099", "ﾊｽﾞ"]),
    ],
)
def test_a_blocklist_finds_whole_words(project, word, found_in, not_in):
    (project.folder / "words.txt").write_text(word)
    assert kept(project, found_in + not_in, blocklist="words.txt")[0] == sorted(not_in)


def test_sentences_end_as_their_script_ends_them(project):
    sentences = ["یہ ایک جملہ ہے۔", "یہ ایک جملہ ہے۔\u200f", "Սա նախադասություն է։", "Սա է:"]
    sentences += ["ይህ ዓረፍተ ነገር ነው።", "ဒါကစာကြောင်းပါ။", "នេះជាប្រយោគ។", "འདི་ཚིག་ཡིན།", "श्लोक है॥"]
    sentences += ["Τι είναι αυτό;", "Er sagte: „Ja.“", "**That is all.**"]
    sentences += ["วันนี้อากาศดีมากเราจึงออกไปเดินเล่นที่สวนสาธารณะ"]
    menus = ["صفحہ اول", "Գլխավոր", "หน้าแรก ติดต่อเรา สินค้า บริการ", "Contact:", "x = 1;", "a, b,"]
    assert kept(project, sentences + menus, min_sentence_share=0.5)[0] == sorted(sentences)


@pytest.mark.parametrize(
    ("start", "is_bullet"),
    [
        *((start, False) for start in ("**Name:** ", "*Name:* ", "-5 ", "--verbose ", "***")),
        *((start, True) for start in ("- ", "* ", "•", "* **Name:** ", "-")),
    ],
)
def test_a_bullet_is_a_mark_of_its_own(start, is_bullet):
    text = "\n".join(start + line for line in textwrap.wrap(PROSE["en"].replace("By", "Near"), 300))
    assert broken_rules([text], {"preset": "en"}) == ["max_bullet_lines" if is_bullet else None]


def technical(fence=""):
    rng, lines = random.Random(0), []
    for line in PROSE["ja"].splitlines():
        tool, option, package = rng.sample(NOUNS, 3)
        lines += [f"dpkg-{tool} と lib{package}-dev を使うと、{line}", fence]
        lines += [
            f"$ sudo {tool} --{option}=/etc/{package}/{option}.conf",
            f"    {package} ok",
            fence,
        ]
        lines += ["| パッケージ | サイズ |", "|---|---|", f"| {package} | {rng.randrange(9999)} |"]
    return "\n".join(lines)


def test_japanese_prose_is_judged_apart_from_its_code_and_tables(project):
    texts = [technical(), technical("```"), technical().replace("\n", "\r\n")]
    texts += [technical("````"), f"```\n{PROSE['ja']}"]
    padded = [
        PROSE["ja"] + line * 900
        for line in ("| ホーム | 会社概要 | 地図 |\n", "Buy now at a.example/buy\n")
    ]
    tables = [*padded, "\n".join(f"| {word} | {word}の一覧はこちらです。 |" for word in KANJI)]
    lists = [" ".join(f"{a}の{b}" for a, b in zip(KANJI, NOUNS * 9, strict=False))]
    english = [
        PROSE["ja"] + "\n" + "\n".join(" ".join(random.sample(NOUNS, 20)) for _ in range(99))
    ]
    assert kept(project, texts + tables + lists + english + JUNK, quality="ja")[0] == sorted(texts)


QUESTIONS = [
    'If a < b & b < c, is "a" less than c?',
    "ガラスのコップが割れる音は何と言いますか？",
    "Who answers at 415-555-0132 or jo@example.org?",
]


@pytest.mark.parametrize(
    "escape",
    [
        html.escape,
        lambda text: html.escape(html.escape(text)),
        lambda text: text.encode("ascii", "xmlcharrefreplace").decode().replace(" ", "&nbsp;"),
        lambda text: f'{html.escape(text[:9])}<a href="/x"><b>{html.escape(text[9:])}</b></a>',
        json.dumps,
        lambda text: text.replace(" ", "<BR>", 1).replace(" ", "\\n", 1),
        lambda text: text.replace("415-555-0132", "[PHONE]").replace("jo@example.org", "[EMAIL]"),
    ],
)
def test_a_question_is_found_once_it_is_escaped(project, escape):
    exam = write_rows(project.folder / "exam.jsonl", [{"question": one} for one in QUESTIONS])
    project.add("a", [FILLER, *(FILLER + escape(one) for one in QUESTIONS)])
    project.build(decontaminate=exam)
    assert project.texts() == [FILLER]


@pytest.mark.parametrize(
    "filters", [{"mask_pii": True}, {"mask_pii": "phone"}, {"transform": "f.py:change"}]
)
def test_a_question_is_found_once_our_filters_have_changed_it(project, filters):
    (project.folder / "f.py").write_text("def change(text):\n    return text.replace('41', '')\n")
    exam = write_rows(
        project.folder / "exam.jsonl", [{"question": html.escape(q)} for q in QUESTIONS]
    )
    project.add("a", [FILLER, *(FILLER + one for one in QUESTIONS)], filters=filters)
    project.build(decontaminate=exam)
    assert project.texts() == [FILLER]
    shown = [json.loads(line)["text"] for line in (project.output / "dropped.jsonl").open()]
    assert len(shown) == 3 and "415-555" not in "".join(shown)


@pytest.mark.parametrize("in_one_file", [False, True])
def test_each_file_and_row_of_an_exam_goes_by_the_columns_that_it_fills(project, in_one_file):
    (folder := project.folder / "exam").mkdir()
    rows = [{"question": QUESTIONS[0]}, {"question": "", "problem": QUESTIONS[1]}]
    rows += [{"prompt": QUESTIONS[2]}]
    for number, some in enumerate([rows] if in_one_file else [[row] for row in rows]):
        write_rows(folder / f"{number}.jsonl", some)
    project.add("a", [FILLER, *(FILLER + one for one in QUESTIONS)])
    project.build(decontaminate="exam")
    assert project.texts() == [FILLER]
    write_rows(folder / "other.jsonl", [{"question": "q2", "body": "Where does this one stand?"}])
    with pytest.raises(SgtError, match=r"other\.jsonl has no text in the columns"):
        project.build(decontaminate="exam", overwrite=True)


@pytest.mark.parametrize("merges", [False, True])
def test_copies_that_differ_in_line_ends_wrapping_or_case_are_near_duplicates(
    project, small_gpt2, merges
):
    tokenizer = small_gpt2 if merges else "bytes.json"
    originals = ["\n".join(textwrap.wrap(PROSE["en"], 30)), PROSE["ja"], "Οδός Straße, çok iyi"]
    forms = [
        lambda text: text.replace("\n", "\r\n") + "\r\n",
        lambda text: "\n".join(textwrap.wrap(text, 11)),
        lambda text: text.replace(" ", "\xa0 ").replace("\n", "\n\n\u3000"),
        str.upper,
        lambda text: unicodedata.normalize("NFC", text.title()) + " ",
    ]
    project.add("a", originals + [form(text) for form in forms for text in originals], shards=1)
    project.build(tokenizer=tokenizer)
    built = project.build(tokenizer=tokenizer, near_duplicates=True, output="near")
    assert (built.shards_tokenized, built.manifest.splits["train"].documents) == (0, 3)

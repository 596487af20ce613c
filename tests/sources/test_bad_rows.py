"""A few bad rows may be skipped. A file that is wrong as a whole may not."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sgt_ray import SgtError, verify
from tests.helpers import jsonl

pytestmark = pytest.mark.usefixtures("inline")

BAD = b'{"body": "x"}\n'
ONE_MORE = {"none": b"", "empty": jsonl([""]), "good": jsonl(["fine"]), "filtered": jsonl(["x"])}


@pytest.mark.parametrize("other", ONE_MORE)
def test_a_large_shard_of_nearly_all_bad_rows_stops_the_build(project, other):
    project.add("a", 10, filters={"min_characters": 2})
    (project.folder / "a/wrong.jsonl").write_bytes(b"\n" + BAD * 50_000 + ONE_MORE[other])
    with pytest.raises(SgtError, match=r"wrong.jsonl: 50,000 of .* first is row 2: .*'body'"):
        project.build(on_bad_row="skip")


def test_the_threshold_is_a_key_and_holds_for_cached_and_built_shards(project, monkeypatch):
    monkeypatch.setattr("sgt_ray.sources.shard.PART_BYTES", 20_000)
    project.add_file("a.jsonl", jsonl(["fine"] * 3000) + BAD * 9000)
    project.settings["on_bad_row"] = "skip"
    assert project.build().manifest.sources["only"].skipped == {"missing_text": 9000}
    assert project.build(max_bad_row_share=0.75).blocks_written == 0
    for place in ({}, {"output": "cached"}, {"output": "cold", "cache": "cold-cache"}):
        with pytest.raises(SgtError, match=r"9,000 of 12,000 rows .*\(0.7\).* row 3001"):
            project.build(max_bad_row_share=0.7, **place)


def lines(texts, encoding):
    return [(json.dumps({"text": t}, ensure_ascii=False) + "\n").encode(encoding) for t in texts]


@pytest.mark.parametrize("word", ["plain", "日本語"])
@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xff"), ("cp932", b"\x81 ")])
@pytest.mark.parametrize("place", [0, 2])
def test_an_invalid_byte_spoils_only_its_line(project, word, encoding, damage, place):
    texts = [f"{word} {i}" for i in range(3)]
    rows = lines(texts, encoding)
    rows[place] = rows[place][:-6] + damage + rows[place][-6:]
    project.add_file("a.jsonl", b"".join(rows), encoding=encoding)
    with pytest.raises(SgtError, match=rf"a.jsonl: .*line {place + 1}: .*`on_bad_row: skip`"):
        project.build()
    manifest = project.build(on_bad_row="skip").manifest
    assert manifest.sources["only"].skipped == {"invalid_encoding": 1}
    assert sorted(project.texts()) == texts[:place] + texts[place + 1 :]
    assert json.loads((project.output / "rejects.jsonl").read_text())["row"] == place + 1
    assert verify(project.output, sample=9).faults == []


def test_a_stray_byte_in_utf_16_does_not_swallow_the_later_lines(project):
    rows = lines([f"text {i}" for i in range(99)], "utf-16-le")
    project.add_file("a.jsonl", b"".join([*rows[:50], b"x", *rows[50:]]), encoding="utf-16-le")
    with pytest.raises(SgtError, match=r"a.jsonl: not utf-16-le text"):
        project.build(on_bad_row="skip")


def test_damage_that_looks_like_another_encoding_can_be_skipped_on_request(project):
    project.add_file("a.jsonl", jsonl(["fine"]) + b'{"text": "\xff"}\n')
    project.build(on_bad_row="skip")
    project.add_file("a.jsonl", jsonl(["fine"] * 99) + b'{"text": "\xff"}\n' * 9)
    with pytest.raises(SgtError, match=r"9 of 108 lines are invalid.*`max_bad_row_share: 1`"):
        project.build(overwrite=True, on_bad_row="skip")
    project.build(overwrite=True, on_bad_row="skip", max_bad_row_share=1)
    assert project.texts() == ["fine"] * 99


def test_many_texts_cut_in_mid_character_are_still_bad_rows(project):
    rows = lines(["日本語"] * 900, "utf-8")
    rows[1::3] = [row[:-4] + row[-3:] for row in rows[1::3]]
    project.add_file("a.jsonl", b"".join(rows))
    skipped = project.build(on_bad_row="skip").manifest.sources["only"].skipped
    assert skipped == {"invalid_encoding": 300}


@pytest.mark.parametrize(
    ("texts", "saved_as", "read_as"),
    [
        (["表示ソ"], "cp932", "utf-8"),
        (["表示ソ"] * 500, "cp932", "utf-8"),
        ((["plain"] * 49 + ["café"]) * 20, "latin-1", "utf-8"),
        (["あい", "あい", "あ"] * 20, "utf-8", "cp932"),  # Two in three pass for other letters.
    ],
)
def test_a_file_in_another_encoding_is_never_skipped(project, texts, saved_as, read_as):
    project.add("fine", 5)
    project.add_file("a.jsonl", b"".join(lines(texts, saved_as)), encoding=read_as)
    with pytest.raises(SgtError, match=f"a.jsonl: not {read_as} text .*`encoding:`"):
        project.build(on_bad_row="skip")


def test_an_invalid_byte_in_parquet(project):
    def save(cells):
        content = io.BytesIO()
        pq.write_table(pa.table({"text": pa.array(cells).view(pa.string())}), content)
        project.add_file("a.parquet", content.getvalue())

    save([b"one", b"t\xffo", b"three"])
    with pytest.raises(SgtError, match=r"a.parquet, row 2: not UTF-8"):
        project.build()
    project.build(on_bad_row="skip")
    assert sorted(project.texts()) == ["one", "three"]
    save(["表示".encode("cp932")] * 9)
    with pytest.raises(SgtError, match=r"a.parquet: the column 'text' is not UTF-8"):
        project.build(overwrite=True, on_bad_row="skip")

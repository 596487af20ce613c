import bz2
import gzip
import json
import lzma
import re
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from sgt_ray import SgtError, verify
from tests.helpers import EOS, by_row, contents, jsonl, parquet, stream, texts_of

pytestmark = pytest.mark.usefixtures("inline")

TEXTS = ["007", "日本語の文", "two\nlines\u2028", " "]
CLEAN = jsonl(TEXTS)
RAW = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 99\n"


def with_meta(*values):
    return b"".join(
        line[:-1] + b', "meta": %s}\n' % value
        for line, value in zip(CLEAN.splitlines(), values, strict=True)
    )


SAME = {
    **{f"a.jsonl.{suffix}": compress(CLEAN) for suffix, compress in COMPRESS.items()},
    **{f"members.json.{s}": c(CLEAN[:20]) + c(b"") + c(CLEAN[20:]) for s, c in COMPRESS.items()},
    "padded.jsonl.gz": gzip.compress(CLEAN) + bytes(512),
    "UPPER.JSONL.GZ": gzip.compress(CLEAN),
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "joined-boms.jsonl": b"".join(b"\xef\xbb\xbf" + line for line in CLEAN.splitlines(True)),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank-lines.jsonl": b"\xef\xbb\xbf\n" + CLEAN.replace(b"\n", b"\n\n \r\n"),
    "no-final-newline.jsonl": CLEAN.rstrip(),
    "raw.jsonl": RAW.encode(),
    "nan.jsonl": with_meta(b"NaN", b"Infinity", b"-Infinity", b"1e999"),
    "changing-meta.jsonl": with_meta(b"1", b'"one"', b'{"a": [1]}', b"null"),
    "a.parquet": parquet({"id": range(4), "text": TEXTS}, row_group_size=3),
    "large.parquet": parquet({"text": pa.array(TEXTS, pa.large_string())}),
    "dictionary.parquet": parquet({"text": pa.array(TEXTS).dictionary_encode()}),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(project, name):
    project.add_file(name, SAME[name])
    assert project.build().manifest.sources["only"].skipped.keys() <= {"empty"}
    assert sorted(project.texts()) == sorted(TEXTS)


@pytest.mark.parametrize("encoding", ["cp932", "utf-16", "utf-16-be"])
def test_other_encodings_are_named_and_then_read(project, encoding):
    content = '{"text": "abc"}\n{"text": "表示ソ"}\n'.encode(encoding)
    project.add_file("a.jsonl.gz", gzip.compress(content))
    with pytest.raises(
        SgtError, match=r"a.jsonl.gz: not utf-8 text \((line|row) [12].*`encoding:`"
    ):
        project.build(on_bad_row="skip")
    project.add_file("a.jsonl.gz", gzip.compress(content), encoding=encoding)
    project.build()
    assert by_row(project) == {1: "abc", 2: "表示ソ"}


def test_a_lone_surrogate_becomes_the_replacement_character(project):
    project.add_file("a.jsonl", rb'{"text": "a\ud83d b\ud83d\ude00"}')
    project.build()
    assert project.texts() == ["a\ufffd b😀"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_empty_and_null_texts_are_counted_and_dots_reach_into_objects(project, name):
    rows = [{"body": text} for text in ["", "kept", None]]
    lines = "\n".join(json.dumps({"doc": row}) for row in rows).encode()
    project.add_file(
        name, lines if name == "a.jsonl" else parquet({"doc": rows}), text_field="doc.body"
    )
    assert project.build().manifest.sources["only"].skipped == {"empty": 2}
    assert by_row(project) == {2: "kept"}


BAD_ROWS = {
    "invalid_json": (b'{"text": "cut', "invalid JSON (the line ends too early"),
    "not_an_object": (b'["text"]', "the row is an array, not an object"),
    "missing_text": (b'{"body": "x", "id": 1}', "among the fields ['body', 'id']"),
    "text_not_a_string": (b'{"text": 7}', "the field 'text' is a number, not a string"),
    "too_deep": (b'{"text": "x", "m": ' + b"[" * 200_000, "nested too deeply"),
}


@pytest.mark.parametrize("reason", BAD_ROWS)
def test_a_bad_row_stops_the_build_or_is_listed(project, reason):
    line, cause = BAD_ROWS[reason]
    project.add_file("a.jsonl", CLEAN + b"\n" + line + b"\n" + jsonl(["after"]))
    message = f"a.jsonl, line 6: .*{re.escape(cause)}"
    with pytest.raises(SgtError, match=message):
        project.build()
    assert project.build(on_bad_row="skip").manifest.sources["only"].skipped == {reason: 1}
    assert by_row(project) == dict(enumerate(TEXTS, 1)) | {7: "after"}
    reject = json.loads((project.output / "rejects.jsonl").read_text())
    assert (reject["shard"], reject["row"], reject["reason"]) == (
        f"{project.folder}/a.jsonl",
        6,
        reason,
    )
    with pytest.raises(SgtError, match=message):  # Even though the shard is now cached.
        project.build()


LONG = jsonl(texts_of("long", 3000))
FAULTY = {
    **{f"cut.jsonl.{s}": (c(LONG)[:-3], "truncated") for s, c in COMPRESS.items()},
    **{
        f"second.jsonl.{s}": (c(CLEAN) + b"X" + c(CLEAN)[1:], "corrupt")
        for s, c in COMPRESS.items()
    },
    "garbled.jsonl.gz": (gzip.compress(LONG, 0).replace(b'"text', b"#text", 1), "corrupt"),
    "empty.jsonl.gz": (b"", "truncated"),
    "plain.jsonl.gz": (CLEAN, "not the gz archive"),
    "zipped.jsonl": (gzip.compress(CLEAN), "compressed data"),
    **dict.fromkeys(["lfs.jsonl.gz", "lfs.parquet", "lfs.npy"], (LFS_POINTER, "Git LFS pointer")),
    "cut.json": (b'[{"text": "a"}, {"te', "item 2 of its JSON array: invalid JSON"),
    "open.json": (b'[{"text": "a"}', "ends too early"),
    "lists.json": (b'[{"text": "a"}]\n[{"text": "b"}]', "more follows the array's end"),
    "cut.parquet": (parquet({"text": TEXTS})[:-9], "truncated"),
    "other.parquet": (parquet({"body": TEXTS}), r"no column 'text'.*\['body'\]"),
    "numbers.parquet": (parquet({"text": [7]}), "not strings"),
}


@pytest.mark.parametrize("policy", ["error", "skip"])
@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_file_is_always_an_error(project, name, policy):
    project.add_file(name, FAULTY[name][0])
    with pytest.raises(SgtError, match=f"{name}: .*{FAULTY[name][1]}"):
        project.build(on_bad_row=policy)


@pytest.mark.parametrize("content", [b"", b'{"body": "x"}\n', jsonl([""])])
def test_a_source_without_documents_is_always_an_error(project, content):
    project.add("fine", 5)
    project.add_file("a.jsonl", content)
    with pytest.raises(SgtError, match="Source 'only' has no documents"):
        project.build(on_bad_row="skip")


def test_a_document_of_50_mb(project):
    project.add_file("a.jsonl.gz", gzip.compress(jsonl(["many words" * 5_000_000]), 1))
    project.build(block_tokens="20M")
    tokens = stream(project.output)
    assert tokens[:-1].astype(np.uint8).tobytes() == b"many words" * 5_000_000


def test_a_line_past_the_limit_is_refused_without_being_held(project):
    project.add_file("a.jsonl.gz", gzip.compress(CLEAN) + gzip.compress(b"x" * 10**7) * 30)
    tracemalloc.start()
    with pytest.raises(SgtError, match=r"line 5: longer than 256,000,000 bytes.*max_line_bytes"):
        project.build()
    assert tracemalloc.get_traced_memory()[1] < 40e6
    tracemalloc.stop()
    project.add_file("a.jsonl", CLEAN)
    with pytest.raises(SgtError, match="line 2: longer than 20 bytes"):
        project.build(max_line_bytes=20)


@pytest.mark.parametrize("part_bytes", [37, 1000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_shard_read_in_parts_gives_the_same_bytes(project, inline, monkeypatch, name, part_bytes):
    texts = texts_of("a", 30)
    content = (
        jsonl(texts) + b"\nbad" if name == "a.jsonl" else parquet({"text": texts}, row_group_size=4)
    )
    project.add_file(name, content)
    project.build(output="whole", on_bad_row="skip")
    monkeypatch.setattr("sgt_ray.sources.shard.PART_BYTES", part_bytes)
    if name == "a.jsonl":
        with pytest.raises(SgtError, match="line 32: invalid JSON"):
            project.build()
    project.build(on_bad_row="skip")
    assert len(inline["tokenize"]) > 3
    assert contents(project.output, "[tr]*.json*") == contents(
        project.folder / "whole", "[tr]*.json*"
    )
    assert contents(project.output) == contents(project.folder / "whole")


def test_a_folder_gives_its_shards_and_says_what_else_it_holds(project, capsys):
    folder = project.folder / "data [1]"
    for name in ["x/a.jsonl", "b.jsonl", "README.md", "state.json", ".git/c.jsonl", "._b.jsonl"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(jsonl([name]))
    project.build(sources={"a": {"path": ["data [1]", "data [1]/*.jsonl"]}})
    assert sorted(project.texts()) == ["b.jsonl", "x/a.jsonl"]
    assert (
        "2 file(s), such as README.md, state.json, that are not named like its shards"
        in capsys.readouterr().err
    )
    with pytest.raises(SgtError, match=r"sources.a.path: .*/\*.gz matches no file"):
        project.build(sources={"a": {"path": ["data [1]", "data [1]/*.gz"]}})


def save_chunks(project, tokens, size):
    (project.folder / "chunks").mkdir(exist_ok=True)
    (project.folder / "chunks/state.json").write_text("{}")
    for number, first in enumerate(range(0, len(tokens), size), 1):
        chunk = np.array(tokens[first : first + size], np.uint16)
        np.save(project.folder / f"chunks/chunk_{number}_gpt2.npy", chunk)
    project.settings["sources"]["chunks"] = {"path": "chunks", "format": "tokens"}


@pytest.mark.parametrize("size", [1, 4, 9, 1000])
@pytest.mark.parametrize("ending", [[EOS], []])
def test_token_files_are_rejoined_across_files(project, size, ending):
    texts = ["one", "", "a long document over many files", "two", "end"]
    save_chunks(project, [t for text in texts for t in [*text.encode(), EOS]][:-1] + ending, size)
    assert project.build().manifest.sources["chunks"].skipped == {"empty": 1}
    assert sorted(project.texts()) == sorted(filter(None, texts))
    assert verify(project.output, sample=9).faults == []


@pytest.mark.parametrize(("tokens", "cause"), [([1, 2, 3], "no EOS"), ([EOS, 999], "holds ids")])
def test_token_files_of_another_tokenizer_are_refused(project, tokens, cause):
    save_chunks(project, tokens, 9)
    with pytest.raises(SgtError, match=f"chunk_1_gpt2.npy: {cause}"):
        project.build()


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_is_read_an_item_at_a_time(project, monkeypatch, indent):
    monkeypatch.setattr("sgt_ray.sources.jsonl._CHUNK_BYTES", 7)
    for module in ("shard", "listing"):
        monkeypatch.setattr(f"sgt_ray.sources.{module}.PART_BYTES", 100)
    texts = [f'{i} 日本 ], {{"' * i for i in range(1, 30)]
    rows = [{"n": 1.5, "text": text} for text in texts]
    project.add_file("a.json", json.dumps(rows, indent=indent, ensure_ascii=False).encode())
    project.build()
    assert by_row(project) == dict(enumerate(texts, 1))

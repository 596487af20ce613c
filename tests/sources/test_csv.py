import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray import SgtError, verify
from sgt_ray.sources import csv as reader
from sgt_ray.sources.shard import Part, Reading, Shard, Tally
from sgt_ray.storage import File
from tests.helpers import by_row

pytestmark = pytest.mark.usefixtures("inline")

TEXTS = ["007", "NA", "null", 'He said, "no";\n\n\tand left.', "日本語|表", "x" * 200_000]


def saved(texts=TEXTS, header=("id", "text"), **dialect):
    content = io.StringIO()
    csv.writer(content, **{"lineterminator": "\n"} | dialect).writerows([header, *enumerate(texts)])
    return content.getvalue()


SAME = {
    "clean.csv": saved().encode(),
    "excel.csv": saved().replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": saved().replace("\n", "\r").encode(),
    "semicolons.csv": saved(delimiter=";").encode(),
    "stated.csv": ("sep=^\n" + saved(delimiter="^")).encode(),
    "tabs.tsv": saved(delimiter="\t").encode(),
    "tabs.csv": saved(delimiter="\t").encode(),
    "quoted.CSV.gz": gzip.compress(saved(quoting=csv.QUOTE_ALL).encode("utf-8-sig")),
    "header.csv": saved(header=["ID ", "Text ", "", ""]).encode(),
    "wrapped.csv": saved(header=["its id,\n(a number)", "text"]).encode(),
    "title.tsv": ("Text\t\n" + saved(delimiter="\t")).encode(),
    "title.csv": ("Our texts,\n,\n\n" + saved() + ",\n\n").encode(),
    "joined.csv": saved(TEXTS[:2]).encode() + saved(TEXTS[2:]).encode("utf-8-sig"),
    "unended.csv": saved().rstrip().encode(),
    "cp932.csv": saved().encode("cp932"),
    "utf-16.tsv": saved(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_gives_the_same_documents_however_it_was_saved(project, monkeypatch, name):
    monkeypatch.setattr(reader, "_CHUNK_BYTES", 37)
    stem = name.partition(".")[0]
    project.add_file(name, SAME[name], encoding=stem if stem in ("cp932", "utf-16") else "utf-8")
    skipped = project.build(block_tokens="1M").manifest.sources["only"].skipped
    assert [text for _, text in sorted(by_row(project).items())] == TEXTS
    counted = {"title": {"above_header": 1}, "joined": {"repeated_header": 1}}
    assert skipped == counted.get(stem, {})


def test_a_row_is_the_line_where_it_starts(project):
    project.add_file("a.csv", b'text, id\n"two\nlines", 1\n\n, 2\nlast, "3,4"\n')
    assert project.build().manifest.sources["only"].skipped == {"empty": 1}
    assert by_row(project) == {2: "two\nlines", 6: "last"}
    assert verify(project.output, sample=2).faults == []


@pytest.mark.parametrize(
    ("content", "settings", "texts"),
    [
        (b'text\nDear Sir,\nHallo, Welt\n"a\nb"', {}, ["Dear Sir,", "Hallo, Welt", "a\nb"]),
        (b'text,"Name, full"\n    indented,x', {}, ["    indented"]),
        (b'n\ttext\n1\t"A\n2\tb"\n3\t"C" d', {"quotes": False}, ['"A', 'b"', '"C" d']),
        (b'n\ttext\n1\t"A\n2\tb"', {"quotes": True}, ["A\n2\tb"]),
    ],
)
def test_separators_spaces_and_quotes_that_are_text_stay(project, content, settings, texts):
    project.add_file("a.csv", content, **settings)
    project.build()
    assert [text for _, text in sorted(by_row(project).items())] == texts
    assert verify(project.output, sample=3).faults == []


@pytest.mark.parametrize("format", ["csv", "text"])
def test_utf8_with_its_bom_is_not_read_in_another_encoding(project, format):
    content = "id,text\n1,こんにちは世界".encode("utf-8-sig")
    project.add_file("a.csv", content, format=format, encoding="cp932")
    with pytest.raises(SgtError, match=r"not cp932 text \(it starts with UTF-8's BOM"):
        project.build()


@given(
    st.lists(st.text(st.sampled_from('a日 ,;|\t"\n\0\x0c\u2028\x85\\'), min_size=1), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_any_text_comes_back(texts, delimiter):
    content = saved(texts, delimiter=delimiter).encode()
    part = Part(Shard(File("/a.csv", 0, ""), "", "csv", quotes=True))
    read = reader.documents(io.BytesIO(content), part, Reading(False, 999, 0, 0), Tally())
    assert [text for _, text in read] == texts


@pytest.mark.parametrize(
    ("row", "reason", "cause"),
    [
        (b"3,a, b", "wrong_cell_count", ", line 4: 3 cell.*needs quotes"),
        (b"3,Dear Sir,", "wrong_cell_count", ", line 4: 3 cell"),
        (b"3", "wrong_cell_count", ", line 4: 1 cell"),
        (b"3,\xff", "invalid_encoding", r": not utf-8 text \(line 4"),
    ],
)
def test_a_bad_row_stops_the_build_or_is_listed(project, row, reason, cause):
    project.add_file("a.csv", saved(["é", "b"]).encode() + row + b"\n4,c\n")
    with pytest.raises(SgtError, match=f"a.csv{cause}"):
        project.build()
    assert project.build(on_bad_row="skip").manifest.sources["only"].skipped == {reason: 1}
    assert by_row(project) == {2: "é", 3: "b", 5: "c"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id;body\n1;a\n", r"no column 'text'.*\['id', 'body'\]"),
        (b"id,type,body\n1,text,a\n2,image,b", r"no column 'text'.*\['id', 'type', 'body'\]"),
        (b'id\ttext\n1\t"It begins\n2\tand ends."\n', "line 2: either a quoted cell runs over 2"),
        (b"text,text\na,b\n", "'text' stands twice"),
        (b'text\na\n"cut\noff', "line 3: invalid CSV"),
        (b'text\n"Yes" she said\n', "line 2: invalid CSV"),
        (b"text\n" + b"x" * 999, "line 2: longer than `max_line_bytes`"),
        ("text\n日本\n語\n".encode("cp932"), "not utf-8 text"),
        ("本文\n日本\n".encode("cp932"), "not utf-8 text"),
        ("text\na\n".encode("utf-16"), "UTF-16"),
        (b"PK\x03\x04....", "a workbook"),
    ],
)
def test_faults_that_are_never_skipped(project, content, cause):
    project.add_file("a.csv", content)
    with pytest.raises(SgtError, match=f"a.csv.*{cause}"):
        project.build(on_bad_row="skip", max_line_bytes=99)

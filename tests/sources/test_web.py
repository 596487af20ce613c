"""WARC, WET and folders of pages."""

import bz2
import gzip
import lzma
import zlib

import brotli
import pytest

from sgt_ray import Recipe, SgtError, verify
from tests.helpers import by_row, in_process, index, succeed
from tests.web import archive, in_three_encodings, japanese, page, prose, record, response

pytestmark = pytest.mark.usefixtures("inline")

TEXT = prose(0)
PAGE = page(TEXT).encode()
both_extractors = pytest.mark.parametrize("extractor", ["resiliparse", "trafilatura"])


def read(project, records, **settings):
    project.add_file("a.warc.gz", archive(records), **settings)
    skipped = project.build().manifest.sources["only"].skipped
    return by_row(project), skipped


def chunked(body):
    pieces = [body[at : at + 99] for at in range(0, len(body), 99)] + [b""]
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.warc", bytes),
        ("a.WARC.GZ", gzip.compress),
        ("a.warc.bz2", bz2.compress),
        ("a.warc.xz", lzma.compress),
    ],
)
def test_pages_are_taken_and_every_other_record_is_counted(project, name, pack):
    others = {
        "record:warcinfo": record(b"software: x", "warcinfo"),
        "record:request": record(b"GET / HTTP/1.1\r\n\r\n", "request"),
        "record:revisit": record(b"", "revisit"),
        "status:404": response(PAGE, status=404),
        "status:206": response(PAGE, status=206),
        "not_html": response(b"%PDF" * 50_000, Content_Type="application/pdf"),
        "not_http": record(
            b"example.org. 1 IN A 192.0.2.1", url="dns:x", **{"Content-Type": "text/dns"}
        ),
        "empty": response(page()),
        "undecodable": response(b"\x1f\x8b\x08" + PAGE[::-1], Content_Encoding="gzip"),
        "too_large": response(gzip.compress(b" " * 17_000_000, 1), Content_Encoding="gzip"),
        "wrong_charset": response(page(japanese(0)).encode("cp932")),
    }
    records = [*others.values(), response(PAGE), response(page(prose(1)), Content_Type=None)]
    project.add_file(name, pack(b"".join(records)))
    assert project.build().manifest.sources["only"].skipped == dict.fromkeys(others, 1)
    assert by_row(project) == {12: TEXT, 13: prose(1)}
    assert verify(project.output, sample=9).ok


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (chunked(PAGE), {"Transfer_Encoding": "chunked"}),
        (gzip.compress(PAGE), {"Content_Encoding": "X-GZIP"}),
        (zlib.compress(PAGE), {"Content_Encoding": "deflate"}),
        (zlib.compress(PAGE)[2:-4], {"Content_Encoding": "deflate"}),
        (
            chunked(brotli.compress(PAGE)),
            {"Content_Encoding": "br", "Transfer_Encoding": "Chunked"},
        ),
        (chunked(gzip.compress(PAGE)), {"Transfer_Encoding": "gzip, chunked"}),
        (PAGE, {"Content_Encoding": "gzip", "Transfer_Encoding": "chunked"}),
        (chunked(PAGE + b" " * 9000)[:-99], {"Transfer_Encoding": "chunked"}),
        (PAGE, {"Content_Type": "text/html, text/html; charset*=x; charset*0=y"}),
        (PAGE, {"Content_Encoding": "UTF-8", "Content_Type": "TEXT/HTML; charset=none"}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else " ".join(value.values()),
)
def test_encodings_are_undone_also_where_the_crawler_has_done_that(project, body, headers):
    assert read(project, [response(body, **headers)]) == ({1: TEXT}, {})


@both_extractors
def test_japanese_is_decoded_as_by_a_browser(project, extractor):
    records, texts = in_three_encodings(3)
    unlabelled = response(page(texts[1]).encode("cp932"), Content_Type="text/html")
    overruled = response(
        b"\xef\xbb\xbf" + page(texts[0]).encode(), Content_Type="text/html; charset=latin1"
    )
    found, _ = read(project, [*records, unlabelled, overruled], extractor=extractor)
    assert [found[row] for row in range(1, 6)] == [*texts, texts[1], texts[0]]


@both_extractors
def test_code_keeps_its_indentation_and_furigana_is_left_out(project, extractor):
    code = "def f(x):\n    if x < 2:\n\t\treturn  1\n\n    return 2"
    marked = code.replace("<", "&lt;").replace("return", "<b>return</b>").replace("1\n", "1<br>")
    ruby = "<ruby>漢<rp>(</rp><rt>かん</rt><rp>)</rp></ruby>"
    ruby += "<ruby><rb>東</rb><rb>京</rb><rt>とうきょう</ruby>"
    steps = "<ul><li>Open the first window slowly<li>Close the second window</ul>"
    html = page(
        TEXT, f"<pre><code>{marked}</code></pre>", f"この{ruby}です。{japanese(0)}", steps, prose(1)
    )
    [text] = read(project, [response(html)], extractor=extractor)[0].values()
    assert f"\n{code}\n" in text and "この漢東京です。" in text and "Close the second" in text
    assert not any(word in text for word in ("かん", "Home", "Privacy", "var x"))


@both_extractors
@pytest.mark.parametrize(
    "html",
    [
        "<ol><li>Run:<ul><li><a href=a>Then</a> so:<pre>x = 1\nif x:\n    f(x)</pre></ul></ol>",
        "<pre><ol><li>x = 1<li>if x:<li>    f(x)</ol></pre>",
    ],
)
def test_code_within_a_list_stands_as_it_is(project, extractor, html):
    [text] = read(project, [response(page(TEXT, html, prose(1)))], extractor=extractor)[0].values()
    assert "\nx = 1\nif x:\n    f(x)\n" in text


@pytest.mark.parametrize("item", ["<ul><li>x", "<ol><li>x", f"<ul><li>{TEXT[:99]}<a>x</a>"])
def test_lists_that_are_never_closed_give_no_more_text_than_the_page_has(project, item):
    [text] = read(project, [response(page(TEXT, item * 2000))])[0].values()
    assert len(text) < len(page(TEXT, item * 2000))


@pytest.mark.parametrize(("encoding", "codec"), [("utf-8-sig", "utf-8"), ("shift_jis", "cp932")])
def test_a_given_encoding_overrules_the_page(project, encoding, codec):
    text = f"①髙{japanese(0)}"
    body = page(text, head="<meta charset=latin1>").encode(codec)
    records = [response(body, Content_Type="text/html"), response(b"%PDF-1.4 " + PAGE[99:])]
    assert read(project, records, encoding=encoding) == ({1: text}, {"not_html": 1})


@both_extractors
def test_a_page_gives_its_text_whatever_came_before(project, extractor):
    assert set(read(project, [response(PAGE)] * 9, extractor=extractor)[0].values()) == {TEXT}
    assert len(project.texts()) == 9


def test_wet_has_the_text_and_is_left_out_beside_its_warc(project):
    wet = archive([record(b"", "warcinfo"), record(f"Menu\n{TEXT}\n".encode(), "conversion")])
    (folder := project.folder / "crawl").mkdir()
    (folder / "a.warc.wet.gz").write_bytes(wet)
    project.settings["sources"]["a"] = {"path": "crawl"}
    project.build()
    assert by_row(project) == {2: f"Menu\n{TEXT}"}
    (folder / "a.warc.gz").write_bytes(archive([response(PAGE)]))
    project.build(overwrite=True)
    assert project.texts() == [TEXT]


GOOD = response(PAGE)
PACKED = archive([GOOD])


@pytest.mark.parametrize(
    ("name", "content", "offset"),
    [
        ("a.warc", GOOD * 2 + GOOD[:-40], 2 * len(GOOD)),
        ("a.warc", GOOD + GOOD[:30], len(GOOD)),
        ("a.warc", GOOD + response(PAGE, status=404)[:-40], len(GOOD)),
        ("a.warc", GOOD + GOOD.partition(b"HTTP/1.1")[0], len(GOOD)),
        ("a.warc", GOOD * 2 + b"junk\r\n" + GOOD, len(GOOD)),
        ("a.warc", GOOD + GOOD.replace(b"<title>", b"<title>more") + GOOD, len(GOOD)),
        ("a.warc", b'{"text": "a"}\n', 0),
        ("a.warc.gz", PACKED * 2 + PACKED[:-20], 2 * len(PACKED)),
        ("a.warc.gz", PACKED + PACKED[:99] + b"\xff" * 9 + PACKED[108:] + PACKED, len(PACKED)),
        ("a.warc.gz", archive([GOOD, GOOD[:-40]]), len(GOOD)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_damage_is_named_with_its_offset_and_never_skipped(project, name, content, offset):
    project.add_file(name, content)
    with pytest.raises(SgtError, match=rf"{name}: .*offset {offset}\b"):
        project.build(on_bad_row="skip")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("a.warc", {"format": "text"}, "Remove `format`"),
        ("a.txt", {"format": "text"}, "Set `format: warc`"),
        ("a.jsonl", {}, "Set `format: warc`"),
        ("a.jsonl", {"extractor": "trafilatura"}, "`extractor` is for WARC"),
        ("a.warc", {"text_field": "html"}, "holds web pages"),
        ("a.warc", {"filters": {"where": {"lang": "ja"}}}, "no column 'lang'"),
        ("a.html", {}, "`format: html`"),
        ("a.html", {"format": "html", "filters": {"url_blocklist": "x"}}, "needs columns"),
    ],
)
def test_mistakes_are_named(project, name, settings, message):
    project.add_file(name, GOOD, **settings)
    with pytest.raises(SgtError, match=message):
        project.build()


def test_an_archive_streams_from_s3(project, bucket):
    records, texts = in_three_encodings(6)
    bucket.put_object(Key="crawl/a.warc.gz", Body=archive(records))
    project.build(sources={"a": {"path": f"s3://{bucket.name}/crawl"}})
    assert sorted(project.texts()) == sorted(texts)


def test_a_folder_of_pages(project):
    (folder := project.folder / "site/sub").mkdir(parents=True)
    files = {
        "a.html": PAGE,
        "b.php?id=1": page(prose(1)).encode(),
        "c.css": b"p {}",
        "d": b"\x89PNG",
    }
    files["e.HTM"] = page(japanese(0), head="<meta charset=shift_jis>").encode("cp932")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    built = project.build(sources={"a": {"path": "site", "format": "html"}})
    names = (row["shard"].rpartition("/")[2] for row in index(project.output))
    texts = {"a.html": TEXT, "b.php?id=1": prose(1), "e.HTM": japanese(0)}
    assert dict(zip(names, project.texts(), strict=True)) == texts
    assert built.manifest.sources["a"].skipped == {"not_html": 1}
    assert verify(project.output, sample=9).ok


def test_init_and_plan_read_archives_and_pages(project, capsys):
    records, texts = in_three_encodings(6)
    for name in ("crawl", "site"):
        (project.folder / "data" / name).mkdir(parents=True)
    (project.folder / "data/crawl/a.warc.gz").write_bytes(archive(records))
    (project.folder / "data/site/a.html").write_bytes(PAGE)
    succeed("init", project.folder / "data", "--to", project.path)
    sources = Recipe.load(project.path).sources
    assert [(one.format, one.language) for one in sources.values()] == [
        (None, "ja"),
        ("html", "en"),
    ]
    capsys.readouterr()
    plan = in_process(capsys, "plan", project.path, "--set", "tokenizer=bytes.json")
    assert plan["sources"]["crawl"]["tokens"] == sum(len(text.encode()) + 1 for text in texts)

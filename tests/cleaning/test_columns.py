"""What the filters know of a row besides its text: `columns` for functions, and URLs."""

import gzip
import json

import pytest

from sgt_ray import SgtError, verify
from tests.helpers import by_row, in_process, parquet, succeed
from tests.web import archive, page, prose, response

pytestmark = pytest.mark.usefixtures("inline")

FUNCTIONS = """
def sign(text, columns):
    return f"{text} {columns['url']} {columns.get('meta', {}).get('stars')}"

def keep(text, columns):
    return "/no" not in columns["url"]

def scores(texts, columns):
    return [len(one["url"]) for one in columns]

def plain(text, suffix="!"):
    return text + suffix
"""
URLS = ["http://a.org/", "http://a.org/no", "http://a.org/far-too-long"]


def as_file(form, urls):
    texts = [prose(number) for number in range(len(urls))]
    rows = [
        {"text": t, "url": url, "meta": {"stars": 0.9}} for t, url in zip(texts, urls, strict=True)
    ]
    return {
        "jsonl": lambda: "\n".join(map(json.dumps, rows)).encode(),
        "parquet": lambda: parquet({key: [row[key] for row in rows] for key in rows[0]}),
        "csv": lambda: "".join(
            ["url,text\n", *(f"{r['url']},{r['text']}\n" for r in rows)]
        ).encode(),
        "warc.gz": lambda: archive(response(page(r["text"]), f"<{r['url']}>") for r in rows),
    }[form]()


@pytest.mark.parametrize(
    ("form", "stars"), [("jsonl", 0.9), ("parquet", 0.9), ("csv", None), ("warc.gz", None)]
)
def test_a_function_with_that_parameter_gets_the_columns(project, form, stars):
    (project.folder / "f.py").write_text(FUNCTIONS)
    filters = {"transform": "f.py:sign", "function": "f.py:keep"}
    filters["score"] = {"function": "f.py:scores", "max": 20}
    project.add_file(f"a.{form}", as_file(form, URLS), filters=filters)
    assert project.build().manifest.sources["only"].skipped == {"function": 1, "score": 1}
    assert project.texts() == [f"{prose(0)} http://a.org/ {stars}"]
    assert verify(project.output, sample=9).ok
    succeed("plan", project.path, "--set", "cache=other")
    filters = {"transform": "f.py:plain", "where": {"url": URLS[1]}}
    project.add_file(f"b.{form}", as_file(form, URLS), filters=filters)
    project.build(overwrite=True)
    assert project.texts() == [f"{prose(1)}!"]


LIST = """\ufeff# A comment\r
Spam.example\r
[Adblock Plus]
::1 localhost ip6-localhost
0.0.0.0 first.example hosts.example # from a hosts file
*.star.example
||ad.example^
https://pasted.example/
日本語.example

192.0.2.1
"""
BLOCKED = [
    "http://spam.example",
    "https://user:pw@A.B.SPAM.example.:8080/x",
    "spam.example/no-scheme",
    "http://hosts.example/",
    "http://star.example/",
    "http://x.ad.example/",
    "http://pasted.example/a",
    "http://xn--wgv71a119e.example/",
    "http://www.日本語.example/",
    "http://192.0.2.1/",
]
ALLOWED = ["http://notspam.example/", "http://spam.example.org/", "http://a.org/spam.example"]
ALLOWED += ["http://example/", "http://[broken/"]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "warc.gz"])
def test_a_listed_domain_covers_its_subdomains_and_nothing_else(project, form):
    (project.folder / "domains.txt.gz").write_bytes(gzip.compress(LIST.encode()))
    project.add_file(
        f"a.{form}", as_file(form, ALLOWED + BLOCKED), filters={"url_blocklist": "domains.txt.gz"}
    )
    assert project.build().manifest.sources["only"].skipped == {"url_blocklist": len(BLOCKED)}
    assert sorted(project.texts()) == sorted(map(prose, range(len(ALLOWED))))
    assert "near that" not in (project.output / "dropped.jsonl").read_text()


def test_a_changed_list_is_another_filter(project):
    project.add_file(
        "a.jsonl",
        as_file("jsonl", ["http://a.org", "http://b.org", None]),
        filters={"url_blocklist": "d.txt"},
    )
    for domain, rows in {"a.org": [2, 3], "b.org": [1, 3]}.items():
        (project.folder / "d.txt").write_text(domain)
        project.build(overwrite=True)
        assert sorted(by_row(project)) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.org\nb.org/page\n", "line 2: 'b.org/page' is no domain"),
        (b"a.org,b.org", "line 1"),
        ("a.org、b.org".encode(), "line 1"),
        (b"# none", "is empty"),
        ("a.org".encode("utf-16"), "not UTF-8"),
        (b"a.org", "row 1: `url_blocklist` needs one of"),
    ],
)
def test_a_list_that_could_not_work_is_refused(project, content, message):
    (project.folder / "d.txt").write_bytes(content)
    project.add("a", 3, filters={"url_blocklist": "d.txt"})
    with pytest.raises(SgtError, match=message):
        project.build()


@pytest.mark.parametrize("is_cached", [False, True])
def test_plan_shows_what_stays_what_was_measured_and_what_changes(project, capsys, is_cached):
    (project.folder / "f.py").write_text("f = lambda text: text.replace('Menu ', '')")
    texts = [
        "Menu write to a@example.org today",
        "tiny",
        "long enough as it is",
        "and this one too",
    ]
    filters = {"transform": "f.py:f", "mask_pii": True, "min_characters": 9}
    project.add("a", texts, filters=filters)
    project.build() if is_cached else project.recipe()
    source = in_process(capsys, "plan", project.path)["sources"]["a"]
    assert (source["stays"], source["dropped"]["too_short"]["values"]) == (0.75, [4])
    [transform], [mask] = source["changes"].values()
    assert transform["before"] == f"Menu {transform['after']}" == f"Menu {mask['after']}"
    assert mask["before"] == "write to a@example.org today" != mask["after"]
    succeed("plan", project.path)
    shown = capsys.readouterr().out
    assert all(one in shown for one in ["row 2 (4): 'tiny'", "before: 'Menu", "in all, 75.0%"])

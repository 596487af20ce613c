"""What must not reach other people."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sgt_ray import Recipe, SgtError, verify
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from sgt_ray.publish.upload import publish
from sgt_ray.report.forecast import forecast
from sgt_ray.report.page import write_report
from tests.helpers import contents, jsonl, texts_of, write_rows

pytestmark = pytest.mark.usefixtures("inline")
REPO = "hf://datasets/o/blocks"


@pytest.mark.parametrize("gated", [False, True])
def test_a_build_into_a_public_repo_needs_allow(project, hub, inline, gated):
    project.add("a", 20)
    repo = hub.add("o/blocks", {}, gated=gated)
    with pytest.raises(SgtError, match=r"public.*allow: \[public_output\]") as refusal:
        project.build(output=REPO)
    assert not repo.files and not inline["tokenize"]
    assert estimate(Recipe.load(project.path), None, Progress()).refusals == [str(refusal.value)]
    project.build(output=REPO, allow=["public_output"])
    assert "manifest.json" in repo.files


@pytest.mark.parametrize("access", ["private", "gated"])
def test_a_private_or_gated_source_is_not_shared_unless_the_recipe_says_so(project, hub, access):
    hub.add("o/data", {"a.jsonl": jsonl(texts_of("a", 9))}, **{access: True})
    source = {"path": "hf://datasets/o/data"}
    project.build(sources={"a": source})
    with pytest.raises(SgtError, match="`redistribute: false`: a"):
        publish(project.output, "o/blocks", public=True)

    # Release 0.1.0 wrote `true` for every source that did not say.
    path = project.output / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["recipe"]["sources"]["a"]["redistribute"] = True
    del manifest["defaults"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(SgtError, match="`redistribute: false`: a"):
        publish(project.output, "o/blocks", public=True)
    assert "o/blocks" not in hub.repos

    project.build(overwrite=True, sources={"a": source | {"redistribute": True}})
    assert publish(project.output, "o/blocks", public=True).public


def readable(files):
    """All the text in a repo, with that of its Parquet files."""
    return "\n".join(
        str(pq.read_table(pa.BufferReader(content)).to_pylist())
        if name.endswith(".parquet")
        else content.decode(errors="replace")
        for name, content in files.items()
    )


@pytest.mark.parametrize(
    ("command", "borrows"), [("publish", True), ("build", False), ("build", True)]
)
def test_a_repo_gets_no_local_path_and_nothing_that_was_dropped(project, hub, command, borrows):
    rows = [{"text": text, "by": "ann@example.org"} for text in texts_of("mail", 60)]
    write_rows(project.folder / "mail.jsonl", [*rows, {"text": "no", "by": "optout@example.org"}])
    write_rows(project.folder / "exam.jsonl", [{"question": "What is the longest river of all?"}])
    (project.folder / "notes").mkdir()
    kept = "a note that stays, " * 5
    for name, text in {"a": kept, "b-secret-copy": kept, "c-secret-short": "x"}.items():
        (project.folder / f"notes/{name}.txt").write_text(text)
    (project.folder / "notes/d-secret-binary.txt").write_bytes(b"\0\0")
    (project.folder / "words.txt").write_text("spam")
    (project.folder / "f.py").write_text(
        "keep = lambda text: bool(open(__file__[:-4] + 'words.txt'))"
    )
    where = {"where": {"by": {"not": "optout@example.org"}}, "function": "f.py:keep"}
    short = {"min_characters": 5, "blocklist": "words.txt"}
    project.settings |= {
        "on_bad_row": "skip",
        "near_duplicates": True,
        "decontaminate": "exam.jsonl",
    }
    project.settings["sources"] = {
        "mail": {"path": "mail.jsonl", "filters": where},
        "notes": {"path": "notes", "format": "text", "filters": short},
    }
    if borrows:
        project.build(output="lender", validation_tokens=300)
        project.settings["validation_from"] = "lender"
    if command == "publish":
        project.build()
        publish(project.output, "o/blocks")
    else:
        project.build(output=REPO)
        assert project.build(output=REPO).blocks_written == 0

    for files in hub.repos["o/blocks"].history:
        for secret in (project.folder.name, "optout@", "-secret-"):
            assert secret not in readable(files)
    assert "mail.jsonl" in readable(hub.repos["o/blocks"].files)
    assert verify(REPO, sample=99, recipe=project.path).faults == []
    with pytest.raises(SgtError, match="Add --recipe"):
        verify(REPO, sample=1)
    write_report(REPO, to=str(project.folder / "page.html"))
    assert "mail.jsonl" in (project.folder / "page.html").read_text()


def test_rows_that_were_held_back_show_only_their_origin(project):
    rows = [{"text": "fine", "consent": True}, {"text": "my diagnosis", "consent": False}]
    write_rows(project.folder / "a.jsonl", [*rows, {"text": "my password", "consent": True}])
    (project.folder / "f.py").write_text("scrub = lambda text: None if 'pass' in text else text")
    filters = {"where": {"consent": True}, "transform": "f.py:scrub"}
    project.settings["sources"]["a"] = {"path": "a.jsonl", "filters": filters}
    planned = estimate(Recipe.load(project.recipe()), None, Progress())
    project.build()
    write_report(project.output)
    stored = contents(project.output, "*.*") | contents(project.folder / "cache", "tokens/*")
    shown = forecast(planned) + str(planned) + str(stored)
    assert "diagnosis" not in shown and "my password" not in shown
    dropped = map(json.loads, (project.output / "dropped.jsonl").read_text().splitlines())
    assert [(one["row"], one["reason"]) for one in dropped] == [(2, "where"), (3, "transform")]
    assert "a.jsonl, row 2" in (project.output / "report.html").read_text()

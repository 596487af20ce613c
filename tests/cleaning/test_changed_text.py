"""Filters that change text, their order, and what `plan`, `verify` and `show` make of them."""

import shutil

import pytest

from sgt_ray import Blocks, Recipe, SgtError, verify
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from sgt_ray.report.forecast import forecast
from sgt_ray.report.page import write_report
from sgt_ray.report.show import at_token
from tests.helpers import jsonl, kept

pytestmark = pytest.mark.usefixtures("inline")

CODE = """
def strip(text):
    return None if "spam" in text else text.removeprefix("MENU ").replace(" at ", "@")

def keep(text):
    return "MENU" not in text and "@" not in text
"""
TEXTS = ["MENU ask a at b.jp", "spam from c@d.jp", "MENU ", "MENU hi", "unchanged"]
FILTERS = {"function": "f:keep", "min_characters": 3, "mask_pii": True, "transform": "f:strip"}


@pytest.fixture
def changed(project):
    (project.folder / "f.py").write_text(CODE)
    result = kept(project, TEXTS, **FILTERS)
    assert result == (["ask [EMAIL]", "unchanged"], {"transform": 2, "too_short": 1})
    return project


def test_the_output_shows_the_changed_text_and_counts_the_changes(changed):
    blocks = Blocks(changed.output)
    assert blocks.manifest.sources["a"].changed == {"transform": 2, "mask_pii": 1}
    assert at_token(blocks, 0)[0].text in ("ask [EMAIL]", "unchanged")
    write_report(changed.output)
    assert "spam from" not in (changed.output / "report.html").read_text()


def test_verify_changes_the_sample_as_the_build_did(changed):
    assert verify(changed.output, sample=2).faults == []
    (changed.folder / "f.py").write_text("strip = str.upper")
    faults = verify(changed.output, sample=2).faults
    assert len(faults) == 2 and "after its transform" in faults[0]


def test_verify_runs_no_code_that_a_foreign_manifest_names(changed):
    copy = shutil.copytree(changed.output, changed.folder / "downloaded")
    (changed.folder / "f.py").write_text(CODE + "open(__file__ + '.ran', 'w').close()")
    with pytest.raises(SgtError, match="--recipe"):
        verify(copy, sample=2)
    assert not (changed.folder / "f.py.ran").exists()
    assert verify(copy, sample=2, recipe=changed.path).faults == []


def test_a_changed_rule_redoes_only_its_own_source(changed):
    changed.add("b", 4, filters={"mask_pii": True})
    assert changed.build(overwrite=True).shards_tokenized == 2
    changed.settings["sources"]["a"]["filters"] = {"transform": "f:strip"}
    assert changed.build(overwrite=True).shards_tokenized == 2
    (changed.folder / "f.py").write_text("strip = str.upper")
    assert changed.build(overwrite=True).shards_tokenized == 2 and "UNCHANGED" in changed.texts()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / (text != 'b') and text", "row 2: .* raised ZeroDivision"),
        ("True", "row 1: .* gave True"),
    ],
)
def test_a_transform_that_fails_is_named_with_the_row(project, body, message):
    (project.folder / "f.py").write_text(f"f = lambda text: {body}")
    with pytest.raises(SgtError, match=message):
        kept(project, list("abab"), transform="f:f")


def test_plan_shows_what_each_rule_drops_before_and_after_a_build(project):
    (project.folder / "f.py").write_text(CODE)
    project.add("a", [*TEXTS, *["spam \x1b"] * 5], shards=1, filters=FILTERS)
    for _ in ("from a sample", "from the cache"):
        plan = estimate(Recipe.load(project.recipe()), None, Progress())
        dropped = plan.sources["a"].dropped
        assert {why: one.share for why, one in dropped.items()} == {
            "transform": 0.7,
            "too_short": 0.1,
        }
        assert dropped["too_short"].examples == [(f"{project.folder}/a/000.jsonl.gz", 4, "hi")]
        assert plan.warnings == ["a: transform drops 70% of its documents. Check the examples."]
        assert "a: mask_pii changes 10.0%" in forecast(plan) and "row 4 (2): 'hi'" in forecast(plan)
        project.build()


def test_a_shard_counts_by_its_size_and_not_by_its_sample(project, monkeypatch):
    monkeypatch.setattr("sgt_ray.forecast.estimate._SAMPLE_BYTES", 120_000)
    project.add("a", ["short", "a long text"], filters={"min_characters": 6})
    (project.folder / "a/large.jsonl").write_bytes(jsonl(["short"] * 60_000))
    (project.folder / "a/small.jsonl").write_bytes(jsonl(["a long text"] * 20_000))
    source = estimate(Recipe.load(project.recipe()), None, Progress()).sources["a"]
    assert not source.exact
    assert source.dropped["too_short"].share == pytest.approx(0.75, abs=0.01)


def test_plan_warns_when_a_presets_rules_drop_most_between_them(project):
    project.add("a", ["short", "a " * 60], filters={"quality": "en"})
    warnings = estimate(Recipe.load(project.recipe()), None, Progress()).warnings
    assert "a: quality drops 100% of its documents. Check the examples." in warnings

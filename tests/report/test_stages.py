"""The commands that go by stage."""

import json

import pytest

from sgt_ray import Blocks, Recipe, verify
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from sgt_ray.publish.upload import publish
from sgt_ray.report.forecast import forecast
from sgt_ray.report.page import write_report
from sgt_ray.report.show import at_step, at_token
from sgt_ray.report.summary import summarize
from tests.helpers import size_of

STAGES = [
    {"name": "main", "tokens": 12_000},
    {"name": "<b>末", "tokens": 6000, "weights": {"a": 1, "b": 3}},
]


@pytest.fixture
def staged(project, inline):
    project.size = size_of(project.add("a", 300, weight=1))
    project.add("b", 200, weight=0)
    project.add("idle", 5, weight=0)
    project.settings |= {"stages": STAGES, "validation_tokens": 500, "near_duplicates": True}
    return project


def test_plan(staged):
    result = estimate(Recipe.load(staged.recipe()), None, Progress())
    assert [stage.tokens_by_source for stage in result.stages] == [
        {"a": 12_000},
        {"a": 1500, "b": 4500},
    ]
    assert (result.tokens, result.blocks) == (18_000, 5)
    assert result.sources["a"].epochs == pytest.approx(13_500 / (staged.size - 500))
    assert ["b", "4,500", "75.0%"] in map(str.split, forecast(result).splitlines())
    assert not result.refusals and result.sources["idle"].shards_to_read == 0


def test_summary_report_and_show(staged):
    assert ["<b>末", "2", "6,000"] in map(str.split, summarize(staged.build()).splitlines())
    write_report(staged.output)
    page = (staged.output / "report.html").read_text()
    assert "<th>&lt;b&gt;末<th>12,000<th>2<th>" in page and "<b>" not in page

    blocks = Blocks(staged.output)
    assert [at_token(blocks, n)[0].stage for n in (11_999, 12_000)] == ["main", "<b>末"]
    last = 11_999 // 50 // 4
    assert {passage.stage for passage in at_step(blocks, last, 50, 4, 0)} == {"main"}
    assert {passage.stage for passage in at_step(blocks, last + 1, 50, 4, 0)} == {"<b>末"}


def test_verify_holds_each_stage_to_its_own_shares(staged):
    staged.build()
    assert "<b>末: 6,000 tokens" in str(verify(staged.output, sample=20))
    path = staged.output / "manifest.json"
    manifest = json.loads(path.read_text())
    for source in manifest["stages"][1]["sources"].values():
        source["target_share"] = 0.5
    path.write_text(json.dumps(manifest))
    assert "block_00003.npy: up to here in the stage '<b>末'" in verify(staged.output).faults[0]


def test_publishing_an_extension_sends_only_its_blocks_and_a_card_by_stage(staged, hub):
    repo = hub.add("me/data", {}, private=True)
    staged.build(stages=[], total_tokens=12_000, sources={"a": {"path": "a"}})
    publish(staged.output, "me/data")
    staged.build()
    published = publish(staged.output, "me/data")
    assert (published.blocks_uploaded, published.blocks_skipped) == (2, 4)
    assert verify(published.url).ok
    card = repo.files["README.md"].decode()
    assert "| main | 12,000 | 3 | a 100.00% |" in card and "| &#60;b&#62;末 | 6,000 | 2 |" in card

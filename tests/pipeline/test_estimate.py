import io
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sgt_ray import Recipe
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from sgt_ray.report.forecast import forecast
from tests.helpers import contents, jsonl, size_of, texts_of


def plan(project, parameters=None, **settings):
    return estimate(Recipe.load(project.recipe(**settings)), parameters, Progress())


@pytest.mark.parametrize("kind", ["gz", "jsonl", "parquet"])
def test_a_sample_comes_close_and_the_cache_is_exact(project, inline, monkeypatch, kind):
    monkeypatch.setattr("sgt_ray.forecast.estimate._SAMPLE_BYTES", 120_000)
    monkeypatch.setattr("sgt_ray.sources.jsonl._CHUNK_BYTES", 4096)
    texts, table = texts_of("only", 6000), io.BytesIO()
    pq.write_table(pa.table({"text": texts}), table)
    if kind == "gz":
        project.add("only", texts, shards=12)
    else:
        project.add_file(f"a.{kind}", jsonl(texts) if kind == "jsonl" else table.getvalue())
    rough = plan(project)
    assert rough.sources["only"].tokens == pytest.approx(size_of(texts), rel=0.05)
    assert "~" in forecast(rough).splitlines()[1] and not (project.folder / "cache").exists()
    project.build(block_tokens="1M")
    exact = plan(project).sources["only"]
    assert exact.tokens == size_of(texts) and "~" not in forecast(plan(project)).splitlines()[1]
    assert exact.characters_per_token == sum(map(len, texts)) / size_of(texts)


def test_shares_sizes_and_warnings(project, hub, monkeypatch):
    project.add("small", ["x" * 99] * 10, weight=1, language="ja")
    project.add("large", ["y" * 99] * 990, weight=3, language="en", min_shards=1)
    files = contents(project.folder / "large", "*")
    hub.add("o/data", files)
    project.settings["sources"]["large"]["path"] = "hf://datasets/o/data"
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    result = plan(project, parameters=2000, total_tokens="20k")

    small = result.sources["small"]
    assert (small.natural_share, small.target_share, small.epochs) == (0.01, 0.25, 5)
    assert (result.languages, result.blocks) == ({"ja": 0.25, "en": 0.75}, 4)
    assert result.download_bytes == sum(map(len, files.values())) // 2
    assert result.disk_bytes["output"] == 40_000
    text = forecast(result)
    for expected in [
        "`max_epochs: 5`, not 1",
        "repeat 5.0 times",
        "has 1 kB free",
        "for 40k tokens",
    ]:
        assert expected in text


@pytest.mark.parametrize(
    ("output", "tokens", "warns"),
    [
        ("hf://datasets/o/r", "60B", True),
        ("hf://datasets/o/r", "50B", False),
        ("out", "60B", False),
    ],
)
def test_a_hub_output_beyond_a_free_account_is_warned_of(project, hub, output, tokens, warns):
    project.add("a", 10, weight=1)
    result = plan(project, output=output, total_tokens=tokens, block_tokens="100M")
    assert ("about 120 GB, and a free account holds 100 GB" in forecast(result)) == warns
    assert any("free account" in warning for warning in result.warnings) == warns

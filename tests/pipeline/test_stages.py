"""The guarantees of `stages`, judged from the output's files alone."""

import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgt_ray import Blocks, Recipe, SgtError, verify
from sgt_ray.pipeline.output.folder import Output
from tests.helpers import (
    EOS,
    Project,
    contents,
    index,
    mtimes,
    run_inline,
    size_of,
    stream,
    texts_of,
)

MAIN = {"name": "main", "tokens": 12_345}
ANNEAL = {"name": "anneal", "tokens": 9000, "weights": {"a": 1, "late": 2}}


def by_stage(output, stages):
    """Each stage's rows of the index, with their bytes. A stage's last may be cut."""
    tokens, rows, position, found = stream(output), iter(index(output)), 0, []
    for stage in stages:
        found.append([])
        stop = position + stage["tokens"]
        while position < stop:
            row = next(rows)
            ids = tokens[position : (position := position + row["length"])].tolist()
            content = bytes(id for id in ids if id != EOS)
            found[-1].append(row | {"is_whole": ids[-1] == EOS, "bytes": content})
        assert position == stop
    assert position == len(tokens)
    return found


@st.composite
def recipes(draw):
    weights = st.dictionaries(st.sampled_from("abc"), st.integers(1, 5), min_size=1)
    sizes = draw(st.lists(st.integers(1, 9000), min_size=2, max_size=3))
    return {
        "stages": [
            {"name": f"s{i}", "tokens": size, "weights": draw(weights)}
            for i, size in enumerate(sizes)
        ],
        "block_tokens": draw(st.sampled_from([1500, 4001])),
        "validation_tokens": draw(st.sampled_from([0, 400])),
        "dedup": draw(st.booleans()),
        "seed": draw(st.integers(0, 3)),
    }


@settings(max_examples=6)
@given(recipes())
def test_stages_are_mixed_fresh_and_unmoved_by_later_ones(recipe):
    stages = recipe.pop("stages")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project = Project(Path(folder))
        project.settings |= recipe | {"min_shards": 1, "allow": ["missed_shares"]}
        shared = texts_of("shared", 12, 30)
        texts = {
            name: project.add(name, texts_of(name, count, 30) + shared, 4, max_epochs=99, weight=0)
            for name, count in {"a": 400, "b": 150, "c": 40}.items()
        }
        before = {}
        for count in range(1, len(stages) + 1):
            project.build(stages=stages[:count])
            now = mtimes(project.output, "*/block_*")
            assert before.items() < now.items()
            before = now
        project.build(stages=stages, output="at-once", cache="cold")
        assert contents(project.output) == contents(project.folder / "at-once")
        assert verify(project.output, sample=30).faults == []
        found = by_stage(project.output, stages)
        held_out = set(project.texts("val")) if recipe["validation_tokens"] else set()

    longest = max(size_of([text]) for some in texts.values() for text in some)
    uses = {name: Counter() for name in texts}
    for stage, rows in zip(stages, found, strict=True):
        assert all(row["is_whole"] for row in rows[:-1]) and rows[0]["offset"] == 0
        weights = stage["weights"]
        for block in {row["block"] for row in rows}:
            tokens = Counter()
            for row in (row for row in rows if row["block"] == block):
                tokens[row["source"]] += row["length"]
            assert tokens.keys() <= weights.keys()
            for name, weight in weights.items():
                target = tokens.total() * weight / sum(weights.values())
                assert abs(tokens[name] - target) <= 3 * longest
        for row in rows:
            own, size = texts[row["source"]], -(-len(texts[row["source"]]) // 4)
            text = own[int(Path(row["shard"]).name[:3]) * size + row["row"] - 1]
            assert text not in held_out and text.encode().startswith(row["bytes"])
            assert not row["is_whole"] or row["bytes"] == text.encode()
            counts = uses[row["source"]]
            assert counts[row["shard"], row["row"], text] == row["epoch"]
            if row["epoch"]:  # Then every other document has had its turn.
                assert min(counts.values()) >= row["epoch"]
                assert set(own) - set(shared) - held_out <= {key[2] for key in counts}
            counts[row["shard"], row["row"], text] += 1
    if recipe["dedup"]:
        kept = [key[2] for counts in uses.values() for key in counts]
        assert len(kept) == len(set(kept))


@pytest.fixture
def extended(project, inline):
    """A build that has `total_tokens`, and a source that it does not know."""
    project.add("a", 600, shards=8, weight=3, min_shards=1)
    project.add("b", 200, weight=1)
    project.settings["validation_tokens"] = 900
    project.build(total_tokens=MAIN["tokens"])
    project.add("late", 200, weight=0)
    return project


def test_a_build_gains_a_stage_that_reads_more_and_nothing_is_written_again(extended, inline):
    before = mtimes(extended.output, "*/block_*")
    read = Blocks(extended.output).manifest.sources["a"].shards_read
    reader = Blocks(extended.output)
    longer = ANNEAL | {"tokens": 27_000, "weights": {"a": 2, "late": 1}}
    built = extended.build(stages=[MAIN, longer])
    assert before.items() < mtimes(extended.output, "*/block_*").items()
    assert (built.blocks_reused, built.blocks_written) == (4, 6)
    assert built.manifest.sources["a"].shards_read > read
    assert [block.tokens for block in built.manifest.blocks[:4]] == [5000, 5000, 2345, 5000]

    tokens = stream(extended.output)
    assert reader[:].tolist() == tokens[:12_345].tolist()
    blocks = Blocks(extended.output)
    assert blocks[4990:17_400].tolist() == tokens[4990:17_400].tolist()
    assert [document.position for document in blocks.between(12_345, 12_346)] == [12_345]
    assert json.loads((extended.output / "manifest.json").read_text())["format_version"] == 2

    renamed = extended.build(stages=[MAIN | {"name": "first"}, longer])
    assert renamed.blocks_written == 0 and Blocks(extended.output).stages[0].name == "first"


def test_one_stage_is_total_tokens(extended):
    extended.build(stages=[MAIN], output="staged")
    assert contents(extended.folder / "staged") == contents(extended.output)


def test_a_stage_is_shuffled_over_all_of_itself(extended):
    extended.build(stages=[MAIN, ANNEAL])
    rows = [row for row in by_stage(extended.output, [MAIN, ANNEAL])[1] if row["source"] == "late"]
    rises = sum(a["row"] < b["row"] for a, b in zip(rows, rows[1:], strict=False))  # noqa: RUF007
    assert len(rows) > 40 and 0.35 < rises / len(rows) < 0.65


def test_another_ending_needs_overwrite_and_keeps_what_comes_before(extended):
    extended.build(stages=[MAIN, ANNEAL])
    other = [MAIN, ANNEAL | {"tokens": 3000}]
    with pytest.raises(SgtError, match=r"'anneal' has 9,000 tokens, not 3,000.*'main' would stay"):
        extended.build(stages=other)
    built = extended.build(overwrite=True, stages=other)
    assert (built.blocks_reused, built.blocks_written) == (4, 1)
    extended.build(stages=other, output="fresh")
    assert contents(extended.output) == contents(extended.folder / "fresh")


@pytest.mark.parametrize("dies_in", ["_write_claim", "finish"])
def test_an_extension_that_died_goes_on_and_keeps_the_earlier_blocks(extended, dies_in):
    before, real = mtimes(extended.output, "*/block_*"), getattr(Output, dies_in)

    def dying(self, *arguments):
        if not (extended.output / "manifest.json").exists():
            raise KeyboardInterrupt
        real(self, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, dies_in, dying)
        extended.build(stages=[MAIN, ANNEAL])
    extended.build(stages=[MAIN, ANNEAL])
    assert before.items() < mtimes(extended.output, "*/block_*").items()
    assert verify(extended.output).ok


def test_an_extension_needs_no_cache(extended):
    before = mtimes(extended.output, "*/block_*")
    shutil.rmtree(extended.folder / "cache")
    extended.build(stages=[MAIN, ANNEAL])
    assert before.items() < mtimes(extended.output, "*/block_*").items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.settings["sources"]["late"].update(weight=1), "not use 'late'.*`weight: 0`"),
        (lambda p: p.settings["sources"]["b"].update(weight=2), "has other weights"),
        (lambda p: p.settings.update(seed=1), "has another `seed`"),
        (lambda p: p.settings["sources"]["b"].update(encoding="cp932"), "`encoding` for 'b'"),
        (lambda p: p.add("b", 300, weight=1), "was made from other input files"),
    ],
)
def test_what_would_change_an_earlier_stage_is_named(extended, change, message):
    before = contents(extended.output, "**/*.*")
    change(extended)
    with pytest.raises(SgtError, match=f"another recipe.*As a first stage, it .*{message}"):
        extended.build(stages=[MAIN, ANNEAL])
    assert contents(extended.output, "**/*.*") == before


def test_max_epochs_counts_over_all_stages_and_may_be_raised(project, inline):
    size = size_of(project.add("a", 100))
    stages = [{"name": name, "tokens": size * 3 // 4} for name in "xy"]
    project.build(stages=stages[:1])
    with pytest.raises(SgtError, match=r"earlier stages took.*stage 'y'.*from 1 to 1\.5"):
        project.build(stages=stages)
    project.settings["sources"]["a"]["max_epochs"] = 1.6
    built = project.build(stages=stages)
    assert built.blocks_reused == built.manifest.stages[0].blocks
    assert built.manifest.sources["a"].epochs == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize("key", ["dedup", "near_duplicates"])
def test_the_copy_that_an_earlier_stage_used_stays(project, inline, key):
    old = texts_of("old", 60, 200)
    old = [text + text[::-1] + text.upper() * 2 + f"{text:*>200}" for text in old]
    copies = [text + "!" * (key != "dedup") for text in old]
    fresh = texts_of("new", 50)
    project.add("new", [*copies, *fresh], weight=0)  # It is listed first.
    project.add("old", old, weight=1)
    stages = [{"name": "x", "tokens": size_of(old)}]
    stages.append({"name": "y", "tokens": size_of(fresh), "weights": {"new": 1}})
    built = project.build(stages=stages, **{key: True})
    assert sorted(project.texts()[:60]) == sorted(old)
    assert sorted(project.texts()[60:]) == sorted(fresh)
    assert sum(built.manifest.sources["new"].skipped.values()) == 60


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_tokens": 5}, "`stages` or `total_tokens`, and not both"),
        ({"stages": [MAIN, MAIN]}, "two are named 'main'"),
        ({"stages": [ANNEAL]}, "stages.anneal.weights: there is no source 'late', only a"),
        ({"stages": [MAIN | {"weights": {"a": 0}}]}, "at least one source a weight"),
        ({"stages": [{"name": "x", "token": 5}]}, "unknown key 'token'. Did you mean 'tokens'"),
    ],
)
def test_mistakes_are_named(project, changes, message):
    project.add("a", 1)
    with pytest.raises(SgtError, match=message):
        Recipe.load(project.recipe(**{"stages": [MAIN]} | changes))


@pytest.mark.parametrize("key", ["dedup", "near_duplicates"])
def test_a_selection_from_an_old_source_keeps_what_no_stage_has_used(project, inline, key):
    web = project.add("web", 300)
    project.add("other", 300)
    stages = [{"name": "x", "tokens": 6000}]
    project.build(stages=stages, **{key: True})
    first = {row["row"] for row in index(project.output) if row["source"] == "web"}
    project.add("edu", web[:200] * 2, weight=0)
    unseen = [text for n, text in enumerate(web[:200]) if n % 150 + 1 not in first][:90]
    stages.append({"name": "y", "tokens": size_of(unseen), "weights": {"edu": 1}})
    stages.append({"name": "z", "tokens": 3000, "weights": {"web": 1}})
    sources = project.build(stages=stages, **{key: True}).manifest.sources
    texts = [row["bytes"] for rows in by_stage(project.output, stages) for row in rows[:-1]]
    assert len(texts) == len(set(texts)) and verify(project.output).ok
    assert sources["web"].available.documents + sources["edu"].available.documents == 300
    for source in sources.values():
        assert source.read.documents == source.available.documents + sum(source.skipped.values())

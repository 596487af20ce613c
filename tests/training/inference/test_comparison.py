"""Intervals and verdicts against textbook formulas, and `sgt compare` on real runs."""

import math
import shutil

import numpy as np
import pytest
from scipy import stats

from sgt_ray import SgtError
from sgt_ray.training import train
from sgt_ray.training.inference.bits_per_byte import Measure
from sgt_ray.training.inference.intervals import Losses, difference
from tests.helpers import in_process, succeed


def run_with(bits):
    """Documents of one byte each, with so many bits."""
    ones = np.ones(len(bits), int)
    return Losses(np.array(["a"] * len(bits)), np.array(bits) * math.log(2), ones, ones)


@pytest.mark.parametrize("count", [3, 200])
def test_documents_of_one_size_give_students_interval(count):
    bits = np.random.default_rng(0).normal(2, 0.5, count)
    low, high = stats.ttest_1samp(bits, 0).confidence_interval()
    assert Measure.of(run_with(bits)).interval == pytest.approx(
        (low, high), abs=0.03 * (high - low)
    )
    assert Measure.of(run_with(bits[:1])).interval is None


@pytest.mark.parametrize("counts", [[5], [2, 60]])
def test_with_no_real_change_few_verdicts_are_false(monkeypatch, counts):
    """The documents are few, and of very different lengths."""
    monkeypatch.setattr("sgt_ray.training.inference.intervals._RESAMPLES", 60)
    random, sources = np.random.default_rng(0), np.repeat(list("ab")[: len(counts)], counts)
    verdicts, importance = [], dict.fromkeys(sources, 1)
    for _ in range(150):
        sizes = random.lognormal(6, 1.5, len(sources)).astype(int) + 1
        base, other = (
            Losses(sources, sizes * random.normal(2, 0.1, len(sizes)), sizes, sizes) for _ in "ab"
        )
        verdicts.append((found := difference([base], [other], importance)).verdict)
        assert found.interval[1] - found.interval[0] < 9
    assert 0.88 < verdicts.count("too close to call") / 150 < 1


def test_on_one_document_the_seeds_alone_decide():
    base, other = ([run_with([bits + seed / 100]) for seed in range(3)] for bits in (2, 3))
    assert difference(base, other).verdict == "worse"
    assert difference(base[:1], other[:1]).interval is None


def test_pairing_sees_a_change_that_is_far_smaller_than_documents_differ():
    random = np.random.default_rng(0)
    before = random.normal(2, 0.5, 50)
    after = before + random.normal(-0.01, 0.01, 50)
    found = difference([run_with(before)], [run_with(after)])
    assert found.interval == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval(), abs=2e-4
    )
    assert (found.verdict, found.counts_seeds) == ("better", False)


@pytest.mark.parametrize(("change", "verdict"), [(0.05, "too close to call"), (0.2, "worse")])
def test_the_seeds_spread_gives_welchs_interval(change, verdict):
    seeds = [[0, 0.04, -0.04], [change - 0.02, change + 0.02]]
    base, other = ([run_with(np.arange(9) + shift) for shift in own] for own in seeds)
    found = difference(base, other)
    welch = stats.ttest_ind(*seeds[::-1], equal_var=False).confidence_interval()
    assert found.interval == pytest.approx(welch) and found.verdict == verdict
    pooled = stats.ttest_ind([change - 0.02], seeds[0]).confidence_interval()
    assert difference(base, other[:1]).interval == pytest.approx(pooled)


def test_seeds_are_grouped_and_what_differs_is_listed(project, inline, configure, capsys):
    project.add("a", 150, weight=1)
    project.add("<b>", [f"{i} " + "0123456789" * 6 for i in range(150)], weight=1)
    project.build(validation_tokens=1500)
    project.build(validation_tokens=1500, seed=1, output="again")
    project.settings["sources"]["a"]["filters"] = {"min_characters": 30}
    project.build(validation_from="out", output="filtered")
    runs = {
        "one": {},
        "slow": {"learning_rate": 1e-5, "data": "filtered"},
        "two": {"seed": 1, "micro_batch": 4},
        "three": {"data": "again"},
    }
    for name, keys in runs.items():
        train(configure(name, **{"data": "out", "steps": 8} | keys), quiet=True)
    paths, page = [project.folder / name for name in runs], project.folder / "page.html"
    found = in_process(capsys, "compare", *paths, "--on", project.output, "--to", page)
    first, slow = found["groups"]
    assert first["models"] == [str(paths[n]) for n in (0, 2, 3)]
    each = [in_process(capsys, "eval", path, project.output) for path in first["models"]]
    bits = [one["sources"]["<b>"]["bits_per_byte"] for one in each]
    expected = {"bits_per_byte": np.mean(bits), "seed_spread": np.std(bits, ddof=1)}
    assert first["sources"]["<b>"] == pytest.approx(expected | {"against_first": None})
    assert slow["overall"]["against_first"]["verdict"] == "worse"
    assert found["differences"]["config.learning_rate"] == [0.005, 1e-5]
    assert found["differences"]["recipe.sources.a.filters.min_characters"] == [None, 30]
    assert not [key for key in found["differences"] if "output" in key or "seed" in key]
    assert "slow has a single seed" in found["remarks"][0]
    assert "&lt;b&gt;" in page.read_text() and "config.learning_rate" in page.read_text()

    shutil.copytree(paths[0], copy := project.folder / "copy")
    succeed("compare", paths[0], copy, paths[1], "--on", project.output, "--to", page)
    printed = capsys.readouterr().out
    assert "+0.0000 (+0.0000 to +0.0000)" in printed and "worse, with these seeds" in printed
    assert "cannot tell whether another seed" in printed
    page.write_text("mine")
    with pytest.raises(SgtError, match="is in the way"):
        succeed("compare", *paths, "--on", project.output, "--to", page)


def test_a_frozen_run_is_no_other_seed_of_a_full_one(configure, blocks, tmp_path, capsys):
    train(configure("base", steps=0), quiet=True)
    for name, keys in {"full": {}, "frozen": {"freeze": "body", "seed": 1}}.items():
        train(configure(name, model=None, init_from="base", steps=1, **keys), quiet=True)
    runs, page = (tmp_path / "full", tmp_path / "frozen"), tmp_path / "page.html"
    found = in_process(capsys, "compare", *runs, "--on", blocks, "--to", page)
    assert len(found["groups"]) == 2 and found["differences"]["config.freeze"] == [None, "body"]

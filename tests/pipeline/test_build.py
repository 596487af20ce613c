import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.peers import tiktoken_ids
from sgt_ray import SgtError, verify
from tests.helpers import ROOT, index, size_of, stream, texts_of

pytestmark = pytest.mark.usefixtures("inline")


def test_gpt2_blocks_hold_tiktokens_documents(project):
    texts = project.add("a", 50) + project.add("b", ["a literal <|endoftext|> is text"])
    project.build(tokenizer="gpt2", block_tokens=1000)
    tokens = stream(project.output)
    found = np.split(tokens, np.flatnonzero(tokens == 50256)[:-1] + 1)
    assert Counter(map(bytes, found)) == Counter(bytes(tiktoken_ids(text)) for text in texts)


def test_a_total_cuts_only_the_last_document(project):
    texts = project.add("a", 300, weight=3) + project.add("b", 20, weight=1, max_epochs=2.5)
    manifest = project.build(total_tokens=12_345).manifest
    assert len(stream(project.output)) == 12_345
    assert set(project.texts()) <= set(texts)
    assert len(index(project.output)) == len(project.texts()) + 1
    assert manifest.sources["b"].used.tokens == pytest.approx(12_345 / 4, abs=200)
    assert sum(source.used.tokens for source in manifest.sources.values()) == 12_345
    assert verify(project.output, sample=10**6).faults == []


def test_a_new_seed_or_new_weights_tokenize_nothing(project, inline):
    project.add("a", 100)
    project.add("b", 100)
    project.build()
    inline["tokenize"].clear()
    project.build(output="seed", seed=1)
    project.settings["sources"]["a"]["weight"] = 1
    project.settings["sources"]["b"]["weight"] = 3
    project.build(output="weights")
    assert inline["tokenize"] == []
    assert project.texts(output="seed") != project.texts()
    assert sorted(project.texts(output="seed")) == sorted(project.texts())


def test_the_blocks_do_not_depend_on_where_the_files_are(project, tmp_path_factory):
    project.add("a", 200, shards=9)
    project.build(total_tokens=5000)
    moved = shutil.copytree(project.folder / "a", tmp_path_factory.mktemp("moved") / "z")
    project.build(total_tokens=5000, output="moved", sources={"a": {"path": str(moved)}})
    assert project.texts(output="moved") == project.texts()


def test_validation_ignores_the_seed_and_shares_no_document_with_train(project):
    twice = texts_of("twice", 200)
    texts = project.add("a", twice + twice, weight=3) + project.add(
        "b", twice + texts_of("b", 99), weight=1
    )
    manifest = project.build(validation_tokens=4000).manifest
    project.build(validation_tokens=4000, seed=5, output="other")
    held_out = project.texts("val")
    assert held_out == project.texts("val", "other")
    assert len(set(held_out)) == len(held_out) and set(held_out) <= set(texts)
    assert not set(held_out) & set(project.texts())
    held = [source.validation.tokens for source in manifest.sources.values()]
    assert held == pytest.approx([3000, 1000], abs=15)
    assert manifest.sources["a"].skipped["validation_copy"] > 0


def test_a_source_that_is_too_small_leaves_no_output(project):
    size = size_of(project.add("a", 10, weight=1))
    with pytest.raises(SgtError, match=f"has {size:,} tokens, and its share needs 50,000"):
        project.build(total_tokens="50k")
    assert list(project.output.iterdir()) == []


def test_the_output_and_the_sources_may_lie_in_the_caches_folder(project):
    texts = project.add("a", 20)
    project.build(cache=".")
    assert sorted(project.texts()) == sorted(texts)
    with pytest.raises(SgtError, match="another recipe"):
        project.build(cache=".", seed=1)


def test_limits_are_refused_with_their_numbers(project, monkeypatch):
    project.add("a", 100, weight=1, max_epochs=50)
    with pytest.raises(SgtError, match=r"200,000 blocks.* can hold 100,000"):
        project.build(total_tokens="1B")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=37_000))
    with pytest.raises(SgtError, match=r"5,000 documents, counting repeats.* can plan 1,000"):
        project.build()


def test_only_the_sink_knows_the_hub():
    files = (ROOT / "sgt_ray/pipeline").rglob("*.py")
    assert [file.name for file in files if "hf://" in file.read_text()] == ["sink.py"]

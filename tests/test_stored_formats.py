"""What users have stored must stay usable. The pinned values may change only with a migration."""

import hashlib
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from sgt_ray import Blocks, Recipe, SgtError, verify
from sgt_ray.blocks.order import Order
from sgt_ray.cleaning.exams.reading import Exams
from sgt_ray.cleaning.filters import Cleaner
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.recipe.versions import VERSIONS
from sgt_ray.sources.shard import Part, Shard
from sgt_ray.storage import File
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training import load_model, train
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.models.sgt import SgtArchitecture, Transformer
from tests import released
from tests.helpers import EOS, contents, flip, mtimes, size_of


@pytest.mark.parametrize(
    "size", [{"total_tokens": 9000}, {"stages": [{"name": "only", "tokens": 9000}]}]
)
def test_a_build_keeps_its_bytes(project, inline, size):
    project.add("a", [f"a {i % 150} " * (i % 7 + 1) for i in range(900)], shards=9, weight=2)
    project.add("b", [f"b {i}" for i in range(200)], weight=1, max_epochs=4)
    project.build(**size, validation_tokens=300, dedup=True, seed=7, min_shards=1)
    blocks = sorted(contents(project.output, "*/*.npy").items())
    assert (
        hashlib.sha256(b"".join(block for _, block in blocks)).hexdigest()[:16]
        == "5a91a3d8ffc04242"
    )


def test_outputs_and_token_shards_keep_their_ids():
    source = {"path": "/data", "filters": {"min_characters": 5}}
    shard = Shard(File("/data/a.jsonl", 1, "1"), "1", "jsonl")
    recipe, tokenizer = Recipe(output="/out", sources={"a": source}), Tokenizer("t", b"{}", 0, 9)
    cleaner = Cleaner.load(recipe.sources["a"].filters)
    inputs = Inputs(recipe, tokenizer, {"a": [shard]}, {"a": cleaner}, {}, Exams())
    ids = *inputs.ids, inputs.cache.key(Part(shard)), cleaner.digest
    assert [id[:8] for id in ids] == ["ecbd9d0e", "0b5cf920", "26ca3290", "7cb8205e"]


def test_training_keeps_its_order_and_its_parameters_names():
    order = Order(10_000, 100, 10, 2, seed=1)
    assert [*order.starts(3), *order.starts(700)] == [0, 20, 9610, 9630]
    names = " ".join(Transformer(SgtArchitecture(9, 1, 2, 1, 2)).state_dict())
    assert hashlib.sha256(names.encode()).hexdigest()[:8] == "60f63644"


@pytest.fixture
def stored(project, monkeypatch):
    """Gives the project a released output and cache, and returns the output's texts.

    Its blocklist counts as uncorrected here. tests/cleaning/test_retired_rules.py has the rest.
    """
    monkeypatch.delitem(VERSIONS, "blocklist")
    released.write_inputs(project)
    return released.write_build(project.folder)


def test_a_released_output_opens(project, stored):
    blocks = Blocks(project.output)
    assert blocks[:].tolist() == [token for text in stored for token in (*text.encode(), EOS)]
    sources = [document.source for document in blocks.between(0, len(blocks))]
    assert sources == [text.split()[0] for text in stored]
    verdict = verify(project.output, sample=20)
    assert not verdict.faults and verdict.sampled == 20


def test_building_a_released_output_again_does_nothing(project, stored, inline):
    before = contents(project.output, "**/*.*"), mtimes(project.output)
    built = project.build()
    assert (built.shards_tokenized, built.blocks_written) == (0, 0) and not any(inline.values())
    assert (contents(project.output, "**/*.*"), mtimes(project.output)) == before


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_released_output_gets_a_lost_block_back(project, stored, inline, is_finished):
    before = contents(project.output)
    (project.output / "train/block_00001.npy").unlink()
    if not is_finished:  # Then only the claim and the receipts speak for the other blocks.
        (project.output / "manifest.json").unlink()
    built = project.build()
    assert (built.shards_tokenized, built.blocks_written) == (0, 1)
    assert contents(project.output) == before and not verify(project.output).faults


def test_a_released_cache_serves_a_new_seed(project, stored, inline):
    built = project.build(output="other", seed=released.SEED + 1)
    assert (built.shards_tokenized, built.shards_reused) == (0, 4) and not inline["tokenize"]
    texts = project.texts(output="other")
    assert texts != stored and sorted(texts) == sorted(stored)


def resume(project, **changes):
    steps = []
    config = TrainConfig(**released.train_settings(project.folder) | changes)
    train(config, report=lambda metrics: steps.append(metrics["step"]))
    return steps


def movement(before, after):
    """A few numbers that stand for how all the weights moved: its parts along fixed directions."""
    moved = np.concatenate([(after[name] - before[name]).ravel() for name in sorted(before)])
    return np.random.default_rng(0).normal(size=(3, len(moved))) @ moved


@pytest.mark.parametrize(
    ("version", "in_its_release"),
    [
        (1, [0.00060110, -0.00265010, -0.00037917]),
        (2, [-0.00011982, -0.00030499, -0.00127711]),
    ],
)
def test_a_released_checkpoint_resumes_to_the_weights_of_its_release(
    project, stored, version, in_its_release
):
    """The numbers come from resuming these files with the code that wrote such files."""
    write = {1: released.write_checkpoint, 2: released.write_checkpoint_version_2}[version]
    weights = write(project.folder, 2)
    keys = {"model": {"transformers": released.LLAMA}} if version == 2 else {}
    assert resume(project, **keys) == [3, 4]
    last = project.folder / "run/checkpoints/step_00000004"
    trained, moments = (load_file(last / f"{name}.safetensors") for name in ("model", "optimizer"))
    assert trained.keys() == weights.keys() and all(moments[f"{k}.step"] == 4 for k in weights)
    assert movement(weights, trained) == pytest.approx(in_its_release, abs=1e-6)
    shape = json.loads((last / "state.json").read_text())["shape"]
    assert shape["kind"] == {1: "sgt", 2: "transformers"}[version]


def test_a_released_build_and_its_run_gain_a_stage(project, inline, monkeypatch):
    monkeypatch.delitem(VERSIONS, "blocklist")
    released.write_inputs(project)
    tokens = size_of(released.write_build(project.folder, has_total=True))
    released.write_checkpoint(project.folder, 2)
    before = mtimes(project.output, "*/block_*")
    project.add("late", 30, weight=0)
    late = {"name": "late", "tokens": 100, "weights": {"late": 1}}
    assert project.build(stages=[{"name": "main", "tokens": tokens}, late]).blocks_written == 1
    assert before.items() < mtimes(project.output, "*/block_*").items()
    assert not verify(project.output, sample=20).faults
    steps = resume(
        project, steps=None, checkpoint_every=1000, log_every=1, allow="learning_rate_jump"
    )
    assert steps == list(range(3, (tokens - 1) // 16 + 6 + 1))


@pytest.mark.parametrize(("is_flipped", "steps"), [(False, [3, 4]), (True, [2, 3, 4])])
def test_a_released_checkpoint_in_s3_is_checked_and_resumes(
    project, stored, bucket, monkeypatch, is_flipped, steps
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "node"))
    for step in (1, 2):
        released.write_checkpoint(project.folder, step, for_s3=True)
    if is_flipped:
        flip(project.folder / "run/checkpoints/step_00000002/model.safetensors", -9)
    for name, content in contents(project.folder, "run/**/*.*").items():
        bucket.put_object(Key=name, Body=content)
    assert resume(project, output=f"s3://{bucket.name}/run") == steps


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.safetensors", "tokenizer.json", "state.json"]
)
def test_damage_that_shows_without_checksums_is_passed_over(project, stored, name):
    for step in (1, 2):
        released.write_checkpoint(project.folder, step)
    path = project.folder / "run/checkpoints/step_00000002" / name
    content = path.read_bytes()
    path.write_bytes(content.replace(b": 2,", b": 3,", 1) if name == "state.json" else content[:-9])
    assert resume(project) == [2, 3, 4]


def test_a_released_output_is_recognised_after_its_filter_files_have_moved(project, stored, inline):
    before = contents(project.output), mtimes(project.output, "*/*")
    (project.folder / "moved").mkdir()
    for name in ("f.py", "words.txt"):
        (project.folder / name).rename(project.folder / "moved" / name)
    filters = {"function": "moved/f.py:keep", "blocklist": "moved/words.txt"}
    project.settings["sources"]["filtered"]["filters"] = filters
    for _ in range(2):  # The first run writes the new places into the manifest.
        assert project.build().blocks_written == 0 and not any(inline.values())
    assert (contents(project.output), mtimes(project.output, "*/*")) == before


def test_a_damaged_released_token_shard_is_made_again(project, stored, inline):
    for path in project.folder.glob("cache/tokens/*.tokens"):
        flip(path, 3)
    assert project.build(output="other").shards_tokenized == 4
    assert project.texts(output="other") == stored


@pytest.mark.parametrize("version", [1, 2])
def test_released_checkpoints_lose_only_their_own_files(project, stored, version):
    write = {1: released.write_checkpoint, 2: released.write_checkpoint_version_2}[version]
    for step in (1, 2, 3):
        write(project.folder, step)
    folder = project.folder / "run/checkpoints"
    (folder / "step_00000003/state.json").unlink()  # As an upload that was cut off leaves it.
    for step in (1, 3):
        (folder / f"step_0000000{step}/model-best.safetensors").write_text("mine")
    keys = {"model": {"transformers": released.LLAMA}} if version == 2 else {}
    assert resume(project, keep_checkpoints=1, **keys) == [3, 4]
    left = {str(path.relative_to(folder)) for path in folder.glob("step_0000000[123]/*")}
    assert left == {f"step_0000000{step}/model-best.safetensors" for step in (1, 3)}


def test_a_finished_run_of_version_1_is_known_as_such(project, stored):
    released.write_checkpoint(project.folder, 2)
    path = project.folder / "run/checkpoints/step_00000002/state.json"
    state = json.loads(path.read_text())
    state["config"]["steps"], state["metrics"]["seconds_left"] = None, 9.0
    path.write_text(json.dumps(state))
    with pytest.raises(SgtError, match="is unfinished"):
        load_model(project.folder / "run")
    path.write_text(json.dumps(state | {"metrics": {"seconds_left": 0.0}}))
    assert load_model(project.folder / "run").architecture.layers == 1

"""Damaged checkpoints: none is ever used, and a run goes on from the newest sound one."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import pytest
import torch

from sgt_ray import SgtError, storage
from sgt_ray.cli import main
from sgt_ray.cluster import Connection
from sgt_ray.training import ray_job, train
from sgt_ray.training.checkpoints import history
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.loop import run_on_this_rank
from tests.helpers import ROOT, flip
from tests.training.helpers import ON_LOOPBACK

MODEL, OPTIMIZER = "model.safetensors", "optimizer.safetensors"
TOKENIZER, STATE = "tokenizer.json", "state.json"


@pytest.fixture(autouse=True)
def node_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))
    return tmp_path / "node/sgt-ray/checkpoints"


@pytest.fixture
def short(configure):
    """A run that saves at each of its three steps."""
    keys = {"steps": 3, "checkpoint_every": 1, "validation_tokens": 64}
    keys |= {"schedule": "wsd", "warmup_steps": 1}
    return lambda name="run", **changes: configure(name, **keys | changes)


@pytest.fixture
def hashed(monkeypatch):
    """The checkpoints' files that were read to be hashed."""
    names, sha256 = [], storage.sha256

    def recording(file):
        if "/step_" in file.url:
            names.append(file.url.partition("/step_0000000")[2])
        return sha256(file)

    monkeypatch.setattr(storage, "sha256", recording)
    return names


def at(config, step):
    return f"{config.output}/checkpoints/step_{step:08}"


def damage(config, step, name, how="flipped"):
    """A flipped bit leaves the file well-formed, so that only a checksum can tell."""
    url = f"{at(config, step)}/{name}"
    content = bytearray(storage.read(url))
    if how == "missing":
        return storage.remove([url])
    if how == "cut":
        return storage.write(url, content[:-9])
    before = {STATE: b'"step": ', TOKENIZER: b'"a": 9'}.get(name)
    content[content.index(before) + len(before) if before else -100] ^= 1
    return storage.write(url, content)


def steps_run(config, stop_at=None):
    steps = []

    def report(metrics):
        steps.append(metrics["step"])
        if metrics["step"] == stop_at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if stop_at else nullcontext():
        train(config, report=report)
    return steps


def stored(config):
    files = storage.walk(f"{config.output}/checkpoints")
    return {name: storage.read(file.url) for name, file in files.items()}


def kept(config):
    return sorted({int(name[5:13]) for name in stored(config)})


@pytest.mark.parametrize(
    ("output", "name", "how"),
    [
        *product(["disk"], [MODEL, OPTIMIZER, TOKENIZER, STATE], ["flipped", "cut", "missing"]),
        ("s3", MODEL, "flipped"),
        ("s3", OPTIMIZER, "cut"),
        ("s3", STATE, "missing"),
    ],
    indirect=["output"],
)
def test_a_damaged_last_checkpoint_is_made_again(short, output, capsys, name, how):
    config = short(output=output)
    train(config)
    before = stored(config)
    damage(config, 3, name, how)
    assert steps_run(config) == [3]
    said = capsys.readouterr().err
    assert said.count(f"{at(config, 3)}/{name}") == 1 and f"Resuming from {at(config, 2)}" in said
    after = stored(config)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in before if not name.endswith(STATE))
    assert steps_run(config) == [] and capsys.readouterr().err.startswith("All 3 steps are done")


def test_no_flipped_bit_changes_what_a_state_says(short):
    config = short(steps=1)
    train(config)
    path, sound = Path(at(config, 1), STATE), Checkpoint.open(config.output).state
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 2]) + content[offset + 1 :])
        try:
            assert Checkpoint.open(path.parent).state == sound  # As for a float's 17th digit.
        except SgtError as error:
            assert f"{path} is damaged" in str(error)


def test_a_later_format_is_not_taken_for_damage(short):
    config = short()
    train(config)
    Path(at(config, 3), STATE).write_text('{"format_version": 4, "state_checksum": "other"}')
    with pytest.raises(SgtError, match="A later sgt-ray wrote"):
        train(config)


def test_with_no_sound_checkpoint_a_run_stops_and_changes_nothing(short, output):
    config = short(output=output)
    train(config)
    sound = stored(config)
    for step, name in enumerate([MODEL, STATE, OPTIMIZER], 1):
        damage(config, step, name)
    before = stored(config)
    with pytest.raises(SgtError, match=f"(?s)no sound checkpoint.*{OPTIMIZER}.*{STATE}.*{MODEL}"):
        train(config)
    assert stored(config) == before
    storage.write(f"{at(config, 2)}/{STATE}", sound[f"step_00000002/{STATE}"])
    assert steps_run(config) == [3]


def test_only_in_s3_can_a_lone_checkpoint_without_state_be_an_unfinished_one(short, output, capsys):
    config = short(output=output)
    steps_run(config, stop_at=1)
    damage(config, 1, STATE, "missing")
    if storage.is_local(output):
        with pytest.raises(SgtError, match="no sound checkpoint"):
            train(config)
    else:
        assert steps_run(config) == [1, 2, 3]
        assert "Starting from step 0" in capsys.readouterr().err


def test_damaged_checkpoints_do_not_count_among_those_kept(short, output, hashed):
    config = short(output=output, steps=12, checkpoint_every=2)
    steps_run(config, stop_at=6)
    damage(config, 4, MODEL)
    damage(config, 6, OPTIMIZER)
    steps_run(short(output=output, steps=12, keep_checkpoints=2), stop_at=3)
    assert kept(config) == [2, 3, 4, 6] and Checkpoint.open(output).state.step == 3

    hashed.clear()
    config = short(output=output, steps=12, checkpoint_every=5, keep_checkpoints=2)
    assert steps_run(config, stop_at=10) == [4, 5, 10]
    assert kept(config) == [5, 6, 10] and all(name.startswith("3/") for name in hashed)
    train(config)
    assert kept(config) == [10, 12]


def test_a_checkpoint_that_was_restored_is_the_last_resort(short):
    config = short()
    train(config)
    damage(config, 3, MODEL)
    history.mark({at(config, 3): "A run found it damaged."})
    damage(config, 3, MODEL)  # The same bit, back again.
    for step in (1, 2):
        shutil.rmtree(at(config, step))
    assert steps_run(short(steps=4)) == [4] and kept(config) == [3, 4]


def test_a_damaged_copy_on_the_node_is_fetched_again(short, bucket, node_cache):
    config = short(output=f"s3://{bucket.name}/run", steps=1)
    train(config)
    sound = Checkpoint.open(config.output).model(torch.device("cpu")).state_dict()
    sound = {name: tensor.clone() for name, tensor in sound.items()}
    [copy] = node_cache.glob("*.copy")
    flip(copy, -100)
    again = Checkpoint.open(config.output).model(torch.device("cpu")).state_dict()
    torch.testing.assert_close(again, sound, atol=0, rtol=0)


@pytest.fixture(params=["generate", "eval", "init_from"])
def use(request, short, tmp_path):
    """Each of the ways to read a checkpoint's weights without resuming it."""
    exam = tmp_path / "exam.csv"
    exam.write_text("question,A,B,answer\nWhich?,x,y,B\n")

    def use(where):
        try:
            if request.param == "init_from":
                train(short("tuned", model=None, init_from=where, steps=1))
            else:
                rest = [str(exam)] if request.param == "eval" else ["--max-tokens", "2"]
                main([request.param, where, *rest])
        except SystemExit as end:
            if end.code:
                raise SgtError(end.code) from None

    return use


@pytest.mark.parametrize("name", [MODEL, TOKENIZER, STATE])
def test_a_named_checkpoint_is_refused_and_an_output_falls_back(short, use, capsys, name):
    train(short(steps=2))
    config = short()
    train(config)
    damage(config, 3, name)
    before = stored(config)
    with pytest.raises(SgtError, match=f"{at(config, 3)}/{name} is damaged"):
        use(at(config, 3))
    use(config.output)
    said = capsys.readouterr().err
    assert f"{at(config, 3)}/{name} is damaged" in said and f"Using {at(config, 2)}" in said
    assert stored(config) == before


def test_weights_are_hashed_once_and_need_no_optimizer(short, use, hashed):
    config = short()
    train(config)
    damage(config, 3, OPTIMIZER, "missing")
    use(config.output)
    assert hashed == [f"3/{MODEL}"]


@pytest.fixture
def drive(monkeypatch, hashed):
    """`sgt train`'s driver, with its worker in this process. Gives what the driver hashed."""

    def fit(note, job):
        own = list(hashed)
        outcome = run_on_this_rank(job.config, torch.device("cpu"), lambda metrics: None, note)
        hashed[:] = own
        yield outcome

    def drive(config):
        hashed.clear()
        last, _ = ray_job.train_on_ray(config, Connection(verbose=True))
        assert last.url == at(config, config.steps)
        return list(hashed)

    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr(ray_job, "_fit_with_restarts", fit)
    return drive


@pytest.mark.parametrize("name", [MODEL, STATE])
def test_the_driver_leaves_the_checking_and_the_telling_to_the_workers(short, drive, capsys, name):
    config = short()
    steps_run(config, stop_at=2)
    damage(config, 2, name)
    assert drive(config) == []
    said = capsys.readouterr().err
    assert said.count("is damaged") == said.count("Resuming from") == 1 and at(config, 1) in said


def test_the_driver_calls_a_run_done_only_if_its_last_checkpoint_is_sound(
    short, output, drive, capsys
):
    config = short(output=output)
    train(config)
    sound = storage.read(f"{at(config, 3)}/{MODEL}")
    Checkpoint.open(output).model(torch.device("cpu"))  # A sound copy on the node hides nothing.
    damage(config, 3, MODEL)
    drive(config)
    said = capsys.readouterr().err
    assert said.count("is damaged") == 1 and "done already" not in said
    assert storage.read(f"{at(config, 3)}/{MODEL}") == sound
    drive(config)
    assert "done already" in capsys.readouterr().err


def test_copies_on_the_node_do_not_clear_a_runs_only_checkpoint(short, bucket, drive):
    config = short(output=f"s3://{bucket.name}/run", steps=1)
    train(config)
    Checkpoint.open(config.output).model(torch.device("cpu"))
    damage(config, 1, MODEL)
    with pytest.raises(SgtError, match="no sound checkpoint"):
        drive(config)


RANK = """
import json, sys, torch.distributed as dist
from sgt_ray import storage
from sgt_ray.training import TrainConfig, train

path, rank = sys.argv[1:]
dist.init_process_group("gloo", f"file://{path}.group", rank=int(rank), world_size=2)
steps, hashed, sha256 = [], [], storage.sha256
storage.sha256 = lambda file: hashed.append(file.url) or sha256(file)
train(TrainConfig.load(path), report=lambda metrics: steps.append(metrics["step"]))
print(json.dumps([steps, [url for url in hashed if "/step_" in url]]))
dist.destroy_process_group()
"""


@pytest.mark.process
def test_two_ranks_fall_back_together_and_one_of_them_hashes_and_tells(short):
    config = short()
    train(config)
    damage(config, 3, MODEL)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    options["env"] = os.environ | ON_LOOPBACK
    command = [sys.executable, "-c", RANK, f"{config.output}.yaml"]
    ranks = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        printed, said = zip(*(rank.communicate(timeout=240) for rank in ranks), strict=True)
    finally:
        for rank in ranks:
            rank.kill()
    assert [text.count("is damaged") for text in said] == [1, 0], said
    files = [f"{at(config, 3)}/{MODEL}", f"{at(config, 2)}/{MODEL}", f"{at(config, 2)}/{OPTIMIZER}"]
    assert [json.loads(text.splitlines()[-1]) for text in printed] == [[[3], files], [[3], []]]

"""What a checkpoint costs a run: writing in the background, and moving it to and from S3."""

import os
import threading
from collections import Counter

import pytest
import safetensors.torch
import torch

from sgt_ray import SgtError, storage
from sgt_ray.training import load_model, train
from sgt_ray.training.checkpoints import checkpoint, history, saving
from tests.training.helpers import assert_same_weights, run

MIB = 1 << 20


@pytest.fixture(autouse=True)
def node_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))


def before_each_request(store, hook):
    answer = store.answer
    store.answer = lambda method, path, *rest: hook(method, path) or answer(method, path, *rest)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_run_goes_on_while_a_checkpoint_of_its_step_is_written(configure, store, parallel):
    later, was_waited_for = threading.Event(), []

    def keep_gathered(method, path):
        if method == "PUT" and path.endswith(".safetensors"):
            was_waited_for.append(not later.wait(10))

    def report(metrics):
        if metrics["step"] == 15:
            later.set()

    before_each_request(store, keep_gathered)
    train(plain := configure("plain", steps=20), quiet=True)
    config = configure(steps=20, parallel=parallel, log_every=1, output=f"{store.root}/run")
    train(config, report=report, quiet=True)
    assert was_waited_for == [False] * 4
    for step in (10, 20):
        assert_same_weights(*(history.url_of(one.output, step) for one in (plain, config)))


def test_a_write_that_fails_in_the_background_stops_the_run_before_the_next(configure, monkeypatch):
    def full(url, pieces):
        raise OSError(28, "No space left on device", url)

    monkeypatch.setattr(saving, "_write_file", full)
    config, steps = configure(steps=1000, checkpoint_every=500, log_every=1), []
    monkeypatch.setattr("sgt_ray.training.run.setup.Run.branch_points", {1})
    with pytest.raises(SgtError, match="The disk is full"):
        train(config, report=steps.append, quiet=True)
    assert len(steps) < 499 and not history.entries(config.output)


def test_no_file_is_read_again_to_be_hashed(configure, output, monkeypatch):
    monkeypatch.setattr(storage, "sha256", pytest.fail)
    train(configure(steps=1, output=output), quiet=True)


def test_a_stream_of_tensors_is_the_file_that_their_library_writes():
    from sgt_ray.training.checkpoints.tensor_file import pieces_of

    kinds = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16]
    kinds += [torch.int32, torch.float32, torch.float64, torch.int64]
    tensors = {f"層{n}": (9 * torch.rand(3, n + 1)).to(kind) for n, kind in enumerate(kinds)}
    tensors |= {"long": torch.rand(2 * MIB + 1), "none": torch.ones(0, 4), "one": torch.tensor(7.0)}
    assert b"".join(pieces_of(tensors)) == safetensors.torch.save(tensors)


def test_parts_and_ranges_travel_side_by_side(configure, store):
    """The store answers none of them until two more are waiting."""
    meetings = {method: threading.Barrier(3, timeout=10) for method in ("PUT", "GET")}
    seen = Counter()

    def meet(method, path):
        is_piece = method == "GET" or (method == "PUT" and "partNumber" in path)
        if is_piece and "model.safetensors" in path:
            seen[method] += 1
            if seen[method] <= 3:
                meetings[method].wait()

    before_each_request(store, meet)
    keys = {"steps": 0, "model": {"layers": 1, "width": 512, "heads": 2}}
    train(remote := configure("remote", output=f"{store.root}/run", **keys), quiet=True)
    train(local := configure(**keys), quiet=True)
    assert_same_weights(remote, local)
    assert min(seen["PUT"], seen["GET"]) >= 3
    assert not any(meeting.broken for meeting in meetings.values())


def test_a_checkpoint_larger_than_the_nodes_cache_is_downloaded_once(configure, store, monkeypatch):
    config, fetched = configure(output=f"{store.root}/run", steps=11), []
    run(config, stop_at=10)
    monkeypatch.setattr(checkpoint, "_CACHE_BYTES", 1)
    before_each_request(store, lambda method, path: fetched.append((method, path)))
    run(config)
    names = [os.path.basename(path) for method, path in fetched if method == "GET"]
    assert [names.count(f"{name}.safetensors") for name in ("model", "optimizer")] == [1, 1]
    assert load_model(config.output)


def test_a_file_that_is_replaced_between_two_ranges_is_not_pieced_together(store, monkeypatch):
    monkeypatch.setattr("sgt_ray.storage.parallel.in_order.__defaults__", (1,))  # One at a time.
    storage.write(url := f"{store.root}/file", b"a" * 3 * MIB)
    pieces = storage.download(storage.stat(url))
    assert next(pieces) == b"a" * MIB
    storage.write(url, b"b" * 3 * MIB)
    with pytest.raises(SgtError, match="changed"):
        next(pieces)

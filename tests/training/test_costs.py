"""What a step of the shipped 2.6B configs costs one of eight workers, counted on fake tensors.

A fake tensor has a shape and no values. The layers are not compiled, so they keep more than they
would on a GPU.
"""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from sgt_ray.training import TrainConfig, loss, optimizer
from sgt_ray.training.batch import Batch
from sgt_ray.training.budget.footprint import Footprint
from sgt_ray.training.distributed.fsdp import FsdpWeights
from sgt_ray.training.distributed.ranks import own_rows
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.memory import Allocations
from sgt_ray.training.models import Head
from sgt_ray.training.models.adapter import Adapter, TransformersArchitecture
from sgt_ray.training.models.from_config import architecture_of
from sgt_ray.training.prepare_model import prepare_model
from tests.helpers import ROOT
from tests.training.helpers import CPU, take_the_gpu_path

WORKERS, VOCAB_SIZE, MICRO_BATCHES, GB = 8, 50257, 2, 1e9


class Costs(Allocations):
    """Also counts the numbers that are cast from the master weights, or go through a collective."""

    def __init__(self):
        super().__init__()
        self.numbers, self.master, self.logit_rows = Counter(), set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if result is NotImplemented:
            return result
        given, made = ([t for t in tree_leaves(x) if torch.is_tensor(t)] for x in (args, result))
        if func.namespace == "c10d" and given:
            self.numbers[func.__name__.split(".")[0].strip("_")] += max(map(torch.numel, given))
        elif "copy" in func.__name__ and any(t.dtype == torch.bfloat16 for t in given + made):
            self.numbers["cast"] += sum(t.numel() for t in given if self.is_master(t))
        for tensor in made:
            if tensor.dtype == torch.float32 and tensor.shape[-1:] in [(VOCAB_SIZE,), (50304,)]:
                self.logit_rows = max(self.logit_rows, tensor.numel() // tensor.shape[-1])
        return result

    def is_master(self, tensor):
        return tensor.untyped_storage() in self.master


def unset_weights(architecture):
    return (
        (name, torch.empty(weight.shape))
        for name, weight in architecture.empty().named_parameters()
    )


@pytest.fixture
def worker(monkeypatch):
    """Gives a function that prepares a shipped config's model as rank 0, and counts all costs."""
    take_the_gpu_path(monkeypatch)
    monkeypatch.setattr(loss, "_chunk_tokens", lambda states: 2048)
    # transformers takes long to draw fake weights. test_adapter.py has what that holds at a time.
    monkeypatch.setattr(TransformersArchitecture, "first_weights", unset_weights)
    # What depends on values.
    monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: [1] * len(tensor))
    monkeypatch.setattr("sgt_ray.training.prepare_model.wait_for_all", lambda: None)
    monkeypatch.setattr(FsdpWeights, "in_lockstep", lambda self, batches, filler: batches)
    monkeypatch.setattr(
        Adapter, "try_out", lambda self, _: setattr(self, "_head", Head(VOCAB_SIZE))
    )
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORKERS)
    mesh = dist.device_mesh.init_device_mesh("cpu", (WORKERS,))
    monkeypatch.setattr(dist.device_mesh, "init_device_mesh", lambda *arguments: mesh)
    costs = Costs()

    def prepare(name, *overrides):
        config = TrainConfig.load(ROOT / f"recipes/{name}.yaml", ["micro_batch=2", *overrides])
        stepper = prepare_model(config, architecture_of(config, VOCAB_SIZE), CrossEntropy(), CPU)
        costs.planned = Footprint.of(stepper.weights.model.architecture).gpu_bytes(
            config, WORKERS, 2
        )
        costs.master = {own_rows(w).untyped_storage() for w in stepper.weights.master.values()}
        return stepper, costs, sum(weight.numel() for weight in stepper.weights.master.values())

    try:
        with FakeTensorMode(allow_non_fake_inputs=True), costs:
            yield prepare
    finally:
        dist.destroy_process_group()


def batch():
    return Batch(*torch.zeros(2, 2 * MICRO_BATCHES, 2048, dtype=torch.int64))


def test_ddp_casts_and_sums_once_and_has_all_its_memory_from_the_start(worker):
    stepper, costs, parameters = worker("train-2.6b")
    at_the_start = costs.live
    assert at_the_start / parameters == pytest.approx(18, abs=0.01)
    costs.numbers.clear()
    stepper(batch(), 1e-4)
    assert costs.numbers == pytest.approx({"cast": parameters, "allreduce": parameters}, rel=1e-6)
    assert costs.logit_rows == 2048  # Of a micro-batch's 4,096.
    assert costs.live == pytest.approx(at_the_start, rel=1e-6) and costs.peak < 60 * GB
    assert costs.planned == pytest.approx(costs.peak, rel=0.05)


@pytest.mark.parametrize(("name", "holds"), [("train-2.6b-qwen3", True), ("train-2.6b", False)])
def test_fsdp_gathers_and_reduces_once_if_it_holds_the_model(worker, name, holds):
    stepper, costs, parameters = worker(name, "parallel=fsdp")
    # The embedding and the head, which are a tenth, stay gathered in bf16.
    assert costs.live / parameters == pytest.approx(12 / WORKERS + 0.2, abs=0.01)
    assert costs.peak - costs.live < 0.2 * 4 * parameters  # What making the model took.
    if holds:
        stepper.weights.keep_gathered()
    stepper.weights.model.reshard()  # As after any step.
    costs.numbers.clear()
    stepper.accumulate(batch())  # To plan the optimizer's work, torch fakes whole tensors.
    gathered, reduced = (
        costs.numbers[name] / parameters for name in ("allgather_base", "reduce_scatter_base")
    )
    expected = (1, 1) if holds else (1.9 * MICRO_BATCHES, MICRO_BATCHES)
    assert (gathered, reduced) == pytest.approx(expected, rel=0.01)
    assert costs.logit_rows == 2048 and costs.peak < (42 if holds else 23) * GB
    # Here the gathered layers count as if they were never freed.
    assert holds or costs.planned == pytest.approx(costs.peak - 2 * 0.9 * parameters, rel=0.15)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_each_rank_does_its_share_of_muon(worker, monkeypatch, parallel):
    stepper, _, _ = worker("train-2.6b", "optimizer=muon", "model.layers=7", f"parallel={parallel}")
    shapes = Counter()
    monkeypatch.setattr(optimizer, "_update", lambda role, one: shapes.update([one.shape]) or one)
    for weight in stepper.weights.master.values():
        weight.grad = torch.zeros_like(weight)
    stepper.optimizer.step(1e-4)
    whole = [(7680, 2560), (2560, 2560), (10240, 2560), (2560, 10240)]
    assert shapes == dict.fromkeys(whole, 1)  # Of 7 each.

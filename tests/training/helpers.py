"""Tiny models, runs of the documented `train`, and comparing what they leave."""

import io
import json
import os
import subprocess
import sys
from contextlib import nullcontext, redirect_stderr

import pytest
import torch

from sgt_ray import storage
from sgt_ray.training import TrainConfig, hardware, load_model, train
from sgt_ray.training.batch import Batch
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.models.from_config import architecture_of
from sgt_ray.training.prepare_model import prepare_model
from tests.helpers import LLAMA, ROOT

CPU = torch.device("cpu")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "OMP_NUM_THREADS": "1",
}
SGT_MODEL = {"layers": 2, "width": 32, "heads": 2}
GPT2 = {"transformers": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2}}


def run(config, stop_at=None):
    """Gives the reports, and all that was said besides them. It may crash after a step."""
    reports, said = [], io.StringIO()

    def report(metrics):
        reports.append(metrics)
        if metrics["step"] == stop_at:
            raise KeyboardInterrupt

    with redirect_stderr(said), pytest.raises(KeyboardInterrupt) if stop_at else nullcontext():
        train(config, report=report)
    lines = said.getvalue().splitlines()
    return reports, "\n".join(line for line in lines if not line.startswith(("step ", "  valid")))


def logged(config):
    return list(map(json.loads, storage.read(f"{config.output}/metrics.jsonl").splitlines()))


def assert_same_weights(one, other, atol=0):
    weights = (load_model(getattr(run, "output", run)).state_dict() for run in (one, other))
    torch.testing.assert_close(*weights, atol=atol, rtol=0)


def distance(one, other):
    """Between two runs' weights, or two checkpoints'."""
    first, second = (load_model(getattr(run, "output", run)).state_dict() for run in (one, other))
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()


def like_llama(**changes):
    return {"transformers": LLAMA["transformers"] | changes}


def prepared(vocab_size=257, **changes):
    """A tiny model's `Stepper`, on no data. The same keys give the same weights."""
    settings = {"data": "none", "output": "none", "model": SGT_MODEL, "seq_len": 32}
    config = TrainConfig.model_validate(settings | changes)
    loss = CrossEntropy(config.z_loss, has_few_targets=config.objective == "mlm")
    return prepare_model(config, architecture_of(config, vocab_size), loss, CPU)


def random_batch(rows=4, tokens=12, vocab_size=257):
    ids = torch.randint(vocab_size, (rows, tokens + 1), generator=torch.Generator().manual_seed(0))
    return Batch(ids[:, :-1].clone(), ids[:, 1:].clone())


def take_the_gpu_path(patch, compiler=None):
    """Compute on the CPU as on a GPU: in bf16 and, given a backend, compiled."""
    patch.setattr(hardware, "compute_dtype", lambda device: torch.bfloat16)
    if compiler:
        torch.compiler.reset()
        real = torch.compile
        patch.setattr(hardware, "compiling_pays", lambda device: True)
        patch.setattr(torch, "compile", lambda *a, **k: real(*a, **k | {"backend": compiler}))


RANK = """
import sys, pytest, torch, torch.distributed as dist
from sgt_ray.training import memory
from tests.training.helpers import run, take_the_gpu_path

backend, world, rank, *configs = sys.argv[1:]
if backend == "nccl":
    torch.cuda.set_device(int(rank))
meeting = f"file://{configs[0]}.group"
dist.init_process_group(backend, meeting, rank=int(rank), world_size=int(world))
for config in configs:
    with pytest.MonkeyPatch.context() as patch:
        if "-bf16" in config:
            take_the_gpu_path(patch, "aot_eager")
        if "-full" in config:
            patch.setattr(memory, "_free_bytes", lambda stepper: 0)
        if "-askew" in config:  # As if this rank's torch drew other numbers.
            patch.setattr(torch, "manual_seed", lambda n: torch.random.manual_seed(n + int(rank)))
        notes = run(config)[1]
    if rank == "0":
        with open(f"{config}.notes", "w") as file:
            file.write(notes)
dist.destroy_process_group()
"""


def train_together(world, *paths, backend="gloo"):
    """All in one group of processes, because those take long to start.

    With `-bf16` in its name a run computes as on a GPU, and with `-full` it has no memory to spare.
    """
    environment = os.environ | ON_LOOPBACK
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, backend, str(world), str(rank), *paths],
            cwd=ROOT,
            env=environment,
        )
        for rank in range(world)
    ]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()

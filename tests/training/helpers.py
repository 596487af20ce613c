"""Tiny models, runs of the documented `train`, and comparing what they leave."""

import io
from contextlib import nullcontext, redirect_stderr

import pytest
import torch

from sgt_ray.training import TrainConfig, hardware, load_model, train
from sgt_ray.training.batch import Batch
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.models.configured import shape_of
from sgt_ray.training.prepare_model import prepare_model
from tests.helpers import LLAMA

CPU = torch.device("cpu")
SGT_MODEL = {"layers": 2, "width": 32, "heads": 2}
GPT2 = {"transformers": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2}}


def run(config, stop_at=None):
    """Gives the reports, and all that was said besides them. Ctrl-C may stop it at a step."""
    reports, said = [], io.StringIO()

    def report(metrics):
        reports.append(metrics)
        if metrics["step"] == stop_at:
            raise KeyboardInterrupt

    with redirect_stderr(said), pytest.raises(KeyboardInterrupt) if stop_at else nullcontext():
        train(config, report=report)
    lines = said.getvalue().splitlines()
    return reports, "\n".join(line for line in lines if not line.startswith(("step ", "  valid")))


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
    return prepare_model(config, shape_of(config, vocab_size), loss, CPU)


def random_batch(rows=4, tokens=12, vocab_size=257):
    ids = torch.randint(vocab_size, (rows, tokens + 1), generator=torch.Generator().manual_seed(0))
    return Batch(ids[:, :-1].clone(), ids[:, 1:].clone())


def take_the_gpu_path(patch, compiler=None):
    """Compute on the CPU as on a GPU: in bf16 and, given a backend, compiled."""
    patch.setattr(hardware, "compute_dtype", lambda device: torch.bfloat16)
    if compiler:
        torch.compiler.reset()
        real = torch.compile
        patch.setattr(hardware, "gains_by_compiling", lambda device: True)
        patch.setattr(torch, "compile", lambda *a, **k: real(*a, **k | {"backend": compiler}))

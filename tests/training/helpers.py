"""Running the documented `train`, and comparing what it leaves."""

import io
from contextlib import nullcontext, redirect_stderr

import pytest
import torch

from sgt_ray.training import load_model, train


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

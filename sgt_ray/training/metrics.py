"""A run's speed, and its metrics as a line of text and for TensorBoard."""

import shutil
import tempfile
from collections.abc import Mapping

import torch
from torch.utils.tensorboard import SummaryWriter

from sgt_ray import storage, terminal
from sgt_ray.training.distributed.ranks import rank_and_world, sum_over_ranks
from sgt_ray.training.run.setup import Run

Metrics = dict[str, float]


class Meter:
    """Speed over the steps since the last reading. Validation and checkpoints do not count."""

    def __init__(self, run: Run, peak_flops: float | None, device: torch.device) -> None:
        self._run, self._peak_flops, self._device = run, peak_flops, device
        self._flops_per_token = run.shape.flops_per_token(run.config.seq_len) if peak_flops else 0
        self._totals = torch.zeros(4, dtype=torch.float64)

    def add(self, tokens: int, waited: float, seconds: float) -> None:
        self._totals += torch.tensor([1, tokens, waited, seconds], dtype=torch.float64)

    def read(self, done: int) -> Metrics:
        steps, tokens, waited, seconds = sum_over_ranks(self._totals.to(self._device)).tolist()
        self._totals.zero_()
        metrics = {
            "tokens_per_second": tokens / seconds * rank_and_world()[1],
            "data_wait": waited / seconds,
            "seconds_left": (self._run.steps - done) * seconds / steps,
        }
        if self._peak_flops:
            metrics["mfu"] = tokens / seconds * self._flops_per_token / self._peak_flops
        return metrics


def describe(metrics: Mapping[str, float], steps: int) -> str:
    mfu = f"  MFU {metrics['mfu']:.1%}" if "mfu" in metrics else ""
    line = (
        f"step {metrics['step']:,}/{steps:,}  loss {metrics['loss']:.4f}  "
        f"{terminal.count(metrics['tokens_per_second'])} tokens/s{mfu}  "
        f"data wait {metrics['data_wait']:.0%}  {terminal.duration(metrics['seconds_left'])} left"
    )
    if "val_loss" not in metrics:
        return line
    by_source = [f"{n.partition('/')[2]} {v:.4f}" for n, v in metrics.items() if "/" in n]
    return f"{line}\n  validation loss " + ", ".join([f"{metrics['val_loss']:.4f}", *by_source])


class TensorBoardLog:
    """Writes metrics to OUTPUT/tensorboard. For S3 it collects them in a temporary folder."""

    def __init__(self, output: str, first_step: int) -> None:
        self._url = f"{output}/tensorboard"
        self._folder = self._url if storage.is_local(output) else tempfile.mkdtemp()
        # What a crashed run logged after its last checkpoint is about to be done again.
        self._writer = SummaryWriter(self._folder, purge_step=first_step + 1, flush_secs=10)

    def add(self, metrics: dict[str, float], upload: bool) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._writer.add_scalar(name, value, metrics["step"])
        if upload and self._folder != self._url:
            self._writer.flush()
            for name, file in storage.walk(self._folder).items():
                storage.copy(file, f"{self._url}/{name}")

    def close(self) -> None:
        self._writer.close()
        if self._folder != self._url:
            shutil.rmtree(self._folder)

"""One optimizer step, on one process or under DDP or FSDP. It needs only torch."""

import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sgt_ray.training.batch import IGNORE, Batch
from sgt_ray.training.distributed.ranks import (
    in_lockstep,
    is_sharded,
    rank_and_world,
    shard,
    sum_over_ranks,
)
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.models import LanguageModel

# Dense bf16 FLOP/s, from the makers' data sheets. The first match in the device's name counts.
_PEAK_FLOPS = {"H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "B200": 2250e12, "A100": 312e12}


class _Scored(torch.nn.Module):
    """DDP hears only of what goes through `forward`."""

    def __init__(self, model: LanguageModel, loss: CrossEntropy) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.model, batch)


def autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast("cuda", torch.bfloat16) if device.type == "cuda" else nullcontext()


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((flops for card, flops in _PEAK_FLOPS.items() if card in name), None)


def compile_parts(model: LanguageModel) -> None:
    """Layers share one compiled graph, so this takes the time of one."""
    dynamo = import_module("torch._dynamo").config
    # DDP overlaps its traffic between layers anyway. Splitting each again would lose fusion.
    dynamo.optimize_ddp = False
    # Else a layer of transformers is not compiled when it recomputes, as it sets a variable.
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for layer in model.layers:
        layer.compile()


class Stepper:
    def __init__(
        self,
        model: LanguageModel,
        loss: CrossEntropy,
        micro_batch: int,
        weight_decay: float = 0.1,
        clip: float = 1.0,
        parallel: str = "ddp",
    ) -> None:
        self.model, self._micro_batch, self._clip = model.train(), micro_batch, clip
        self.device = next(model.parameters()).device
        self._world = rank_and_world()[1]
        self._is_ddp = self._world > 1 and parallel == "ddp"
        self._synced: Any = _Scored(model, loss)
        if self._is_ddp:
            # What replaces `broadcast_buffers` is missing from the older versions of torch.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._synced = DistributedDataParallel(
                    self._synced,
                    gradient_as_bucket_view=True,
                    broadcast_buffers=False,
                    find_unused_parameters=True,
                )
        elif self._world > 1:
            shard(model, self.device)
        groups = [
            {
                "params": [p for p in model.parameters() if p.dim() > 1],
                "weight_decay": weight_decay,
            },
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def __call__(self, batch: Batch, learning_rate: float) -> tuple[float, float]:
        """The mean loss over all ranks' targets, and the gradient's norm.

        If either is not finite, the weights stay as they were.
        """
        own_targets = (batch.labels != IGNORE).sum()
        targets = sum_over_ranks(own_targets.to(self.device)).clamp(min=1)
        loss = torch.zeros((), device=self.device)
        pieces = batch.to(self.device).split(self._micro_batch)
        if is_sharded(self.model):
            pieces = list(in_lockstep(pieces, Batch.without_targets().to(self.device), self.device))
        for piece in pieces:
            accumulates = self._is_ddp and piece is not pieces[-1]
            with self._synced.no_sync() if accumulates else nullcontext():
                with autocast(self.device):
                    share = self._synced(piece) / targets
                (share * self._world).backward()  # The ranks' gradients are averaged.
            loss += share.detach()

        norm: Any = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
        norm = norm.full_tensor() if is_sharded(norm) else norm
        mean, size = torch.stack([sum_over_ranks(loss), norm]).tolist()
        if math.isfinite(mean) and math.isfinite(size):
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
        # Under DDP the gradients are views of its buckets, and new ones would double their memory.
        self.optimizer.zero_grad(set_to_none=not self._is_ddp)
        return mean, size

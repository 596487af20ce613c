"""The loss on held-out data."""

import torch

from sgt_ray.training.batch import IGNORE, Batch
from sgt_ray.training.distributed.ranks import in_lockstep, is_sharded, sum_over_ranks
from sgt_ray.training.loss import target_losses
from sgt_ray.training.models import LanguageModel
from sgt_ray.training.objectives import Objective
from sgt_ray.training.step import autocast


@torch.no_grad()
def validate(model: LanguageModel, objective: Objective, device: torch.device) -> dict[str, float]:
    """The loss overall and for each source. Every rank calls it."""
    if not objective.examples.held_out:
        return {}
    names = objective.examples.sources
    sums = torch.zeros((2, max(len(names), 1)), dtype=torch.float64, device=device)
    batches, filler = objective.validation(objective.config.micro_batch), Batch.without_targets()
    if is_sharded(model):
        batches = in_lockstep(batches, (filler, filler.inputs), device)
    model.eval()
    for batch, sources in batches:
        with autocast(device):
            losses = target_losses(model, batch.to(device)).double()
        source_of = sources[batch.labels != IGNORE].to(device)
        sums.index_add_(1, source_of, torch.stack([losses, torch.ones_like(losses)]))
    model.train()
    if is_sharded(model):
        model.reshard()  # type: ignore[operator]
    totals, counts = sum_over_ranks(sums).tolist()
    parts = {"val_loss": (sum(totals), sum(counts))} | {
        f"val_loss/{name}": (totals[i], counts[i]) for i, name in enumerate(names)
    }
    return {name: total / count for name, (total, count) in parts.items() if count}

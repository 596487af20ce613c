"""The loss of a batch."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from sgt_ray.training.batch import IGNORE, Batch
from sgt_ray.training.models import LanguageModel


@dataclass(frozen=True)
class CrossEntropy:
    """This loss is the negative log-probability that a model gives each label."""

    has_few_targets: bool = False
    """Then the head is not run on the other tokens."""

    def __call__(self, model: LanguageModel, batch: Batch) -> Tensor:
        """The sum over the batch's targets."""
        hidden = model.hidden(batch)
        states, labels = hidden.states.flatten(0, 1), batch.labels.flatten()
        if self.has_few_targets:
            states, labels = states[labels != IGNORE], labels[labels != IGNORE]
        total = F.cross_entropy(model.output_head()(states), labels, reduction="sum")
        if (balance := hidden.balance_loss) is None:
            return total
        return total + (labels != IGNORE).sum() * (balance - balance.detach())


def target_losses(model: LanguageModel, batch: Batch) -> Tensor:
    """The cross-entropy at each target."""
    is_target = batch.labels != IGNORE
    states = model.hidden(batch).states[is_target]
    return F.cross_entropy(model.output_head()(states), batch.labels[is_target], reduction="none")

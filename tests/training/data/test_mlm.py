import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from sgt_ray import SgtError
from sgt_ray.training import MLMCollator
from sgt_ray.training.objectives import make_objective


def collator(**options):
    return MLMCollator(**{"vocab_size": 1000, "mask_id": 4, "special_ids": range(5)} | options)


def assert_binomial(count, trials, chance):
    assert abs(count - trials * chance) < 4 * (trials * chance * (1 - chance)) ** 0.5


def test_the_rates_over_a_million_tokens():
    ids = torch.randint(1000, (2000, 512), generator=torch.Generator().manual_seed(0))
    before = ids.clone()
    inputs, labels = collator()(list(ids))
    selected = labels != -100
    assert torch.equal(ids, before) and torch.equal(labels[selected], ids[selected])
    assert torch.equal(inputs[~selected], ids[~selected]) and (ids[selected] >= 5).all()
    assert_binomial(selected.sum(), (ids >= 5).sum(), 0.15)

    swapped = inputs[(inputs != ids) & (inputs != 4)]
    assert_binomial((inputs[selected] == 4).sum(), selected.sum(), 0.8)
    assert_binomial(len(swapped), selected.sum(), 0.1 * 994 / 995)
    assert_binomial((inputs == ids)[selected].sum(), selected.sum(), 0.1 + 0.1 / 995)
    assert set(swapped.tolist()) == set(range(5, 1000))


@pytest.mark.parametrize(
    "form", [list, tuple, np.array, torch.tensor, lambda r: (torch.tensor(r),)]
)
def test_rows_of_any_form_and_length(form):
    inputs, labels = collator(mask_prob=1)([form([1, 7, 8, 2]), form([9])])
    assert labels.tolist() == [[-100, 7, 8, -100], [9, -100, -100, -100]]
    assert inputs[1, 1:].tolist() == [0, 0, 0] and inputs.dtype == torch.int64


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.process)])
def test_masks_differ_by_worker_and_epoch_and_repeat_with_the_seed(workers):
    def masks(seed):
        data = TensorDataset(torch.arange(5, 205).repeat(4, 1))
        loader = DataLoader(data, num_workers=workers, collate_fn=collator(seed=seed))
        return [str(labels.tolist()) for _ in range(2) for _, labels in loader]

    assert masks(0) == masks(0)
    assert len({*masks(0), *masks(1)}) == 16


def test_a_batch_always_has_a_target():
    collate = collator(mask_prob=1e-9)
    _, labels = collate([[1, 7, 2]])
    assert F.cross_entropy(torch.zeros(3, 1000), labels[0]).isfinite()
    with pytest.raises(SgtError, match="outside the vocabulary"):
        collate([[1000]])


def test_training_masks_depend_on_the_step_and_not_on_the_ranks(configure):
    config = configure(objective="mlm")
    whole = make_objective(config, None, 0, 1).batch(5)
    halves = [make_objective(config, None, rank, 2).batch(5) for rank in range(2)]
    assert torch.equal(torch.cat([half.inputs for half in halves]), whole.inputs)
    assert (whole.inputs == 257).any() and (whole.labels != 256).all()

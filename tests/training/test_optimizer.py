"""Our optimizers, judged by torch's."""

import pytest
import torch

from sgt_ray import SgtError
from tests.training.helpers import GPT2, SGT_MODEL, like_llama, prepared, take_the_gpu_path


def give_gradients(weights):
    for weight in weights.values():
        weight.grad = torch.randn_like(weight)


def test_adamw_takes_its_betas_and_decays_only_matrices():
    stepper = prepared(optimizer={"betas": [0.5, 0.7]}, weight_decay=0.3)
    ours = stepper.weights.master
    theirs = {name: weight.clone() for name, weight in ours.items()}
    groups = [{"params": [w], "weight_decay": 0.3 * (w.dim() == 2)} for w in theirs.values()]
    adamw = torch.optim.AdamW(groups, 0.1, (0.5, 0.7))
    for _ in range(3):
        give_gradients(ours)
        for name, weight in theirs.items():
            weight.grad = ours[name].grad
        stepper.optimizer.step(0.1)
        adamw.step()
    torch.testing.assert_close(ours, theirs)


def test_the_state_of_a_weight_that_the_model_lacks_is_refused():
    with pytest.raises(SgtError, match=r"has gone\.exp_avg, and the model no such weight"):
        prepared().optimizer.load([("gone.exp_avg", torch.zeros(1))])


def matrices_in(name, weight):
    """Views of the matrices that a weight holds for Muon. None, if it is for AdamW."""
    if weight.dim() == 1 or not ("layers." in name or ".h." in name) or "gate.weight" in name:
        return []
    if weight.dim() == 3:
        return weight.unbind()
    if "c_attn" in name:
        return weight.chunk(3, 1)
    if "qkv_proj" in name:
        return weight.split([32, 16, 16])
    return weight.chunk(3 if "qkv" in name else 2 if "gate_up" in name else 1)


@pytest.mark.parametrize("is_bf16", [False, True])
@pytest.mark.parametrize(
    "model", [SGT_MODEL, GPT2, like_llama(model_type="phi3"), like_llama(model_type="mixtral")]
)
def test_muon_is_torchs_for_each_matrix_in_the_layers(model, is_bf16, monkeypatch):
    if is_bf16:
        take_the_gpu_path(monkeypatch)
    stepper = prepared(model=model, optimizer="muon", weight_decay=0.5)
    weights = stepper.weights.master
    ours = [matrix for name, weight in weights.items() for matrix in matrices_in(name, weight)]
    first, theirs = ([matrix.clone() for matrix in ours] for _ in range(2))
    muon = torch.optim.Muon(theirs, 0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        give_gradients(weights)
        parts = (
            part for name, weight in weights.items() for part in matrices_in(name, weight.grad)
        )
        for matrix, gradient in zip(theirs, parts, strict=True):
            matrix.grad = gradient.clone()
        stepper.optimizer.step(0.1)
        muon.step()
    for matrix, expected, start in zip(ours, theirs, first, strict=True):
        assert (matrix - expected).norm() < 0.04 * (expected - start).norm()  # torch's is in bf16.
    for name, weight in weights.items():
        assert (f"{name}.exp_avg" in stepper.optimizer.state()) != bool(matrices_in(name, weight))


def test_muon_finds_the_layers_of_an_older_model_or_refuses_it():
    state = prepared(model=like_llama(model_type="biogpt"), optimizer="muon").optimizer.state()
    assert sum(name.endswith(".momentum") for name in state) == 2 * 6
    ctrl = {"model_type": "ctrl", "n_embd": 32, "n_layer": 1, "n_head": 2, "dff": 64}
    with pytest.raises(SgtError, match="no layers that Muon knows"):
        prepared(model={"transformers": ctrl}, optimizer="muon")

"""One step, judged by plain PyTorch in fp32."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from sgt_ray import SgtError
from sgt_ray.training import loss, step
from sgt_ray.training.batch import Batch
from tests.helpers import LLAMA, write_rows
from tests.training.helpers import (
    SGT_MODEL,
    like_llama,
    prepared,
    random_batch,
    run,
    take_the_gpu_path,
)

MIXTRAL = like_llama(model_type="mixtral")
BART = {"model_type": "bart", "d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2}


def plain_gradients(batch, z_loss=0, **keys):
    """The mean loss and its gradients, from the whole batch's logits."""
    model = prepared(**keys).weights.model
    ours = keys.get("model", SGT_MODEL) == SGT_MODEL
    logits = model(batch.inputs) if ours else model.inner(batch.inputs, use_cache=False).logits
    logits, labels = logits[batch.labels != -100], batch.labels[batch.labels != -100]
    mean = F.cross_entropy(logits, labels)
    penalised = mean + z_loss * logits.exp().sum(-1).log().square().mean()
    names, weights = zip(*model.named_parameters(), strict=True)
    return mean.item(), dict(zip(names, torch.autograd.grad(penalised, weights), strict=True))


def gradients(stepper, batch):
    mean = stepper.accumulate(batch).item()
    return mean, {name: weight.grad for name, weight in stepper.weights.master.items()}


def error(found, expected):
    """The distance between two sets of tensors, as a share of the second's length."""
    ours, theirs = (torch.cat([one[k].flatten() for k in expected]) for one in (found, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"micro_batch": 1, "z_loss": 0.1},
        {"micro_batch": 3, "activation_checkpointing": True},
        {"objective": "mlm", "z_loss": 0.1},
    ],
)
def test_a_step_equals_a_plain_one_on_the_mean_over_all_targets(keys, monkeypatch):
    monkeypatch.setattr(loss, "_chunk_tokens", lambda states: 5)
    batch = random_batch()
    batch.labels[0, 1:] = batch.labels[1] = -100
    mean, expected = plain_gradients(batch, **keys)
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()

    stepper = prepared(**keys, weight_decay=0, clip=0.1)
    assert stepper(batch, 0.01) == pytest.approx((mean, norm.item()), rel=1e-5)
    for name, gradient in expected.items():
        moment = stepper.optimizer.state()[f"{name}.exp_avg"]
        torch.testing.assert_close(moment, 0.1 * gradient * 0.1 / norm, atol=1e-8, rtol=1e-3)
    assert stepper(Batch(batch.inputs, torch.full_like(batch.labels, -100)), 0.01) == (0, 0)


class Products(TorchDispatchMode):
    """Keeps the result of every matrix product."""

    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__.partition(".")[0].endswith("mm"):
            self.results.append(result)
        return result


@pytest.mark.parametrize(
    ("changes", "is_chunked"),
    [
        ({"tie_word_embeddings": True}, True),
        ({"model_type": "phi"}, True),  # Its head has a bias.
        ({"model_type": "cohere", "logit_scale": 3.0}, True),
        ({"model_type": "granite", "logits_scaling": 0.25}, True),
        ({"model_type": "gemma3_text", "head_dim": 8, "final_logit_softcapping": 0.3}, True),
        ({"model_type": "hyperclovax", "logits_scaling": 4.0}, False),  # It multiplies by that.
        ({"model_type": "dory", "head_dim": 8}, False),  # Its head is no plain product.
    ],
)
def test_any_head_of_transformers_gives_its_own_loss(changes, is_chunked, monkeypatch):
    monkeypatch.setattr(loss, "_chunk_tokens", lambda states: 20)
    model, batch = like_llama(**changes), random_batch()
    stepper, (mean, expected) = prepared(model=model), plain_gradients(batch, model=model)
    with Products() as products:
        found_mean, found = gradients(stepper, batch)
    assert found_mean == pytest.approx(mean, rel=1e-5) and error(found, expected) < 1e-5
    most = max(len(result) for result in products.results if result.shape[-1] == 257)
    assert most == (20 if is_chunked else 48)


@pytest.mark.parametrize("model", [SGT_MODEL, LLAMA, MIXTRAL])
def test_bf16_is_near_fp32_and_takes_every_product_on_a_padded_vocabulary(model, monkeypatch):
    batch = random_batch()
    mean, expected = plain_gradients(batch, model=model)
    take_the_gpu_path(monkeypatch)
    stepper = prepared(model=model, micro_batch=2)
    with Products() as products:
        found_mean, found = gradients(stepper, batch)
    assert found_mean == pytest.approx(mean, rel=1e-3) and 1e-4 < error(found, expected) < 0.06
    assert {result.dtype for result in products.results} == {torch.bfloat16}
    assert {gradient.dtype for gradient in found.values()} == {torch.float32}
    assert any(result.shape == (24, 320) for result in products.results)


def test_gradients_are_added_in_fp32(monkeypatch):
    """In bf16, a sum stops growing once it is 256 times what is added."""
    take_the_gpu_path(monkeypatch)
    keys = {"model": SGT_MODEL | {"layers": 1}, "micro_batch": 1}
    row = random_batch(1, 2)
    _, one = gradients(prepared(**keys), row)
    _, many = gradients(prepared(**keys), Batch(*(tensor.expand(512, -1) for tensor in row[:2])))
    assert error(many, one) < 1e-5


def test_updates_too_small_for_bf16_add_up(monkeypatch):
    take_the_gpu_path(monkeypatch)
    stepper, batch = prepared(), random_batch()
    seen = []
    for _ in range(8):
        stepper(batch, 0.001)  # Above 1, bf16 has steps of 0.008.
        seen.append(stepper.weights.model.norm.weight.max().item())
    assert seen[0] == 1 and seen[-1] == 1 + 2**-7


def test_a_weight_that_is_never_used_is_left_alone():
    stepper = prepared(model={"transformers": BART}, optimizer="muon")
    before = {name: weight.clone() for name, weight in stepper.weights.master.items()}
    stepper(random_batch(), 0.1)
    for name, weight in stepper.weights.master.items():
        assert torch.equal(weight, before[name]) == ("encoder_attn" in name), name


@pytest.fixture
def graphs(monkeypatch):
    """The layers and the loss are compiled. This has the text of each graph."""
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    take_the_gpu_path(monkeypatch, record)
    return graphs


@pytest.mark.parametrize("model", [SGT_MODEL, like_llama(model_type="qwen3", head_dim=8)])
def test_layers_that_recompute_share_one_graph_and_keep_their_gradients(model, request):
    batch = random_batch()
    _, expected = plain_gradients(batch, 0.1, model=model)
    graphs = request.getfixturevalue("graphs")
    stepper = prepared(model=model, activation_checkpointing=True, z_loss=0.1, micro_batch=2)
    assert error(gradients(stepper, batch)[1], expected) < 0.06
    assert [sum(op in graph for graph in graphs) for op in ("dot_product", "entropy")] == [1, 1]


def test_rows_of_varying_length_soon_stop_compiling(configure, tmp_path, request, monkeypatch):
    run(configure("base", steps=0))
    rows = [{"prompt": "q" * n, "answer": "a" * n} for n in range(2, 150, 3)]
    keys = {"objective": "sft", "model": None, "init_from": "base", "seq_len": 320, "steps": 25}
    config = configure(**keys, data=write_rows(tmp_path / "rows.jsonl", rows), global_batch=2)
    graphs, widths, accumulate = request.getfixturevalue("graphs"), set(), step.Stepper.accumulate
    monkeypatch.setattr(
        step.Stepper, "accumulate", lambda *a: widths.add(a[1].inputs.shape[1]) or accumulate(*a)
    )
    run(config)
    assert widths == {64, 128, 192, 256, 320}
    assert [sum(op in graph for graph in graphs) for op in ("dot_product", "entropy")] == [2, 2]


@pytest.mark.parametrize(
    ("name", "missing", "message"),
    [
        ("shutil.which", None, "this worker has no C compiler"),
        ("sysconfig.get_path", "/absent", "this worker has no /absent/Python.h"),
    ],
)
def test_a_missing_compiler_is_one_clear_error(graphs, monkeypatch, name, missing, message):
    monkeypatch.setattr(name, lambda *arguments: missing)
    with pytest.raises(SgtError, match=f"{message}.*`compile: false`"):
        prepared()
    assert prepared(compile=False)(random_batch(), 0.1)[0] > 5 and not graphs

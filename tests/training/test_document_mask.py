"""With `document_mask`, a row is read as if each of its documents stood alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sgt_ray.training import BlockLoader, load_model
from sgt_ray.training.objectives import make_objective
from tests.helpers import BOS, EOS, in_process, stream, with_bos
from tests.training.helpers import GPT2, SGT_MODEL, like_llama, prepared, random_batch, run

WITHOUT_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)


def loss_of_each_alone(model, rows, opener):
    losses = []
    for row in rows:
        ids = torch.tensor(row.tolist())
        edges = [edge for edge in np.flatnonzero(row[:-1] == opener).tolist() if edge]
        for inputs, labels in zip(
            *(s.tensor_split(edges) for s in (ids[:-1], ids[1:])), strict=True
        ):
            losses.append(F.cross_entropy(model(inputs[None])[0], labels, reduction="none"))
    assert len(losses) > 2 * len(rows)
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize(
    ("model", "opener"),
    [
        (SGT_MODEL, EOS),
        (SGT_MODEL, BOS),
        (like_llama(model_type="qwen3", head_dim=8), EOS),
        ({"transformers": GPT2["transformers"] | WITHOUT_DROPOUT}, EOS),
    ],
)
def test_training_validation_and_eval_read_each_document_alone(
    configure, project, inline, capsys, model, opener
):
    (with_bos(project) if opener == BOS else project).add("a", [f"{i} " * 2 for i in range(400)])
    project.build(validation_tokens=200)
    keys = {"data": str(project.output), "model": model, "document_mask": True, "steps": 21}
    before, last = run(config := configure(**keys, learning_rate=0.02))[0][-2:]
    trained = load_model(f"{config.output}/checkpoints/step_{before['step']:08}")
    rows = BlockLoader(project.output, 32, 8).sequences(20)
    assert last["loss"] == pytest.approx(loss_of_each_alone(trained, rows, opener), rel=1e-5)

    val = stream(project.output, "val")
    rows = [val[start : start + 33] for start in range(0, len(val) - 1, 32)]
    expected = pytest.approx(loss_of_each_alone(load_model(config.output), rows, opener), rel=1e-5)
    assert last["val_loss"] == expected
    assert in_process(capsys, "eval", config.output, project.output)["loss"] == expected


def test_a_masked_lm_reads_each_document_alone_with_its_eos(configure):
    config = configure(objective="mlm", document_mask=True, seq_len=200)
    batch = make_objective(config, None, 0, 1).batch(0)
    model = prepared(258, objective="mlm").weights.model
    together = model.output_head()(model.hidden(batch).states)[0]
    documents = batch.inputs[0].tensor_split((batch.inputs[0, :-1] == EOS).nonzero()[:, 0] + 1)
    assert len(documents) > 2
    torch.testing.assert_close(together, torch.cat([model(ids[None])[0] for ids in documents]))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    "keys", [{}, {"objective": "mlm"}, {"model": like_llama(model_type="qwen3", head_dim=16)}]
)
@torch.no_grad()
def test_flex_attention_sees_what_a_dense_mask_does(keys):
    model, batch = prepared(**keys).weights.model, random_batch(2, 200)
    batch = batch.with_segments(batch.inputs % 20 == 0)
    dense = model.hidden(batch).states
    model.use_flex_attention()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", None)
        patch.setattr(torch, "compile", lambda function, **_: function)  # It would start gcc.
        torch.testing.assert_close(model.hidden(batch).states, dense)

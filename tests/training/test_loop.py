import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sgt_ray import SgtError
from sgt_ray.training import BlockLoader
from sgt_ray.training.checkpoints import saving
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.config import WEIGHT_KEYS, TrainConfig
from sgt_ray.training.inference.text_model import TextModel
from sgt_ray.training.loss import CrossEntropy
from tests.helpers import index, stream
from tests.training.helpers import run

CPU = torch.device("cpu")


def weights(config):
    return Checkpoint.open(config.output).model(CPU).state_dict()


def test_the_loss_falls_and_validation_matches_a_plain_count(configure, blocks):
    config = configure(steps=60, keep_checkpoints=2, peak_tflops=1)
    first, *_, last = run(config)[0]
    assert first["loss"] > 5 > 2.5 > last["val_loss"]
    assert last["mfu"] > 0 and 0 <= last["data_wait"] < 1 and last["seconds_left"] == 0
    kept = sorted(path.name for path in Path(config.output, "checkpoints").iterdir())
    assert kept == ["step_00000050", "step_00000060"]
    logged = EventAccumulator(f"{config.output}/tensorboard").Reload().Scalars("val_loss/random")
    assert (logged[-1].step, logged[-1].value) == (60, pytest.approx(last["val_loss/random"]))

    model, tokens = (
        Checkpoint.open(config.output).model(CPU),
        torch.tensor(stream(blocks, "val")).long(),
    )
    logits = torch.cat([model(row[None])[0] for row in tokens[:-1].split(32)])
    losses = F.cross_entropy(logits, tokens[1:], reduction="none")
    names = [row["source"] for row in index(blocks, "val") for _ in range(row["length"])][1:]
    assert last["val_loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
    for source in ("random", "counting"):
        own = losses[[name == source for name in names]]
        assert last[f"val_loss/{source}"] == pytest.approx(own.mean().item(), rel=1e-4)
    assert "23456789" in TextModel(config.output).generate("7 01", 20, temperature=0)[0]


@pytest.mark.parametrize(
    "keys",
    [
        {"objective": "mlm"},
        {"optimizer": {"betas": [0.8, 0.99]}, "micro_batch": "auto"},
        {"optimizer": "muon", "z_loss": 0.01, "document_mask": True},
    ],
)
def test_a_run_resumed_twice_ends_with_the_same_weights(configure, keys):
    whole, broken = (configure(name, **keys, log_every=1) for name in ("a", "b"))
    run(whole)
    run(broken, stop_at=13)
    assert run(broken, stop_at=27)[0][0]["step"] == 11
    run(broken)
    torch.testing.assert_close(weights(broken), weights(whole), atol=0, rtol=0)
    assert run(broken)[0] == []


def test_checkpoints_in_s3(configure, bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    local, remote = configure(), configure(output=f"s3://{bucket.name}/run", keep_checkpoints=1)
    run(local)
    run(remote, stop_at=20)
    run(remote)
    torch.testing.assert_close(weights(remote), weights(local), atol=0, rtol=0)
    names = {"/".join(part[:13] for part in o.key.split("/")[1:3]) for o in bucket.objects.all()}
    logs = {"tensorboard/events.out.tf", "metrics.jsonl", "sgt-run.json"}
    assert names == {"checkpoints/step_00000030", *logs}


def test_a_crash_while_saving_leaves_the_checkpoint_before(configure, monkeypatch):
    config = configure()
    run(config, stop_at=10)
    write_file = saving._write_file

    def dying(url, pieces):
        write_file(url, pieces)
        raise KeyboardInterrupt

    monkeypatch.setattr(saving, "_write_file", dying)
    run(config, stop_at=99)
    assert Checkpoint.open(config.output).state.step == 10


def test_other_data_or_settings_are_refused_on_resume(configure, project, inline):
    run(configure(), stop_at=10)
    project.add("other", 100)
    project.build()
    with pytest.raises(SgtError, match="trained on other data"):
        run(configure(data=str(project.output)))
    with pytest.raises(SgtError, match="global_batch: 8, not 4"):
        run(configure(global_batch=4))
    with pytest.raises(SgtError, match="optimizer: adamw, not muon"):
        run(configure(optimizer="muon"))


def test_a_non_finite_loss_stops_the_run_and_spoils_nothing(configure, blocks, monkeypatch):
    calls, losses = iter(range(99)), CrossEntropy.__call__
    monkeypatch.setattr(
        CrossEntropy, "__call__", lambda *a: losses(*a) * (torch.nan if next(calls) == 19 else 1)
    )
    config = configure()
    positions = ", ".join(map(str, BlockLoader(blocks, 32, 8).positions(19)))
    with pytest.raises(
        SgtError, match=f"(?s)step 20, the loss is not finite.*positions {positions}"
    ):
        run(config)
    assert Checkpoint.open(config.output).state.step == 10
    assert all(tensor.isfinite().all() for tensor in weights(config).values())


@pytest.mark.parametrize("form", ["blocks", "jsonl", "json"])
def test_a_masked_lm_learns(configure, tmp_path, form):
    rows = [{"ids": [1, *[5 + (i + j) % 3 for j in range(9 + i % 20)], 2]} for i in range(61)]
    path = tmp_path / f"ids.{form}"
    path.write_text(json.dumps(rows) if form == "json" else "\n".join(map(json.dumps, rows)))
    vocabulary = {"vocab_size": 100, "mask_id": 4, "special_ids": [0, 1, 2, 3]}
    data = {
        "data": str(path),
        "validation_data": str(path),
        "mlm": vocabulary,
        "allow": "seen_validation",
    }
    config = configure(objective="mlm", steps=40, **({} if form == "blocks" else data))
    first, *_, last = run(config)[0]
    assert last["val_loss"] < first["loss"] - 1.5
    assert Checkpoint.open(config.output).state.architecture.vocab_size == (
        258 if form == "blocks" else 100
    )
    with pytest.raises(SgtError, match="masked LM"):
        TextModel(config.output)


def test_each_key_is_known_to_decide_the_weights_or_not_to():
    """Resuming, `sgt compare` and `sgt mix` all go by `WEIGHT_KEYS`."""
    of_the_data = {"data", "tokenizer", "validation_data", "validation_tokens"}
    of_the_output = {"output", "log_every", "validate_every", "checkpoint_every", "wandb"}
    of_the_job = {"keep_checkpoints", "time_limit", "max_restarts", "allow", "peak_tflops"}
    of_the_hardware = {"device", "workers", "parallel", "compile", "micro_batch"}
    others = of_the_data | of_the_output | of_the_job | of_the_hardware
    assert TrainConfig.model_fields.keys() - WEIGHT_KEYS == others | {"activation_checkpointing"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "sft"}, "give `init_from`"),
        ({"model": {"layers": 1, "width": 30, "heads": 4}}, "multiple of 2 x heads"),
        ({"micro_batch": "big"}, "micro_batch: must be auto or a whole number above 0, not 'big'"),
        ({"micro_batch": 0}, "micro_batch: must be auto or a whole number above 0, not '0'"),
        ({"optimizer": "sgd"}, "optimizer.name: input should be 'adamw' or 'muon'"),
        ({"optimizer": {"betas": [0.9, 1]}}, "optimizer.betas (entry 2): input should be less"),
        ({"objective": "mlm", "data": "a.jsonl", "document_mask": True}, "goes with blocks"),
        ({"lerning_rate": 1}, "Did you mean 'learning_rate'"),
        ({"model": None, "init_from": "absent"}, "absent is no checkpoint"),
    ],
)
def test_mistakes_are_named(configure, changes, message):
    with pytest.raises(SgtError, match=re.escape(message)):
        run(configure(**changes))

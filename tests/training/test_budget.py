"""`sgt plan CONFIG`. test_costs.py holds its memory against a step on fake tensors."""

import pytest

from sgt_ray import SgtError
from sgt_ray.training import load_model, train
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from tests.helpers import ROOT, in_process, succeed, write_rows
from tests.training.helpers import SGT_MODEL, like_llama

LARGE = ROOT / "recipes/train-2.6b.yaml"


@pytest.mark.parametrize(
    "keys",
    [
        {"model": SGT_MODEL, "optimizer": "muon"},
        {"model": like_llama(tie_word_embeddings=True), "steps": None, "epochs": 0.05},
    ],
)
def test_it_gives_what_the_run_then_has_and_writes_nothing(configure, capsys, tmp_path, keys):
    config = configure(**{"steps": 4} | keys)
    found = in_process(capsys, "plan", tmp_path / "run.yaml")
    assert not (tmp_path / "run").exists()
    train(config, quiet=True)
    last = Checkpoint.open(config.output)
    assert found["parameters"] == sum(one.numel() for one in load_model(last.url).parameters())
    assert (found["steps"], found["tokens"]) == (last.state.step, last.state.step * 8 * 32)
    stored = sum(file.stat().st_size for file in tmp_path.glob("run/*/*/*.safetensors"))
    assert found["checkpoint_bytes"] == pytest.approx(stored, rel=0.04)


def test_the_shipped_config_before_its_data_is_built(capsys):
    options = "--set", "steps=57220", "--gpus", 8, "--gpu", "h100", "--days", 14
    found = in_process(capsys, "plan", LARGE, *options)
    flops = 60e9 * (6 * (2.617e9 - 50304 * 2560) + 12 * 30 * 2560 * 2048)  # As PaLM counts them.
    hours = flops / (8 * 989e12 * 0.4) / 3600
    expected = {"parameters": 2.617e9, "tokens": 60e9, "hours": hours, "budget_share": hours / 336}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert found["fits"] and "no finished build" in found["assumptions"][0]

    ratios = [size["tokens"] / size["parameters"] for size in found["sizes"]]
    assert ratios == pytest.approx([10, 20, 100], rel=0.25)
    size = found["sizes"][1]
    keys = {key: size[key] for key in ("model", "steps", "global_batch", "learning_rate")}
    changes = [f"--set={key}={value}" for key, value in (keys | size["fits_with"]).items()]
    again = in_process(capsys, "plan", LARGE, *options, *changes)
    assert again["budget_share"] == pytest.approx(1, abs=0.01) and again["fits"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--gpu", "A100 40GB"], "gives 36 GB. Set `parallel: fsdp`."),
        (["--set", "micro_batch=16"], "Set `micro_batch: auto`."),
        (["--gpu", "4090", "--gpus", 1], "It takes more GPUs"),
        (["--days", 1], "will not fit the budget: it takes 3.2 days, of 1"),
    ],
)
def test_it_says_when_the_run_will_not_fit(capsys, options, words):
    succeed("plan", LARGE, *options)
    printed = capsys.readouterr().out
    assert words in printed and "Nothing here is measured" in printed


def test_fine_tuning_counts_the_rows_own_tokens(configure, capsys, tmp_path):
    train(configure("base", steps=0), quiet=True)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": "aaa"}] * 8)
    configure(objective="sft", model=None, init_from="base", data=rows)
    assert in_process(capsys, "plan", tmp_path / "run.yaml")["tokens"] == 30 * 8 * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpu", "H1000"], "not known. Choose the nearest of H100 PCIe"),
        (["--gpus", 3], "global_batch 8 does not divide among 3"),
        (["--set", "warmup_steps=99"], "The warm-up takes 99 steps"),
        (["--params", "1B"], "--params does not go with a training config"),
    ],
)
def test_mistakes_are_named(configure, tmp_path, options, message):
    configure()
    with pytest.raises(SgtError, match=message):
        succeed("plan", tmp_path / "run.yaml", *options)

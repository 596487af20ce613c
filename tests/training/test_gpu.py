"""The GPU's path from end to end, judged by a CPU in fp32. `make gpu` runs these, without Ray.

Each also runs on a CPU that computes as a GPU does, in bf16 and, for some, compiled.
"""

import json
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

from sgt_ray.cleaning.classifier import Classifier
from sgt_ray.training import load_model, train
from sgt_ray.training.checkpoints import history
from sgt_ray.training.inference.text_model import TextModel
from tests.helpers import ROOT, byte_tokenizer, write_rows
from tests.training.helpers import (
    SGT_MODEL,
    distance,
    like_llama,
    run,
    take_the_gpu_path,
    train_together,
)

QWEN3 = like_llama(model_type="qwen3", head_dim=16)
NEW_KEYS = {"optimizer": "muon", "z_loss": 0.01, "document_mask": True}
NEW_KEYS |= {"seq_len": 192, "global_batch": 4}  # FlexAttention goes by blocks of 128 tokens.
ON_A_GPU = [
    pytest.mark.gpu,
    pytest.mark.process,  # The compiler has workers.
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU."),
]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=ON_A_GPU)])
def device(request):
    torch.compiler.reset()
    return request.param


@pytest.fixture
def run_both(configure, device, monkeypatch):
    """Trains a config on a CPU in fp32, and then on the device. Gives the second's config."""

    def run_both(compiler="eager", **keys):
        keys = {"steps": 20, "learning_rate": 0.003, "validation_tokens": 512} | keys
        run(first := configure("first", **keys | {"steps": 0}))
        *_, expected = run(plain := configure("plain", **keys))[0]
        if device == "cpu":
            take_the_gpu_path(monkeypatch, compiler)
        *_, found = run(config := configure(**keys, device=device))[0]
        assert found["val_loss"] == pytest.approx(expected["val_loss"], rel=0.01)
        assert 0 < distance(config, plain) < 0.2 * distance(first, plain)
        return config

    return run_both


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(NEW_KEYS | {"compiler": "inductor"}, marks=pytest.mark.process),
        {"model": SGT_MODEL, "micro_batch": "auto", "compile": False},
        {"model": QWEN3, "activation_checkpointing": True, **NEW_KEYS},
        {
            "model": like_llama(model_type="mixtral", num_local_experts=2),
            "micro_batch": 4,
            "compiler": None,
        },
    ],
)
def test_pretraining_follows_fp32_and_resumes(run_both, tmp_path, keys):
    config = run_both(**keys)
    shutil.move(history.url_of(config.output, 20), undisturbed := tmp_path / "undisturbed")
    assert run(config)[0][0]["step"] == 11
    moved = distance(config, history.url_of(config.output, 10))
    # Some of a GPU's kernels add in an order that varies.
    assert distance(config, undisturbed) <= (0.05 * moved if config.device == "gpu" else 0)


@pytest.mark.gpu
@pytest.mark.process
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="There are no two GPUs.")
def test_two_gpus_follow_fp32_under_ddp_and_fsdp(configure):
    """test_parallel.py has the same on CPUs."""
    keys = NEW_KEYS | {"model": QWEN3, "steps": 20, "learning_rate": 0.003, "micro_batch": 1}
    run(first := configure("first", **keys | {"steps": 0}))
    run(plain := configure("plain", **keys))
    ways = {"ddp": "ddp", "fsdp": "fsdp", "fsdp-full": "fsdp"}
    configs = [configure(name, **keys, device="gpu", parallel=way) for name, way in ways.items()]
    train_together(2, *(f"{config.output}.yaml" for config in configs), backend="nccl")
    assert all(0 < distance(config, plain) < 0.2 * distance(first, plain) for config in configs)


def test_a_masked_lm_follows_fp32_on_rows_of_any_length(run_both, tmp_path):
    rows = [{"ids": [1, *[5 + (i + j) % 3 for j in range(9 + 2 * i)], 2]} for i in range(61)]
    path, held_out = (write_rows(tmp_path / f"{at}.jsonl", rows[at::2]) for at in (0, 1))
    ids = {"vocab_size": 100, "mask_id": 4, "special_ids": [0, 1, 2, 3]}
    run_both(
        objective="mlm", data=path, validation_data=held_out, mlm=ids, seq_len=128, compiler=None
    )


@pytest.mark.parametrize("model", [SGT_MODEL, QWEN3])
def test_a_tuned_model_gives_its_answers(run_both, configure, tmp_path, model):
    train(configure("base", model=model, steps=0), quiet=True)
    answers = {"sky?": "blue", "sun?": "gold"}
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
    data = dict.fromkeys(["data", "validation_data"], write_rows(tmp_path / "rows.jsonl", rows))
    keys = {"objective": "sft", "model": None, "init_from": "base", "compile": False}
    config = run_both(**keys, **data, steps=60, allow=["seen_validation"])
    tuned = TextModel(config.output)
    assert next(tuned._model.parameters()).dtype == torch.bfloat16
    assert {prompt: tuned.generate(prompt) for prompt in answers} == {
        prompt: (answer, True) for prompt, answer in answers.items()
    }
    place, ids = "cuda" if config.device == "gpu" else "cpu", torch.arange(9)[None]
    logits = load_model(config.output, place)(ids.to(place)).cpu()
    torch.testing.assert_close(logits, load_model(config.output)(ids), atol=1e-3, rtol=0)


def test_the_classifier_scores_as_transformers_does_on_a_cpu(device, tmp_path):
    from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("bert", **sizes, num_labels=1, initializer_range=0.5)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    (file := tmp_path / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    own = {"pad_token": "<|endoftext|>", "model_input_names": ["input_ids", "attention_mask"]}
    PreTrainedTokenizerFast(tokenizer_file=str(file), **own).save_pretrained(tmp_path)
    texts = ["short", "a text that is somewhat longer"]
    expected = [model(torch.tensor([[*text.encode()]])).logits.item() for text in texts]
    scores = Classifier.find(str(tmp_path), None).load("cuda" if device == "gpu" else "cpu")
    assert scores(texts) == pytest.approx(expected, abs=0.01) != expected[::-1]


def test_the_benchmark_times_and_profiles_a_config(device, capsys):
    main = runpy.run_path(str(ROOT / "benchmarks/train_step.py"))["main"]
    keys = [f"--set={key}" for key in (f"device={device}", "micro_batch=auto", "peak_tflops=1")]
    main([str(ROOT / "recipes/train-tiny.yaml"), *keys, "--vocab-size=300", "--trainer"])
    printed = capsys.readouterr().out
    for words in ("MFU", "16 of a worker's 16", "%  matrix products", "%  attention", "Ours is"):
        assert words in printed


WITHOUT_RAY = """
import runpy, sys, pytest
sys.modules["ray"] = None
runpy.run_path("benchmarks/train_step.py")
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.process
def test_these_tests_and_the_benchmark_need_no_ray():
    chosen = "-k", "cpu and pretraining and keys1"
    command = [sys.executable, "-c", WITHOUT_RAY, "-q", "-m", "not gpu", *chosen, __file__]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert "1 passed" in result.stdout, result.stdout

"""Going on from a model that exists: more tokens, a frozen body, and other angles."""

import json

import pytest
import torch
from safetensors.torch import load_file

from sgt_ray import SgtError
from sgt_ray.tokenizer import Encoder, fetch_tokenizer
from sgt_ray.tokenizer.extend import extended_files
from sgt_ray.training import load_model, train
from sgt_ray.training.export.folder import export
from tests.helpers import LLAMA, in_process, write_rows
from tests.training.helpers import SGT_MODEL, assert_same_weights, like_llama, run

pytestmark = pytest.mark.transformers

TEXTS = [f"cat{n} dog and cat" for n in range(200)]


@pytest.fixture
def extended(project, inline):
    """A build whose tokenizer has 6 more tokens than that of `blocks`."""
    project.add("a", TEXTS)
    files = extended_files(fetch_tokenizer(str(project.folder / "bytes.json")), TEXTS, 6, int)
    (project.folder / "more.json").write_bytes(files["tokenizer.json"])
    project.build(tokenizer="more.json")
    return project


def tables(model):
    roles = model.roles()
    return [one for name, one in model.named_parameters() if roles[name].kind == "embedding"]


@pytest.mark.parametrize("base", [SGT_MODEL, LLAMA, "published"])
def test_new_rows_start_from_their_old_pieces(extended, configure, request, tmp_path, base):
    if base == "published":  # It has spare rows, which the new ids take.
        request.getfixturevalue("published")
        train(configure("base", model=None, init_from="published", steps=0), quiet=True)
    else:
        train(configure("base", model=base, steps=2), quiet=True)
    origin = "published" if base == "published" else "base"
    config = configure(model=None, init_from=origin, data="out", steps=0)
    assert "gains 6 tokens" in run(config)[1]
    encoder = Encoder(fetch_tokenizer(str(tmp_path / "more.json")))
    models = load_model(tmp_path / "base"), load_model(config.output)
    for old, new in zip(*map(tables, models), strict=True):
        assert torch.equal(new[:257], old[:257])
        for id in range(257, 263):
            torch.testing.assert_close(new[id], old[list(encoder.decode([id]).encode())].mean(0))


def test_a_larger_tokenizer_that_splits_otherwise_is_no_extension(extended, configure, tmp_path):
    train(configure("base", steps=0), quiet=True)
    spec = json.loads((tmp_path / "more.json").read_text())
    (tmp_path / "more.json").write_text(json.dumps(spec | {"normalizer": {"type": "Lowercase"}}))
    extended.build(tokenizer="more.json", overwrite=True)
    with pytest.raises(SgtError, match="splits or normalises text in another way"):
        train(configure(model=None, init_from="base", data="out"))


@pytest.mark.parametrize("model", [SGT_MODEL, LLAMA])
def test_a_frozen_body_stays_has_no_moments_and_resumes(configure, tmp_path, capsys, model):
    train(configure("base", model=model, steps=0), quiet=True)
    keys = {"model": None, "init_from": "base", "freeze": "body", "steps": 6, "checkpoint_every": 3}
    whole, cut = configure("whole", **keys), configure("cut", **keys, activation_checkpointing=True)
    run(whole), run(cut, stop_at=3), run(cut)
    assert_same_weights(whole, cut)
    old, new = (load_model(tmp_path / name) for name in ("base", "whole"))
    changed = {n for n, w in new.named_parameters() if not torch.equal(w, old.get_parameter(n))}
    assert len(changed) == 2 and all("embed" in name or "head" in name for name in changed)
    folder = tmp_path / "whole/checkpoints/step_00000006"
    assert {
        key.rpartition(".")[0] for key in load_file(folder / "optimizer.safetensors")
    } == changed
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    planned = in_process(capsys, "plan", tmp_path / "whole.yaml")["checkpoint_bytes"]
    assert planned == pytest.approx(stored, rel=0.03)
    with pytest.raises(SgtError, match="with freeze: body, not None"):
        train(configure("whole", **keys | {"freeze": None}))


@pytest.mark.parametrize(
    ("model", "rope"),
    [
        ({"rope_theta": 77}, {"rope_theta": 77}),
        (
            {"rope_scaling": {"rope_type": "yarn", "factor": 4}},
            {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16},
        ),
    ],
)
def test_an_export_has_the_new_rope_and_length(configure, publish, tmp_path, model, rope):
    from transformers import AutoModelForCausalLM

    folder, ids = publish(max_position_embeddings=16), torch.arange(48)[None]
    config = configure(model=model, init_from="published", seq_len=48, steps=2, checkpoint_every=1)
    first = run(config, stop_at=1)[0][0]["loss"]
    plain = run(configure("plain", model=None, init_from="published", seq_len=48, steps=1))
    assert abs(first - plain[0][0]["loss"]) > 1e-3
    run(config)
    export(config.output, tmp_path / "hf", False, pytest.fail)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    base = json.loads((folder / "config.json").read_text())["rope_parameters"]
    assert theirs.config.rope_parameters == base | rope
    assert theirs.config.max_position_embeddings == 48
    torch.testing.assert_close(theirs(ids).logits, load_model(config.output)(ids))


def test_short_rows_may_not_shrink_the_context(configure, published, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": "a"}])
    keys = {"objective": "sft", "init_from": "published", "data": rows, "steps": 1}
    keys |= {"sft": {"chat_template": "chatml"}}
    with pytest.raises(SgtError, match="would be the model's context, which is now 2,048"):
        train(configure(model={"rope_theta": 77}, **keys))
    train(configure(model={"rope_scaling": {"rope_type": "default"}}, **keys), quiet=True)


def test_an_export_of_a_qwen2_keeps_its_own_way_with_text(configure, tmp_path):
    import gguf

    train(configure("base", model=like_llama(model_type="qwen2"), steps=0), quiet=True)
    export(tmp_path / "base", tmp_path / "hf", False, print)
    export(tmp_path / "hf", tmp_path / "gguf", False, pytest.fail, "gguf")
    fields = gguf.GGUFReader(tmp_path / "gguf/model.gguf").fields
    assert fields["tokenizer.ggml.pre"].contents() == "gpt-2"


def test_a_run_can_be_the_base_of_an_extension(extended, configure, tmp_path, capsys):
    train(configure(steps=0), quiet=True)
    options = "--base", tmp_path / "run", "--add", 3, "--to", tmp_path / "again"
    assert in_process(capsys, "tokenizer", "extend", extended.path, *options)["vocab_size"] == 260


def test_the_sgt_model_takes_another_base_and_no_scaling(configure, tmp_path):
    train(configure("base", steps=0), quiet=True)
    train(configure(model={"rope_theta": 9}, init_from="base", steps=0, seq_len=8), quiet=True)
    export(tmp_path / "run", tmp_path / "hf", False, pytest.fail)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["rope_theta"], config["max_position_embeddings"]) == (9, 8)
    scaled = {"rope_scaling": {"rope_type": "linear", "factor": 2}}
    with pytest.raises(SgtError, match="the SGT model has none"):
        train(configure("scaled", model=scaled, init_from="base"))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": {"layers": 3}}, "may change only rope_theta and rope_scaling, not layers"),
        ({"model": {"rope_scaling": {"factor": 2}}}, "needs a `rope_type`"),
        ({"model": {"rope_scaling": {"rope_type": "yarn"}}}, "needs a `factor`"),
        ({"model": {"rope_scaling": {"rope_type": "yarm", "factor": 2}}}, "must be one of"),
        (
            {"model": {"rope_scaling": {"rope_type": "linear", "beta_fast": 2}}},
            "no effect on linear",
        ),
        ({"model": None, "freeze": "body", "optimizer": "muon"}, "Muon is for the layers"),
        ({"init_from": None, "freeze": "body"}, "would leave the layers random"),
        ({"model": None, "data": ["one", "two"]}, "takes one build"),
    ],
)
def test_mistakes_are_named(configure, published, keys, words):
    with pytest.raises(SgtError, match=words):
        train(configure(**{"init_from": "published"} | keys))

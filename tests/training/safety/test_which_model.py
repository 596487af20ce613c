"""The model that is trained is the one that was asked for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgt_ray import SgtError
from sgt_ray.training import load_model
from sgt_ray.training.run.setup import Run
from tests.helpers import succeed
from tests.training.helpers import GPT2, distance, like_llama, run

pytestmark = pytest.mark.transformers

BASE = {"model": None, "init_from": "published", "steps": 1}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4}


def assert_refused(configure, name, words, **keys):
    with pytest.raises(SgtError, match=rf"{words}.*allow: \[{name}\]"):
        Run.prepare(configure(**keys))
    assert any(name in note for note in Run.prepare(configure(**keys, allow=name)).notes)


def edit(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (like_llama(layers=3), "Did you mean 'num_hidden_layers'"),
        (like_llama(n_embd=8), "no 'n_embd'"),
        (like_llama(num_local_experts=4), "no 'num_local_experts'"),
        (like_llama(max_length=64), "no 'max_length'"),
        (like_llama(rope_parameters={"theta": 9.0}), "no 'rope_parameters.theta'"),
        (like_llama(rope_scaling={"factor": 4.0}), "'rope_scaling.factor' would have no effect"),
        (like_llama(partial_rotary_factor=0.5), "'partial_rotary_factor' would have no"),
        (like_llama(rope_theta=5.0, rope_parameters={"rope_theta": 9.0}), "'rope_theta' would"),
        (like_llama(model_type="gpt_neox", rope_theta=5.0), "'rope_theta' would"),
        (like_llama(model_type="qwen2", sliding_window=8), "makes sliding_window None, not 8"),
        ({"transformers": GPT2["transformers"] | {"rope_theta": 9.0}}, "no 'rope_theta'"),
    ],
)
def test_a_key_that_would_have_no_effect(configure, model, words):
    assert_refused(configure, "unknown_model_keys", words, model=model)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 9.0, "torch_dtype": "bfloat16", "transformers_version": "4.40.0"},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "architectures": ["Llama"]},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 7.0},
        {"model_type": "phi", "partial_rotary_factor": 0.25},
        {"model_type": "gemma3_text", "rope_theta": 7.0},
        {"model_type": "qwen2", "head_dim": 16},  # Its code reads that, and its config lacks it.
    ],
)
def test_keys_that_have_their_effect(configure, keys):
    assert not Run.prepare(configure(model=like_llama(**keys))).notes


def test_a_base_with_code_of_its_own(configure, published):
    edit(published, auto_map={"AutoModelForCausalLM": "modeling_mine.MineForCausalLM"})
    assert_refused(configure, "custom_code", "modeling_mine", **BASE)
    run(config := configure(**BASE, allow="custom_code"))
    assert not hasattr(load_model(config.output).inner.config, "auto_map")


@pytest.mark.parametrize(
    "extra", ["model.layers.1.gate.weight", "score.weight", "layer", "adapter"]
)
def test_a_base_with_weights_that_would_be_thrown_away(configure, published, extra):
    if extra == "layer":
        edit(published, num_hidden_layers=1)
    elif extra == "adapter":
        save_file({"lora": torch.ones(2)}, published / "adapter_model.safetensors")
    else:
        file = published / "model.safetensors"
        save_file(load_file(file) | {extra: torch.ones(2)}, file, {"format": "pt"})
    assert_refused(configure, "unused_weights", extra, **BASE)


def test_a_base_of_another_size_without_a_tokenizer(configure, publish):
    publish(has_tokenizer=False, vocab_size=32000)
    assert_refused(configure, "unknown_tokenizer", "32,000 ids and no tokenizer", **BASE)


def test_blocks_with_another_eos(configure, publish):
    from transformers import AutoTokenizer

    def declare(eos_token):
        tokenizer = AutoTokenizer.from_pretrained(folder := publish())
        tokenizer.add_special_tokens({"eos_token": eos_token})
        tokenizer.save_pretrained(folder)

    declare("<|im_end|>")  # It ends a turn, and documents end with the end of text.
    Run.prepare(configure(**BASE))
    declare("</s>")
    assert_refused(configure, "other_bos_or_eos", '`eos_token: "</s>"`', **BASE)


@pytest.mark.parametrize("is_published", [False, True])
def test_experts_are_balanced_by_default(configure, publish, tmp_path, is_published):
    from transformers import AutoModelForCausalLM

    def trained(name, **keys):
        if is_published:
            publish(**MIXTRAL, **keys)
        start = BASE if is_published else {"model": like_llama(**MIXTRAL, **keys), "steps": 1}
        run(config := configure(name, **start))
        return config

    usual = trained("usual")
    assert distance(usual, trained("on", output_router_logits=True)) == 0
    assert distance(usual, trained("off", router_aux_loss_coef=0.0)) > 0
    succeed("export", usual.output, "--format", "transformers", "--to", tmp_path / "hf")
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), torch.tensor([[5, 6]])
    lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
    assert model.generate(ids, attention_mask=ids > 0, **lengths).shape == (1, 5)


def test_a_run_that_began_without_balancing_goes_on_without(configure, monkeypatch):
    keys = {"model": like_llama(**MIXTRAL), "steps": 4, "checkpoint_every": 2}
    with monkeypatch.context() as earlier:
        earlier.setattr(
            "sgt_ray.training.models.adapter.TransformersArchitecture.balanced", lambda self: self
        )
        run(whole := configure("whole", **keys))
        run(broken := configure("broken", **keys), stop_at=2)
    run(broken)
    assert distance(whole, broken) == 0


def test_experts_that_transformers_cannot_balance(configure):
    model = like_llama(model_type="glm4_moe", n_routed_experts=8, moe_intermediate_size=8)
    assert_refused(configure, "unbalanced_experts", "no balancing loss", model=model)


def test_the_context_is_what_was_trained_on(configure, publish):
    publish(max_position_embeddings=16)
    assert "grows from 16 tokens to 32" in run(config := configure(**BASE))[1]
    assert load_model(config.output).inner.config.max_position_embeddings == 32
    publish(max_position_embeddings=16, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    assert_refused(configure, "longer_context", "made for 16", **BASE, output="scaled")
    model = like_llama(max_position_embeddings=16)
    assert_refused(configure, "longer_context", "made for 16", model=model, output="new")


def test_all_the_refusals_come_at_once_and_an_unknown_name_is_one(configure):
    with pytest.raises(SgtError, match=r"(?s)incomplete_schedule.*unknown_model_keys"):
        run(configure(model=like_llama(layers=3), warmup_steps=99))
    with pytest.raises(SgtError, match=r"allow.*custom_code"):
        configure(allow="all")

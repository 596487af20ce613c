"""Models of transformers in our loop, judged by the library itself."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from sgt_ray import SgtError
from sgt_ray.training import BlockLoader, TrainConfig, load_model
from sgt_ray.training.batch import Batch
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.export.folder import export
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.memory import Allocations
from sgt_ray.training.models.adapter import Adapter
from sgt_ray.training.models.from_config import architecture_of
from sgt_ray.training.models.pretrained import Pretrained
from sgt_ray.training.run.setup import Run
from tests.helpers import EOS, LLAMA, ROOT, byte_tokenizer, write_rows
from tests.training.helpers import GPT2, like_llama, prepared, run

pytestmark = pytest.mark.transformers

INSIST = {"allow": "unknown_model_keys"}


def test_a_model_with_dropout_and_a_tied_head_resumes_exactly(configure):
    settings = {"model": GPT2, "schedule": "wsd", "peak_tflops": 1}
    first, *_, last = run(whole := configure("whole", **settings))[0]
    assert last["val_loss"] < first["loss"] - 2 and last["mfu"] > 0
    run(configure("broken", **settings, steps=10))
    again = run(broken := configure("broken", **settings, activation_checkpointing=True))[0]
    models = [load_model(config.output) for config in (whole, broken)]
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)
    assert again[-1]["val_loss"] == last["val_loss"]
    assert models[0].inner.lm_head.weight is models[0].inner.transformer.wte.weight


def test_a_folder_is_continued_from_the_loss_that_transformers_reports(
    configure, blocks, published, tmp_path
):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs = AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    ids = torch.tensor(BlockLoader(blocks, 32, 8).sequences(0).tolist())
    settings = {"model": None, "init_from": "published", "schedule": "wsd"}
    reports, notes = run(configure(steps=2, **settings))
    assert reports[0]["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-5)
    assert (
        "Nothing shows whether" in notes
        and Checkpoint.open(tmp_path / "run").state.held_out is None
    )
    shutil.rmtree(published)
    config = configure(steps=3, **settings)
    assert run(config)[0][0]["step"] == 3
    export(config.output, tmp_path / "hf", False, pytest.fail)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer("a").input_ids == [97] and "messages[-1]" in tokenizer.chat_template
    assert "started from published" in (tmp_path / "hf/README.md").read_text()


def test_blocks_of_another_tokenizer_are_refused_by_both_names(
    configure, published, project, inline
):
    (project.folder / "other.json").write_text(json.dumps(byte_tokenizer(1)))
    project.add("a", 100)
    project.build(tokenizer="other.json")
    for start in ("published", "HuggingFaceTB/SmolLM2-135M"):
        config = configure(data=str(project.output), model=None, init_from=start)
        with pytest.raises(SgtError, match=rf"another tokenizer.*{start}.*, and not \S*other.json"):
            Run.prepare(config)


def test_a_folder_that_lacks_something_says_so(configure, published):
    config = configure(model=None, init_from="published", steps=1)
    (published / "tokenizer.json").unlink()
    assert "has no tokenizer. Only its size" in Run.prepare(config).remarks[-1]
    file = published / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(SgtError, match=r"lacks 9 weight\(s\), such as model.layers.2"):
        run(config)


def test_tuning_makes_room_for_ids(configure, published, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(published)
    tokenizer.add_tokens([f"<{number}>" for number in range(45)])
    tokenizer.save_pretrained(published)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": "<44>"}])
    config = configure(
        objective="sft",
        data=rows,
        model=None,
        init_from="published",
        steps=1,
        sft={"chat_template": "none"},
    )
    notes = run(config)[1]
    assert "gains 2 id(s)" in notes and load_model(config.output).architecture.vocab_size == 302


@pytest.mark.parametrize(
    "model", [GPT2, like_llama(model_type="apertus", tie_word_embeddings=True)]
)
def test_first_weights_are_spread_as_transformers_spreads_them(configure, model):
    """GPT-2 scales some by its depth, and Apertus has some that only its constructor sets."""
    from transformers import AutoModelForCausalLM

    architecture = architecture_of(configure(model=model), 257)
    ours = {name.removeprefix("inner."): weight for name, weight in architecture.first_weights()}
    theirs = dict(AutoModelForCausalLM.from_config(architecture.skeleton.config).named_parameters())
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        if weight.dim() == 1:
            assert torch.equal(ours[name], weight)
        else:
            assert ours[name].std().item() == pytest.approx(weight.std().item(), rel=0.15)


def test_first_weights_are_drawn_a_layer_at_a_time(configure):
    architecture = architecture_of(configure(model=like_llama(num_hidden_layers=12)), 64)
    with Allocations() as allocations:
        size = sum(weight.nbytes for _, weight in architecture.first_weights())
    assert allocations.peak < 0.2 * size


def test_a_published_model_is_read_a_share_at_a_time(tmp_path, monkeypatch):
    """transformers joins the experts' files as it reads them."""
    model = prepared(model=like_llama(model_type="mixtral", num_hidden_layers=7)).weights.model
    model.inner.save_pretrained(tmp_path)
    load, held = Adapter.load, []

    def counting(*arguments):
        loaded = load(*arguments)
        held.append(sum(weight.numel() for weight in loaded[0].parameters() if not weight.is_meta))
        return loaded

    monkeypatch.setattr(Adapter, "load", counting)
    read = dict(Pretrained.find(str(tmp_path)).weights(4))
    torch.testing.assert_close(read, dict(model.state_dict()), atol=0, rtol=0)
    assert sum(held) == model.inner.num_parameters() and max(held) < 0.3 * sum(held)


def test_a_head_of_its_own_is_kept_though_the_config_calls_it_tied(configure, published):
    file = published / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    run(config := configure(model=None, init_from="published", steps=0))
    ours, stored = load_model(config.output).inner, load_file(published / "model.safetensors")
    torch.testing.assert_close(dict(ours.state_dict()), stored, atol=0, rtol=0, check_dtype=False)
    assert not ours.config.tie_word_embeddings


def test_a_checkpoint_whose_weights_transformers_has_renamed_gives_them(configure):
    neox = {"model_type": "gpt_neox", "hidden_size": 32, "intermediate_size": 64}
    neox |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    run(config := configure(model={"transformers": neox}, steps=0))
    checkpoint = Checkpoint.open(config.output)
    weights = {name: weight.clone() for name, weight in checkpoint.weights(1)}
    earlier = {name.replace("lm_head", "embed_out"): weight for name, weight in weights.items()}
    save_file(earlier, f"{checkpoint.url}/model.safetensors")
    assert earlier.keys() != weights.keys()
    torch.testing.assert_close(dict(checkpoint.weights(1)), weights, atol=0, rtol=0)


def test_init_from_is_a_hub_id_only_where_no_folder_starts_it(configure, tmp_path):
    assert configure(model=None, init_from="runs/base").init_from == "runs/base"
    run(configure("base", output="runs/base", steps=0))
    run(config := configure(model=None, init_from="runs/base", steps=1, schedule="wsd"))
    assert config.init_from == f"{tmp_path}/runs/base"
    shutil.rmtree(tmp_path / "runs")
    longer = configure(model=None, init_from="runs/base", steps=2, schedule="wsd")
    assert run(longer)[0][0]["step"] == 2


@pytest.mark.parametrize(
    "model", [like_llama(tie_word_embeddings=True), GPT2, like_llama(model_type="mixtral")]
)
def test_flops_are_those_that_torch_counts(configure, model):
    architecture = architecture_of(configure(model=model), 257)
    made = prepared(model=model).weights.model
    made.inner.set_attn_implementation("eager")
    made.inner.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        made.inner(torch.arange(32)[None]).logits.sum().backward()
    assert architecture.flops_per_token(32) == pytest.approx(
        counter.get_total_flops() / 32, rel=0.01
    )


def test_experts_are_balanced_as_transformers_does_it():
    model = like_llama(model_type="mixtral", output_router_logits=True, router_aux_loss_coef=5.0)
    made, ids = prepared(model=model).weights.model, torch.arange(20)[None]
    ours = CrossEntropy()(made, Batch(ids, ids + 1)) / 20
    theirs = made.inner(ids, labels=ids, shift_labels=ids + 1)
    assert ours.item() == pytest.approx((theirs.loss - 5 * theirs.aux_loss).item(), abs=1e-4)
    gradients = (torch.autograd.grad(loss, [*made.parameters()]) for loss in (ours, theirs.loss))
    torch.testing.assert_close(*gradients)


def test_the_recommended_config_has_its_size_and_norms_its_queries():
    architecture = architecture_of(TrainConfig.load(ROOT / "recipes/train-2.6b-qwen3.yaml"), 50257)
    assert round(architecture.skeleton.num_parameters() / 1e6) == 2636
    assert architecture.config["rope_parameters"]["rope_theta"] == 1e6
    assert architecture.skeleton.model.layers[0].self_attn.q_norm.weight.shape == (128,)


def test_the_eos_is_no_padding_id(configure):
    config = Run.prepare(configure(model=like_llama(model_type="olmo2"))).architecture.config
    assert (config["eos_token_id"], config["pad_token_id"]) == (EOS, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": like_llama(model_type="lama")}, "no causal LM 'lama'. It has llama"),
        ({"model": like_llama(hiden_size=8)}, "Did you mean 'hidden_size'"),
        ({"model": {"transformers": {}}}, "model.transformers: needs a `model_type`"),
        ({"model": like_llama(hidden_size="wide")}, "hidden_size"),
        ({"model": like_llama(num_key_value_heads=3)}, "llama does not run"),
        ({"model": like_llama(model_type="bert", is_decoder=False), **INSIST}, "sees later tokens"),
        ({"model": like_llama(vocab_size=99)}, "vocab_size is 99, and the tokenizer"),
        (
            {"model": {"transformers": GPT2["transformers"] | {"n_positions": 8}}},
            "made for 8 tokens",
        ),
        (
            {"model": like_llama(model_type="bloom"), "document_mask": True, **INSIST},
            "cannot keep documents",
        ),
        ({"model": "owner/name"}, "write `init_from: owner/name`"),
        ({"data": __file__}, "set `objective: sft`"),
        ({"model": LLAMA, "objective": "mlm"}, "which mlm cannot train"),
        ({"sft": {"chat_template": "chatml", "template": "{prompt}"}}, "does not go with"),
    ],
)
def test_mistakes_are_named(configure, changes, message):
    with pytest.raises(SgtError, match=re.escape(message)):
        run(configure(**changes))

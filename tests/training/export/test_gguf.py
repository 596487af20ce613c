"""GGUF files, judged by the real llama.cpp."""

import json
import random
import string

import pytest
import torch

from sgt_ray import SgtError
from sgt_ray.tokenizer import Tokenizer, fetch_tokenizer
from sgt_ray.tokenizer.extend import extended_files
from sgt_ray.tokenizer.train import PATTERN, learn, special_tokens, tokenizer_files
from sgt_ray.training import train
from sgt_ray.training.export.folder import export
from sgt_ray.training.export.llama_cpp import obstacles
from sgt_ray.training.inference.text_model import TextModel
from sgt_ray.training.models.from_config import architecture_of
from tests.helpers import LLAMA, abridged, byte_tokenizer, in_process, write_rows
from tests.llama_cpp import needs_llama_cpp, serving
from tests.training.helpers import like_llama

pytestmark = pytest.mark.transformers

TEXTS = [
    "吾輩は猫である。名前はまだ無い。\u3000ＡＢＣ１２３、ｶﾞｷﾞ か\u3099き\u3099",
    "It's 2,048 tokens, or  1234567: WE'LL see. हिन्दी naïve",
    "def f(x_1):\r\n\t return  {'a': [x]}  # ok?!\n\n\n        pass\x04",
    "🙂👩‍👩‍👧‍👦 🇯🇵!  \n \n" + " " * 70 + "x" + "\t" * 9 + "\xa0 \n",
]
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def write_tokenizer(kind, folder):
    """Each has merges for all of the texts, so that another way of splitting them would show."""
    folder.mkdir(exist_ok=True)
    if kind in ("gpt2", "smollm"):
        name = "gpt2" if kind == "gpt2" else "HuggingFaceTB/SmolLM2-135M"
        (folder / "tokenizer.json").write_bytes(abridged(fetch_tokenizer(name).definition))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
        files = extended_files(fetch_tokenizer(str(folder)), TEXTS * 2, 200, int)
    else:
        files = tokenizer_files(learn(TEXTS, 500, int), special_tokens([], 500))
    spec = json.loads(files["tokenizer.json"])
    if kind in ("qwen", "llama3"):
        pattern = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|") if kind == "llama3" else QWEN2
        spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern
        spec["model"]["ignore_merges"] = kind == "llama3"
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = json.loads(files["tokenizer_config.json"])
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def randomised(folder):
    """Biases and norms start as zeros and ones, which would hide a wrong order."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in (one for one in model.parameters() if one.dim() == 1):
        weight.data += torch.randn_like(weight) / 2
    model.save_pretrained(folder)
    return model


@needs_llama_cpp
@pytest.mark.process
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("smollm", {"tie_word_embeddings": True, "rope_theta": 50.0}),
        ("gpt2", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rope_scaling": YARN}),
        ("llama3", {"rope_scaling": LLAMA3}),
        ("qwen", {"model_type": "qwen2", "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("trained", {"model_type": "qwen3", "head_dim": 16}),
    ],
)
def test_ids_and_greedy_text_are_those_of_transformers(publish, tmp_path, kind, keys):
    import tokenizers

    folder = publish(has_tokenizer=False, vocab_size=1300, max_position_embeddings=256, **keys)
    write_tokenizer(kind, folder)
    model, theirs = randomised(folder), tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    export(folder, tmp_path / "gguf", False, pytest.fail, "gguf", "f32")
    rng = random.Random(0)
    letters = "".join(TEXTS) + string.whitespace
    texts = [*TEXTS, *("".join(rng.choices(letters, k=40)) for _ in range(30))]
    if kind == "qwen":  # AutoTokenizer composes the text of a qwen2, and llama.cpp does not.
        texts = [text.replace("\u3099", "") for text in texts]
    prompt = [rng.randrange(300) for _ in range(90)]
    with serving(tmp_path / "gguf") as post:
        for text in texts:
            assert post("tokenize", content=text)["tokens"] == theirs.encode(text).ids, text
        logits = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
        # The server would hold back bytes that are no whole character, so these are allowed alone.
        ascii_ids = [theirs.token_to_id(letter) for letter in string.ascii_letters]
        bias = [[id, 50] for id in ascii_ids]
        options = {"n_predict": 12, "temperature": 0, "n_probs": 20, "logit_bias": bias}
        steps = post("completion", prompt=prompt, **options)["completion_probabilities"]
    scores = {one["id"]: one["logprob"] for one in steps[0]["top_logprobs"]}
    assert list(scores.values()) == pytest.approx(logits[list(scores)].tolist(), abs=2e-3)
    favoured = [[[id], 50.0] for id in ascii_ids]
    greedy = model.generate(torch.tensor([prompt]), max_new_tokens=12, sequence_bias=favoured)
    assert [one["id"] for one in steps] == greedy[0, len(prompt) :].tolist()


@needs_llama_cpp
@pytest.mark.process
@pytest.mark.parametrize("sft", [{"chat_template": "chatml"}, {"template": "Q: {prompt}\nA: "}])
def test_a_chat_answers_and_stops_in_every_dtype(configure, tmp_path, capsys, sft):
    answers = {"sky?": "blue", "sun?": "gold"}
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
    train(configure("base", model=like_llama(intermediate_size=48), steps=0), quiet=True)
    keys = {"objective": "sft", "model": None, "init_from": "base", "sft": sft, "steps": 70}
    train(configure(data=write_rows(tmp_path / "rows.jsonl", rows), **keys), quiet=True)
    sizes = {}
    for dtype in ("f32", "bf16", "f16", "q8_0") if "chat_template" in sft else ["f16"]:
        options = "--format", "gguf", "--dtype", dtype, "--to", tmp_path / "gguf", "--overwrite"
        said = in_process(capsys, "export", tmp_path / "run", *options)["stderr"]
        assert ("2 matrices are in f16" in said) == (dtype == "q8_0")
        sizes[dtype] = (tmp_path / "gguf/model.gguf").stat().st_size
        with serving(tmp_path / "gguf") as post:
            for prompt, answer in answers.items():
                asking = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
                reply = post("v1/chat/completions", **asking, max_tokens=20)
                [choice], ours = reply["choices"], TextModel(tmp_path / "run").prompting
                assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (
                    answer,
                    "stop",
                )
                assert reply["usage"]["prompt_tokens"] == len(ours.prompt(prompt))
    assert len(sizes) == 1 or sizes["f32"] > sizes["bf16"] == sizes["f16"] > sizes["q8_0"]


def test_a_base_model_is_prompted_as_its_documents_were(configure, tmp_path, capsys):
    import gguf

    train(config := configure(model=LLAMA, steps=0), quiet=True)
    export(config.output, to := tmp_path / "both", False, pytest.fail, "transformers", "bf16")
    files = export(config.output, to, False, pytest.fail, "gguf")
    assert files == [f"{to}/Modelfile", f"{to}/model.gguf"]
    assert json.loads((to / "config.json").read_text())["dtype"] == "bfloat16"
    fields = {key: one.contents() for key, one in gguf.GGUFReader(files[1]).fields.items()}
    assert fields["tokenizer.ggml.add_bos_token"] and fields["tokenizer.ggml.bos_token_id"] == 256
    assert fields["llama.context_length"] == 32
    assert '"""{{ .Prompt }}"""\nPARAMETER num_ctx 32\n' in (to / "Modelfile").read_text()
    (to / "Modelfile").write_text("mine")
    with pytest.raises(SgtError, match="Modelfile is in the way"):
        export(config.output, to, True, pytest.fail, "gguf")
    with pytest.raises(SgtError, match="takes --dtype f32 or bf16"):
        export(config.output, to, True, pytest.fail, "transformers", "q8_0")


def test_the_modelfile_has_what_the_template_writes_between_messages(published, tmp_path):
    def exported(each, first=""):
        template = f"{first}{{% for m in messages %}}{each}{{% endfor %}}<a>"
        (published / "chat_template.jinja").write_text(template)
        notes = []
        export(published, tmp_path / "gguf", True, notes.append, "gguf")
        return notes or (tmp_path / "gguf/Modelfile").read_text()

    turn = "<{{ m.role[0] }}>{{ m.content }}<|endoftext|>"
    text = exported(turn, '{% if messages[0].role != "system" %}"""Be {{ "{{" }}.{% endif %}')
    for joint in (r'"\"\"\"Be {{.<u>"', '"<s>"', '"<|endoftext|><a>"', '"<|endoftext|><u>"'):
        assert joint in text
    assert text.count('"""') == 2 and 'PARAMETER stop "<|endoftext|>"' in text
    assert "There is no Modelfile" in exported("{{ messages | length }}" + turn)[0]
    assert not (tmp_path / "gguf/Modelfile").exists()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"hidden_act": "relu"}, "hidden_act is relu"),
        ({"model_type": "olmo2"}, "It is a olmo2"),
        ({"model_type": "mistral"}, "sliding_window"),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1}, "sliding"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen2", "head_dim": 16}, "do not add up"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is dynamic"),
        ({"rope_scaling": YARN | {"beta_fast": 9.0}}, "sets beta_fast"),
    ],
)
def test_a_model_that_would_run_otherwise_is_named(configure, keys, reason):
    [found] = obstacles(architecture_of(configure(model=like_llama(**keys)), 257), None)
    assert reason in found


def test_so_is_a_tokenizer(configure, pieces):
    architecture, plain = architecture_of(configure(model=LLAMA), 257), byte_tokenizer()
    split = {"type": "Split", "pattern": {"Regex": f"a|{PATTERN}"}, "behavior": "Isolated"}
    cuts = [split | {"invert": False}, plain["pre_tokenizer"] | {"use_regex": False}]
    word = plain["added_tokens"][0] | {"special": False, "lstrip": True}
    for reason, spec in {
        "normalises text by NFKC": plain | {"normalizer": {"type": "NFKC"}},
        "splits text unlike": plain
        | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts}},
        "splits text": plain
        | {"pre_tokenizer": plain["pre_tokenizer"] | {"add_prefix_space": True}},
        "heeds the spaces": plain | {"added_tokens": [word]},
        "no byte-level BPE": json.loads((pieces / "llama/tokenizer.json").read_text()),
    }.items():
        [found] = obstacles(architecture, Tokenizer("t", json.dumps(spec).encode(), 256, 257))
        assert reason in found


def test_plan_says_what_export_refuses(configure, tmp_path, capsys):
    train(config := configure(steps=0), quiet=True)
    [reason] = in_process(capsys, "plan", tmp_path / "run.yaml")["gguf_refusals"]
    with pytest.raises(SgtError, match="ReLU for GELU") as refusal:
        export(config.output, tmp_path / "gguf", False, pytest.fail, "gguf")
    assert reason in str(refusal.value) and not list(tmp_path.glob("gguf/*"))
    configure("llama", model=LLAMA)
    assert in_process(capsys, "plan", tmp_path / "llama.yaml")["gguf_refusals"] == []

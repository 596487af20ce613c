import json

import pytest
import yaml

from tests.helpers import LLAMA, MAIN, Project, run_inline


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("blocks"))
    project.add("random", 300)
    project.add("counting", [f"{i} " + "0123456789" * 6 for i in range(300)])
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(validation_tokens=3000)
    return project.output


@pytest.fixture
def configure(blocks, tmp_path):
    """Writes a tiny config as NAME.yaml, with NAME as its output."""
    from sgt_ray.training.config import TrainConfig

    def configure(name="run", **changes):
        settings = {
            "data": str(blocks),
            "output": name,
            "model": {"layers": 2, "width": 32, "heads": 2},
            "seq_len": 32,
            "global_batch": 8,
            "steps": 30,
            "learning_rate": 0.005,
            "warmup_steps": 3,
            "checkpoint_every": 10,
            "device": "cpu",
        }
        if changes.get("steps") in range(4):
            del settings["warmup_steps"]
        path = tmp_path / f"{name}.yaml"
        path.write_text(yaml.safe_dump(settings | changes))
        return TrainConfig.load(path)

    return configure


@pytest.fixture
def publish(tmp_path, blocks):
    """Writes a folder as transformers does, in bfloat16, with more ids than its tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    def publish(seed=0, has_tokenizer=True, **keys):
        torch.manual_seed(seed)
        keys = LLAMA["transformers"] | {"vocab_size": 300, "initializer_range": 0.3} | keys
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys))
        model.bfloat16().save_pretrained(tmp_path / "published")
        own = {"eos_token": "<|endoftext|>", "chat_template": "{{ messages[-1].content }}"}
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(blocks / "tokenizer.json"), **own)
        if has_tokenizer:
            tokenizer.save_pretrained(tmp_path / "published")
        return tmp_path / "published"

    return publish


@pytest.fixture
def published(publish):
    return publish()


@pytest.fixture
def staged(project, inline, configure):
    """A project whose build has 12 steps, with `config` for a wsd run on it."""
    project.add("a", 100, weight=2)
    project.add("b", 100, weight=1)
    project.settings |= {"validation_tokens": 300, "block_tokens": 1000}
    project.build(total_tokens=MAIN["tokens"])
    base = {"data": str(project.output), "steps": None, "schedule": "wsd", "warmup_steps": None}
    base |= {"log_every": 1, "keep_checkpoints": 1, "checkpoint_every": 5}
    project.config = lambda name="run", **changes: configure(name, **base | changes)
    return project


@pytest.fixture(params=["disk", "s3"])
def output(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))
    if request.param == "disk":
        return str(tmp_path / "run")
    return f"s3://{request.getfixturevalue('bucket').name}/run"


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """A BPE as older conversions from SentencePiece give it, and the same as a Llama's folder."""
    from tokenizers import Tokenizer, decoders, models, normalizers, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    marking = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marking)
    trainer = trainers.BpeTrainer(vocab_size=70, special_tokens=["<unk>", "<s>", "</s>"])
    tokenizer.train_from_iterator(
        [
            "a",
            "cat",
            " ",
            "\n",
            "猫",
            "user",
            "assistant",
            ":",
            "[A]",
            "é",
            "<",
            "s>",
            " a cat x t",
            *"()hmQ/|_ystendr",
        ]
        * 3,
        trainer,
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    spec, folder = json.loads(tokenizer.to_str()), tmp_path_factory.mktemp("pieces")
    for token in spec["added_tokens"]:
        token["normalized"] = True
    for path in (folder / "legacy/tokenizer.json", folder / "llama/tokenizer.json"):
        path.parent.mkdir()
        path.write_text(json.dumps(spec))
    (folder / "llama/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return folder

"""Sampling with a cache, and the loss on a val split."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

from sgt_ray import SgtError
from sgt_ray.training import load_model, train
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.inference.text_model import TextModel
from tests.helpers import EOS, LLAMA, byte_tokenizer, in_process, index, stream, with_bos

MAMBA = {"transformers": {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1}}


@pytest.mark.parametrize("shape", [{}, {"model": LLAMA}, {"model": MAMBA}])
def test_the_cache_gives_the_text_of_reading_everything_again(configure, shape):
    config = configure(steps=3, warmup_steps=3, schedule="wsd", learning_rate=0.03, **shape)
    train(config, quiet=True)
    model, ids, random = (
        load_model(config.output),
        [EOS, *b"7 01"],
        torch.Generator().manual_seed(1),
    )
    for _ in range(40):  # Past the context.
        scores, tokens = model(torch.tensor([ids[-32:]]))[0, -1].log_softmax(-1).topk(5)
        ids.append(int(tokens[torch.multinomial((scores / 0.3).softmax(-1), 1, generator=random)]))
    text_model, read = TextModel(config.output), []
    table = next(m for m in text_model._model.modules() if isinstance(m, torch.nn.Embedding))
    table.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    text = text_model.generate("7 01", 40, temperature=0.3, top_k=5, seed=1)[0]
    assert text == bytes(ids[5:]).decode(errors="replace") and read == [5, *[1] * 27, *[32] * 12]


def test_loss_and_bits_per_byte_match_a_plain_count(configure, blocks, capsys):
    train(config := configure(), quiet=True)
    result = in_process(capsys, "eval", config.output, blocks)
    metrics = Checkpoint.open(config.output).state.metrics
    assert result["loss"] == pytest.approx(metrics["val_loss"], rel=1e-6)

    model, tokens = load_model(config.output), torch.tensor(stream(blocks, "val")).long()
    logits = torch.cat([model(row[None])[0] for row in tokens[:-1].split(16)])
    losses, rows = F.cross_entropy(logits, tokens[1:], reduction="none"), index(blocks, "val")
    names = [row["source"] for row in rows for _ in range(row["length"])][1:]
    by_source = in_process(capsys, "eval", config.output, blocks, "--seq-len", 16)["sources"]
    for source in ("random", "counting"):
        own = losses[[name == source for name in names]]
        size = sum(row["length"] - 1 for row in rows if row["source"] == source)
        bits = own.sum().item() / math.log(2) / size
        expected = {"tokens": len(own), "bytes": size, "loss": own.mean().item()}
        assert by_source[source] == pytest.approx(expected | {"bits_per_byte": bits}, rel=1e-5)
    first = in_process(capsys, "eval", config.output, blocks, "--max-tokens", 1)
    assert first["bytes"] == rows[0]["length"] - 1


def test_another_tokenizers_val_split_is_read_as_text(configure, project, inline, capsys):
    project.add("a", [f"{i} aaaa 日本" for i in range(300)])
    project.build(validation_tokens=400, output="bytes")
    spec = byte_tokenizer()
    spec["model"]["vocab"]["aa"], spec["model"]["merges"] = 257, [["a", "a"]]
    (project.folder / "merging.json").write_text(json.dumps(spec))
    project.add("b", [f"{i} other aaaa" for i in range(300)])
    del project.settings["sources"]["a"]
    project.build(tokenizer="merging.json", output="merged")
    train(merging := configure("merging", data="merged", steps=1), quiet=True)
    with_bos(project).build(output="opened")
    train(opening := configure("opening", data="opened", steps=1), quiet=True)

    texts = project.texts("val", "bytes")
    size = len("".join(texts).encode())
    for config, more in ((merging, -1), (opening, 2)):
        result = in_process(capsys, "eval", config.output, project.folder / "bytes")
        assert (result["bytes"], result["tokens"]) == (size, size + more * len(texts) - 1)
        assert "Nothing shows whether" in result["remarks"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "BLOCKS", "--seq-len", 33], "the model's context 32"),
        (["eval", "BLOCKS", "--answers", "text"], "--answers does not go with a val split"),
        (["eval", "absent"], "has no manifest.json"),
        (["generate", "--system", "Be kind."], "tuned with a `chat_template`"),
    ],
)
def test_mistakes_are_named(configure, blocks, capsys, arguments, message):
    train(config := configure(steps=0), quiet=True)
    command, *rest = (blocks if argument == "BLOCKS" else argument for argument in arguments)
    with pytest.raises(SgtError, match=message):
        in_process(capsys, command, config.output, *rest)

"""Sampling with a cache, and the loss on a val split."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F

from sgt_ray import SgtError
from sgt_ray.training import load_model, train
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.inference.text_model import TextModel
from tests.helpers import (
    EOS,
    LLAMA,
    byte_tokenizer,
    documents,
    in_process,
    index,
    stream,
    succeed,
    with_bos,
    write_rows,
)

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
        low, high = by_source[source].pop("interval")
        assert low < bits < high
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


def test_a_file_of_text_gives_the_figures_of_its_val_split(configure, blocks, capsys, tmp_path):
    train(config := configure(steps=3), quiet=True)
    rows = zip(documents(blocks, "val"), index(blocks, "val"), strict=True)
    rows = [{"Text": text, "source": row["source"], "id": 1} for text, row in rows]
    file = write_rows(tmp_path / "held.jsonl", [*rows, {"text": " "}])
    expected, found = (in_process(capsys, "eval", config.output, data) for data in (blocks, file))
    assert found["sources"] == expected["sources"] and found["interval"] == expected["interval"]
    assert (
        "['id'] are not used" in found["remarks"][1] and "1 row(s) have no" in found["remarks"][2]
    )

    text = "日本語の行です。\n" * 700
    (tmp_path / "book.txt").write_bytes(text.replace("\n", "\r\n").encode("cp932"))
    found = in_process(capsys, "eval", config.output, tmp_path / "book.txt", "--encoding", "cp932")
    assert found["bytes"] == len(text.encode()) == found["tokens"] - 2 and found["interval"]
    (tmp_path / "notes/deep").mkdir(parents=True)
    for name in ("a.txt", "deep/b.md"):
        (tmp_path / "notes" / name).write_text("12345")
    assert in_process(capsys, "eval", config.output, tmp_path / "notes")["bytes"] == 10
    with pytest.raises(SgtError, match=r"book\.txt: not utf-8"):
        succeed("eval", config.output, tmp_path / "book.txt")
    with pytest.raises(SgtError, match=r"line 2: expected `text`.*\['body'\]"):
        succeed("eval", config.output, write_rows(tmp_path / "b.jsonl", [rows[0], {"body": "a"}]))


def test_the_rows_of_a_file_that_were_trained_on_are_left_out(project, inline, configure, capsys):
    texts = project.add("a", 40, shards=1)
    project.build(total_tokens=1100)
    train(config := configure(data="out", steps=9), quiet=True)
    shutil.copy(project.folder / "a/000.jsonl.gz", file := project.folder / "copy.jsonl.gz")
    found = in_process(capsys, "eval", config.output, file)
    used = {row["row"] for row in index(project.output)}
    unused = sum(len(text.encode()) for row, text in enumerate(texts, 1) if row not in used)
    assert found["bytes"] == unused and f"on {len(used)} of the 40" in found["remarks"][0]


@pytest.mark.transformers
@pytest.mark.parametrize("shape", [{}, {"model": LLAMA}])
def test_an_export_is_judged_as_its_checkpoint(configure, blocks, capsys, tmp_path, shape):
    train(config := configure(steps=9, **shape), quiet=True)
    succeed("export", config.output, "--format", "transformers", "--to", tmp_path / "hf")
    capsys.readouterr()
    for command, key in ((["eval", blocks], "interval"), (["generate", "--prompt", "7 0"], "text")):
        ours, theirs = (
            in_process(capsys, command[0], model, *command[1:])
            for model in (config.output, tmp_path / "hf")
        )
        assert theirs[key] == (ours[key] if key == "text" else pytest.approx(ours[key], rel=1e-5))


@pytest.mark.transformers
def test_a_published_model_gives_the_loss_of_transformers(published, capsys, tmp_path):
    from transformers import AutoModelForCausalLM

    file = write_rows(tmp_path / "a.jsonl", [{"text": "one"}, {"text": "日本"}])
    ids = torch.tensor([[*b"one", EOS, *"日本".encode(), EOS]])
    loss = AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)(
        ids, labels=ids
    ).loss
    found = in_process(capsys, "eval", published, file)
    assert found["bits_per_byte"] == pytest.approx(loss.item() * 10 / 9 / math.log(2), rel=1e-5)
    (published / "tokenizer.json").unlink()
    with pytest.raises(SgtError, match="has no tokenizer"):
        succeed("generate", published)


@pytest.mark.transformers
@pytest.mark.parametrize(("end", "is_chat"), [("<|endoftext|>", True), ("<|im_end|>", False)])
def test_a_chat_template_is_used_only_if_the_model_stops_at_its_end(published, end, is_chat):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(published)
    tokenizer.add_tokens("<|im_end|>", special_tokens=True)
    tokenizer.chat_template = f"{{% for m in messages %}}>{{{{ m.content }}}}{end}{{% endfor %}}"
    tokenizer.save_pretrained(published)
    assert TextModel(published).prompting.prompt("q") == (
        [*b">q", EOS, *b">"] if is_chat else [*b"q"]
    )

"""Training on blocks made with a tokenizer of one's own, or with a BOS."""

import pytest
import torch

from sgt_ray import SgtError
from sgt_ray.training import train
from sgt_ray.training.inference.text_model import TextModel
from sgt_ray.training.objectives import make_objective
from sgt_ray.training.run.setup import Run
from tests.helpers import BOS, succeed, with_bos

SENTENCES = ["吾輩は猫である。名前はまだ無い。", "def area(r):\n\treturn 3.14 * r * r\r\n"]


def test_a_tiny_model_learns_and_writes_with_a_trained_tokenizer(project, inline, configure):
    project.add("a", [f"{text}{i % 7}" for i in range(200) for text in SENTENCES])
    options = "--vocab-size", "300", "--to", str(project.folder / "made")
    succeed("tokenizer", "train", project.recipe(), *options)
    project.build(tokenizer="made")
    train(config := configure(data=str(project.output), steps=120, checkpoint_every=120))
    text, ended = TextModel(config.output).generate("吾輩は猫である", temperature=0)
    assert (text[:-1], ended) == ("。名前はまだ無い。", True)


def test_prompts_and_fine_tuning_rows_start_with_the_bos_that_is_never_masked(
    project, inline, configure
):
    with_bos(project).add("a", ["ab"] * 500)
    project.build()
    train(config := configure(data=str(project.output), steps=4))
    model = TextModel(config.output)
    assert model.prompting.prompt("a") == [BOS, *b"a"]

    rows = project.folder / "rows.jsonl"
    rows.write_text('{"prompt": "q", "response": "r"}\n' * 8)
    tuning = configure("sft", objective="sft", data=str(rows), init_from=config.output, model=None)
    inputs = make_objective(tuning, model.encoder.tokenizer, 0, 1).batch(0).inputs
    assert inputs[0, :2].tolist() == [BOS, *b"q"]

    project.build(bos_token=None, output="bare")
    later = {"init_from": config.output, "model": None}
    Run.prepare(configure("later", data=str(project.output), **later))
    with pytest.raises(SgtError, match=r'`bos_token: "<s>"`.*other_bos_or_eos'):
        Run.prepare(configure("later", data=str(project.folder / "bare"), **later))

    masking = configure("mlm", objective="mlm", data=str(project.output))
    labels = make_objective(masking, None, 0, 1).batch(0).labels
    assert set(torch.unique(labels).tolist()) == {-100, *b"ab"}

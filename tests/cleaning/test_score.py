import json
import shutil

import pytest

from sgt_ray import Recipe, SgtError
from sgt_ray.cleaning.classifier import Classifier
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from tests.helpers import byte_tokenizer, kept, texts_of

pytestmark = pytest.mark.usefixtures("inline")

LOGGING = """
log = open(__file__ + ".log", "a", buffering=1)

def lengths(texts):
    print(len(texts), file=log)
    return [len(text) for text in texts]
"""


def test_a_function_scores_in_batches(project):
    (project.folder / "f.py").write_text(LOGGING)
    texts = ["x" * (i * 7 % 20 + 1) for i in range(20)]
    score = {"function": "f.py:lengths", "min": 3, "max": 5, "batch_size": 4}
    assert kept(project, texts, score=score) == (["xxx", "xxxx", "xxxxx"], {"score": 17})
    assert (project.folder / "f.py.log").read_text().split() == ["4", "4", "2"] * 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[1 / (text != 'c') for text in texts]", "000.jsonl.gz, row 3: .* raised ZeroDivision"),
        ("[float('nan' if text == 'b' else 1) for text in texts]", r"row 2: .* gave \[nan\]"),
        ("(1 / (text != 'c') for text in texts)", "row 3: .* raised ZeroDivision"),
        ("[1]", r"row 1, in a batch of 3: .* gave \[1\] for 3 text"),
        ("None", "row 1: .* gave None"),
    ],
)
def test_a_function_that_fails_is_named_with_the_row(project, body, message):
    (project.folder / "f.py").write_text(f"f = lambda texts: {body}")
    with pytest.raises(SgtError, match=message):
        kept(project, list("abcdef"), score={"function": "f.py:f", "min": 0})


def test_plan_estimates_from_the_few_that_it_has_time_for(project, monkeypatch):
    monkeypatch.setattr("sgt_ray.forecast.survey._SCORING_SECONDS", -1)
    monkeypatch.setattr("sgt_ray.forecast.survey._SCORED_AT_ONCE", 200)
    (project.folder / "f.py").write_text(LOGGING)
    texts = ["x" * (9 if i % 4 else 99) for i in range(4000)]
    project.add("a", texts, filters={"score": {"function": "f.py:lengths", "min": 50}})
    source = estimate(Recipe.load(project.recipe()), None, Progress()).sources["a"]
    assert sum(map(int, (project.folder / "f.py.log").read_text().split())) == 400
    assert source.dropped["score"].share == pytest.approx(0.75, abs=0.06)
    assert source.tokens == pytest.approx(100_000, rel=0.15)


def save_classifier(folder, labels, seed=0):
    """Returns the plain way to score one text with it."""
    import torch
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 32}
    config = transformers.BertConfig(
        vocab_size=257,
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=1.0,
        id2label=dict(enumerate(labels)),
        **sizes,
    )
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return lambda text: model(torch.tensor([list(text.encode()[:32])])).logits[0].detach()


@pytest.mark.transformers
@pytest.mark.parametrize("labels", [["value"], ["bad", "good", "ugly"]])
def test_a_classifier_keeps_what_it_scores_highly_one_at_a_time(project, labels):
    logits, texts = save_classifier(project.folder / "model", labels), texts_of("a", 40, 40)
    scores = {t: float(logits(t).softmax(0)[1] if labels[1:] else logits(t)) for t in texts}
    ranked = sorted(texts, key=scores.get)
    score = {"model": "model", "min": (scores[ranked[19]] + scores[ranked[20]]) / 2}
    score |= {"label": "good"} if labels[1:] else {}
    assert kept(project, texts, score=score) == (sorted(ranked[20:]), {"score": 20})


@pytest.mark.transformers
def test_a_model_counts_by_its_content_and_not_by_how_it_is_run(project):
    def tokenized(**score):
        project.settings["sources"]["a"]["filters"] = {"score": {"min": -99, **score}}
        return project.build(overwrite=True).shards_tokenized

    project.add("a", 9)
    save_classifier(project.folder / "model", ["value"])
    shutil.copytree(project.folder / "model", project.folder / "moved")
    assert [tokenized(model="model"), tokenized(model="moved", batch_size=2)] == [2, 0]
    assert tokenized(model="model", max=99) == 2
    save_classifier(project.folder / "model", ["value"], seed=1)
    assert tokenized(model="model") == 2
    save_classifier(project.folder / "model", ["bad", "good"])
    assert [tokenized(model="model", label=one) for one in ("bad", "good", "bad")] == [2, 2, 0]


@pytest.mark.transformers
@pytest.mark.parametrize(
    ("score", "message"),
    [
        ({"model": "model", "min": 0}, r"has the labels \['bad', 'good'\]"),
        ({"model": "./absent", "min": 0}, "no config.json at"),
        ({"model": "gpt", "min": 0}, "no sequence classifier"),
        ({"model": "model"}, "give `min`, `max` or both"),
        ({"min": 0}, "give either `model` or `function`"),
    ],
)
def test_a_mistake_is_named_before_any_work(project, inline, score, message):
    save_classifier(project.folder / "model", ["bad", "good"])
    (project.folder / "gpt").mkdir()
    (project.folder / "gpt/config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    with pytest.raises(SgtError, match=message):
        kept(project, ["a"], score=score)
    assert not inline["tokenize"]


@pytest.mark.transformers
@pytest.mark.parametrize("model", ["model", "team/on-the-hub"])
def test_on_gpus_a_classifier_runs_in_bf16_and_is_another_filter(project, monkeypatch, model):
    import torch

    def tokenized(gpus):
        project.settings["sources"]["a"]["filters"] = {"score": score | {"gpus": gpus}}
        return project.build(overwrite=True).shards_tokenized

    project.add("a", 9)
    save_classifier(project.folder / "model", ["value"])
    found = Classifier.find(str(project.folder / "model"), None)
    monkeypatch.setattr(Classifier, "find", lambda model, label: found)
    score, dtypes, linear = {"model": model, "min": -99}, set(), torch.nn.Linear.forward
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda m, x: dtypes.add(x.dtype) or linear(m, x)
    )
    assert tokenized(0) == 2 and dtypes == {torch.float32}
    dtypes.clear()
    load = Classifier.load
    monkeypatch.setattr(Classifier, "load", lambda self, device, *rest: load(self, "cpu", *rest))
    assert [tokenized(1), tokenized(4), tokenized(0)] == [2, 0, 0] and dtypes == {torch.bfloat16}

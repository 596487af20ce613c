"""What `plan` and `build` say of the recipe's tokenizer."""

import json

import pytest

from sgt_ray import Recipe, SgtError
from sgt_ray.forecast.estimate import estimate
from sgt_ray.progress import Progress
from tests.helpers import BOS, EOS, stream, with_bos

CODE = "def f(x):\n    return x\n"


def planned(project, **settings):
    return estimate(Recipe.load(project.recipe(**settings)), None, Progress(quiet=True))


def test_a_tokenizer_that_loses_line_breaks_is_refused_with_an_example(project, inline):
    project.add("prose", ["A plain sentence."] * 4)
    project.add("code", [CODE] * 4)
    project.settings["tokenizer"] = "google-t5/t5-small"
    with pytest.raises(SgtError, match=r"allow: \[lossy_tokenizer\]") as refusal:
        project.build()
    assert not inline["tokenize"] and "prose" not in str(refusal.value)
    assert planned(project).refusals == [str(refusal.value)]
    built = project.build(allow=["lossy_tokenizer"])
    [warning] = built.warnings
    assert "in code" in warning and "documents lose line breaks, white space." in warning
    assert f"{CODE.strip()!r} comes back as 'def f(x): return x'" in warning
    assert built.manifest.recipe["allow"] == ["lossy_tokenizer"]


@pytest.mark.parametrize(("words", "is_refused"), [(50, True), (150, False)])
def test_so_is_one_with_over_a_hundredth_of_unknown_tokens(project, words, is_refused):
    text = "Snow " * words + "☃"
    project.add("a", [text, "too\nlong" * 999], filters={"max_characters": 2000})
    result = planned(project, tokenizer="google-bert/bert-base-uncased", eos_token="[SEP]")
    [message] = result.refusals if is_refused else result.warnings
    assert "lose upper case, characters such as '☃'." in message
    assert ("2.0% of the tokens would be unknown" in message) == is_refused


def test_the_tokenizers_bos_comes_first_unless_the_recipe_says_no(project, inline):
    project.add("code", ["x"])
    project.settings["tokenizer"] = "FacebookAI/roberta-base"
    assert not project.build().warnings and stream(project.output).tolist() == [0, 1178, 2]
    assert project.build(bos_token="<s>").blocks_written == 0
    project.build(overwrite=True, bos_token=False)
    assert stream(project.output).tolist() == [1178, 2]


@pytest.mark.parametrize("adds", [True, False])
def test_so_does_one_that_only_the_config_asks_for(project, inline, adds):
    with_bos(project).add("code", ["x"])
    config = {"add_bos_token": adds, "bos_token": "<s>", "eos_token": "<|endoftext|>"}
    (project.folder / "tokenizer_config.json").write_text(json.dumps(config))
    project.build(bos_token=None)
    assert stream(project.output).tolist() == [BOS] * adds + [ord("x"), EOS]


def test_documents_end_with_the_end_of_text_and_not_of_a_turn(project, inline):
    project.add("code", [CODE])
    project.settings["tokenizer"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert not project.build().warnings and stream(project.output)[-1] == 0
    project.build(overwrite=True, eos_token="<|im_end|>")
    assert stream(project.output)[-1] == 2


def test_bytes_without_a_token_are_named_though_no_sample_has_them(project, capsys, small_gpt2):
    project.add("code", [CODE])
    for name, is_named in {small_gpt2: False, "HuggingFaceTB/SmolLM2-135M": True}.items():
        estimate(Recipe.load(project.recipe(tokenizer=name)), None, Progress())
        assert ("byte(s), such as 04 06 13" in capsys.readouterr().err) == is_named


def test_plan_points_to_compare_for_the_source_that_tokenizes_badly(project):
    project.add("ja", ["吾輩は猫である。名前はまだ無い。"] * 9)
    project.add("en", ["The weather was fine that morning."] * 9)
    result = planned(project, tokenizer="gpt2")
    [hint] = result.hints
    assert "on ja (" in hint and "en (" not in hint and "`sgt tokenizer compare`" in hint
    assert not result.warnings


@pytest.mark.parametrize(
    ("late", "found"), [("☃ ☃ ☃", "% of the tokens are unknown"), ("a\nb", "line")]
)
def test_a_loss_that_the_sample_misses_is_refused_after_tokenizing(project, inline, late, found):
    rows = [f"a plain sentence, number {i}. " * 20 for i in range(3000)]
    project.add("a", rows + [late] * 4000, shards=1)
    project.settings |= {"tokenizer": "google-bert/bert-base-uncased", "eos_token": "[SEP]"}
    with pytest.raises(SgtError, match=rf"{found}.*allow: \[lossy_tokenizer\]"):
        project.build(block_tokens="1M")
    assert inline["tokenize"] and not list(project.output.glob("*/*"))

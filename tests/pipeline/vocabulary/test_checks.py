"""What `plan` and `build` say of the recipe's tokenizer."""

import json

import pytest

from sgt_ray import Recipe
from sgt_ray.pipeline.estimate import estimate
from sgt_ray.progress import Progress
from tests.helpers import with_bos

CODE = "def f(x):\n    return x\n"


def planned(project, **settings):
    return estimate(Recipe.load(project.recipe(**settings)), None, Progress(quiet=True))


def test_lost_white_space_is_named_with_its_source_and_an_example(project, inline):
    project.add("prose", ["A plain sentence."] * 4)
    project.add("code", [CODE] * 4)
    settings = {"tokenizer": "FacebookAI/xlm-roberta-base", "bos_token": "<s>"}
    [warning] = project.build(**settings).warnings
    assert "in code: 100% of the sampled documents lose line breaks, white space." in warning
    assert f"{CODE.strip()!r} comes back as 'def f(x): return x'" in warning


def test_lost_case_and_letters_are_named_but_not_for_filtered_text(project):
    project.add("a", ["Snow ☃ falls.", "too\nlong" * 9], filters={"max_characters": 20})
    settings = {"tokenizer": "google-bert/bert-base-uncased", "eos_token": "[SEP]"}
    [warning] = planned(project, bos_token="[CLS]", **settings).warnings
    assert "lose upper case, characters such as '☃'." in warning


def test_a_missing_bos_is_named_until_the_recipe_has_it(project):
    project.add("code", [CODE])
    [warning] = planned(project, tokenizer="FacebookAI/roberta-base").warnings
    assert 'Add `bos_token: "<s>"`' in warning
    assert not planned(project, tokenizer="FacebookAI/roberta-base", bos_token="<s>").warnings


@pytest.mark.parametrize("adds", [True, False])
def test_so_is_one_that_only_the_config_asks_for(project, adds):
    with_bos(project).add("code", [CODE])
    config = {"add_bos_token": adds, "bos_token": "<s>", "eos_token": "<|endoftext|>"}
    (project.folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert len(planned(project, bos_token=None).warnings) == adds


def test_an_end_of_turn_as_eos_is_named_until_the_recipe_chooses(project):
    project.add("code", [CODE])
    project.settings["tokenizer"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    [warning] = planned(project).warnings
    assert "declares <|im_end|>" in warning and '`eos_token: "<|endoftext|>"`' in warning
    assert not planned(project, eos_token="<|endoftext|>").warnings


def test_bytes_without_a_token_are_named_though_no_sample_has_them(project, capsys):
    project.add("code", [CODE])
    for name, is_named in {"gpt2": False, "HuggingFaceTB/SmolLM2-135M": True}.items():
        estimate(Recipe.load(project.recipe(tokenizer=name)), None, Progress())
        assert ("byte(s), such as 04 06 13" in capsys.readouterr().err) == is_named


def test_plan_points_to_compare_for_the_source_that_tokenizes_badly(project):
    project.add("ja", ["吾輩は猫である。名前はまだ無い。"] * 9)
    project.add("en", ["The weather was fine that morning."] * 9)
    result = planned(project, tokenizer="gpt2")
    [hint] = result.hints
    assert "on ja (" in hint and "en (" not in hint and "`sgt tokenizer compare`" in hint
    assert not result.warnings

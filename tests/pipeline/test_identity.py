"""What makes a recipe another recipe, and a token shard another token shard."""

import json
import shutil

import pytest

from sgt_ray import Recipe, SgtError, Source, build
from sgt_ray.pipeline.inputs import list_inputs
from sgt_ray.recipe import (
    Decides,
    Filters,
    ForBlocks,
    ForNeither,
    ForTokens,
    Score,
    Stage,
    declaration,
)
from tests.helpers import byte_tokenizer, mtimes

GROUPS = {"": Recipe, "sources.a.": Source, "sources.a.filters.": Filters}
ANOTHER_VALUE = {
    "output": "elsewhere",
    "cache": "elsewhere",
    "tokenizer": "other.json",
    "eos_token": "unused0",
    "bos_token": "unused0",
    "seed": 1,
    "block_tokens": 99,
    "total_tokens": 99,
    "stages": "[{name: x, tokens: 99}]",
    "min_shards": "all",
    "allow": "lossy_tokenizer",
    "sources.a.min_shards": 1,
    "validation_tokens": 99,
    "validation_from": "lender",
    "dedup": True,
    "near_duplicates": True,
    "decontaminate": "a",
    "on_bad_row": "skip",
    "max_bad_row_share": 0.5,
    "max_line_bytes": 99,
    "scratch_limit": "1GB",
    "shuffle_in_memory": False,
    "sources": "{renamed: {path: a, weight: 1}}",
    "sources.a.path": "b",
    "sources.a.weight": 2,
    "sources.a.max_epochs": 2,
    "sources.a.text_field": "body",
    "sources.a.format": "parquet",
    "sources.a.encoding": "cp932",
    "sources.a.dtype": "uint16",
    "sources.a.quotes": False,
    "sources.a.columns": "[id, text]",
    "sources.a.filters": "{min_characters: 9}",
    "sources.a.language": "ja",
    "sources.a.license": "MIT",
    "sources.a.redistribute": False,
    "sources.a.filters.min_characters": 9,
    "sources.a.filters.max_characters": 9,
    "sources.a.filters.min_sentence_share": 0.5,
    "sources.a.filters.blocklist": "words.txt",
    "sources.a.filters.url_blocklist": "words.txt",
    "sources.a.filters.repeated_lines": 6,
    "sources.a.original_field": "original",
    "sources.a.extractor": "trafilatura",
    "sources.a.filters.function": "f.py:keep",
    "sources.a.filters.where": "{n: 1}",
    "sources.a.filters.transform": "f.py:keep",
    "sources.a.filters.mask_pii": True,
    "sources.a.filters.language": "ja",
    "sources.a.filters.quality": "en",
    "sources.a.filters.score": "{function: 'f.py:keep', min: 1}",
}


@pytest.fixture
def recipe(project):
    project.add("b", 4)
    project.settings["sources"].clear()
    project.add("a", 20, weight=1)
    for name, extra in {"bytes.json": 1, "other.json": 2}.items():
        (project.folder / name).write_text(json.dumps(byte_tokenizer(extra)))
    (project.folder / "words.txt").write_text("17")
    (project.folder / "f.py").write_text("keep = other = lambda text: ' 3 ' not in text")
    return project.recipe()


def identity(recipe):
    """The recipe's id, the build's id and the keys of its token shards."""
    inputs = list_inputs(recipe, print)
    shards = [shard for name in recipe.sources for shard in inputs.shards[name]]
    return *inputs.ids, [inputs.cache.key(shard.parts[0]) for shard in shards]


def change(before, after):
    differs = [a != b for a, b in zip(identity(before), identity(after), strict=True)]
    kinds = {(True,) * 3: Decides.TOKENS, (True, True, False): Decides.BLOCKS}
    return (kinds | {(False,) * 3: Decides.NOTHING})[tuple(differs)]


@pytest.mark.parametrize(
    ("prefix", "name"), [(p, name) for p, group in GROUPS.items() for name in group.model_fields]
)
def test_each_field_declares_what_it_decides_and_does_so(recipe, prefix, name, inline, monkeypatch):
    if name == "validation_from":
        build(Recipe.load(recipe, ["output=lender", "validation_tokens=99"]))
    if name in ("dtype", "format"):
        monkeypatch.setattr("sgt_ray.sources.tokens.link", lambda shards, reading: shards)
    if name == "columns":
        shutil.rmtree(folder := recipe.parent / "a")
        folder.mkdir()
        (folder / "rows.csv").write_text("number,text\n1,Some words.\n")
    if name == "extractor":
        recipe.write_text(recipe.read_text().replace("path: a", "path: a\n    format: warc"))
    changed = Recipe.load(recipe, [f"{prefix}{name}={ANOTHER_VALUE[prefix + name]}"])
    assert change(Recipe.load(recipe), changed) == declaration(GROUPS[prefix], name)


@pytest.mark.parametrize("name", sorted(Score.model_fields.keys() - {"model", "label"}))
def test_so_does_each_field_of_a_score(recipe, name):
    """A model and its label are tried where there is a model."""
    first = [
        f"sources.a.filters.score={{function: 'f.py:keep', {'top' if name == 'top' else 'min'}: 1}}"
    ]
    value = {"function": "f.py:other", "top": 0.5}.get(name, 2)
    changed = Recipe.load(recipe, [*first, f"sources.a.filters.score.{name}={value}"])
    assert change(Recipe.load(recipe, first), changed) == declaration(Score, name)


@pytest.mark.parametrize("name", Stage.model_fields)
def test_so_does_each_field_of_a_stage(recipe, name):
    first = {"name": "x", "tokens": 99}
    changed = first | {name: {"name": "y", "tokens": 98, "weights": {"a": 2}}[name]}
    recipes = (Recipe.load(recipe, [f"stages=[{stage}]"]) for stage in (first, changed))
    assert change(*recipes) == declaration(Stage, name)


class LaterSource(Source):
    casing: ForTokens[str] = "kept"
    priority: ForBlocks[int] = 0


class LaterRecipe(Recipe):
    prefix: ForTokens[str] = ""
    rounds: ForBlocks[int] = 1
    owner: ForNeither[str] = ""
    sources: ForBlocks[dict[str, LaterSource]]


@pytest.mark.parametrize(
    ("setting", "decides"),
    [
        ("rounds=1", Decides.NOTHING),
        ("sources.a.filters.min_characters=0", Decides.NOTHING),
        ("owner=me", Decides.NOTHING),
        ("rounds=2", Decides.BLOCKS),
        ("sources.a.priority=2", Decides.BLOCKS),
        ("prefix=x", Decides.TOKENS),
        ("sources.a.casing=lower", Decides.TOKENS),
    ],
)
def test_a_new_field_counts_by_its_declaration_and_only_when_used(recipe, setting, decides):
    assert change(Recipe.load(recipe), LaterRecipe.load(recipe, [setting])) == decides


def test_a_field_that_declares_nothing_is_refused(recipe):
    class Careless(Recipe):
        shuffle: bool = True

    with pytest.raises(TypeError, match=r"Careless.shuffle does not declare"):
        identity(Careless.load(recipe))


@pytest.mark.parametrize("function", ["f.py:keep", "f:keep"])
def test_filter_files_count_by_content_and_not_by_place(project, recipe, inline, function):
    filters = {"blocklist": "words.txt", "function": function}
    places = {name: str(project.folder / name) for name in ("cache", "a")}
    source = {"path": places["a"], "filters": filters}
    project.build(output=str(project.output), cache=places["cache"], sources={"a": source})
    before = mtimes(project.output, "*/*")
    second = project.folder / "second-submission"
    second.mkdir()
    for name in ("recipe.yaml", "bytes.json", "words.txt", "f.py"):
        shutil.copy(project.folder / name, second)

    assert build(second / "recipe.yaml").blocks_written == 0
    assert mtimes(project.output, "*/*") == before
    reseeded = Recipe.load(second / "recipe.yaml", ["seed=1", "output=other"])
    assert build(reseeded).shards_tokenized == 0

    (second / "f.py").write_text("keep = bool\nother = bool")
    assert build(second / "recipe.yaml", overwrite=True).shards_tokenized == 2
    with pytest.raises(SgtError, match="another recipe"):
        build(Recipe.load(second / "recipe.yaml", ["sources.a.filters.function=f.py:other"]))


def test_another_name_is_another_recipe_unless_the_content_is_the_same(project, recipe, inline):
    def build_with(name):
        project.settings["sources"]["a"]["filters"] = {"blocklist": name}
        return project.build()

    build_with("words.txt")
    shutil.copy(project.folder / "words.txt", project.folder / "renamed.txt")
    assert build_with("renamed.txt").blocks_written == 0
    (project.folder / "other.txt").write_text("18")
    with pytest.raises(SgtError, match="another recipe"):
        build_with("other.txt")

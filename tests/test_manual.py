"""The reference has every key, flag and name as it really is, and the links lead somewhere."""

import inspect
import re
import shlex
from typing import Annotated, get_args

import jsonschema
import pytest
import typer
import yaml
from pydantic import TypeAdapter

import sgt_ray
import sgt_ray.mixing
import sgt_ray.training
from scripts.write_key_tables import as_yaml, current_files, tables_in
from sgt_ray.allow import ForBuilds, ForRuns
from sgt_ray.cli import app
from sgt_ray.config import Settings, _parse_yaml
from sgt_ray.recipe import Recipe
from sgt_ray.training.config import TrainConfig
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
KEY_PAGES = {"docs/recipe.md": Recipe, "docs/config.md": TrainConfig}


def sections(page):
    _, *parts = re.split(r"^## (.*)\n", (ROOT / f"docs/{page}.md").read_text(), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def rows(section):
    """By name: the default as it is written, and the example."""
    found = re.findall(r"^\| `([\w-]+)` \| (.+?) \| `(.+?)` \| \S.* \|$", section, re.M)
    return {name: (default, example) for name, default, example in found}


def test_the_tables_of_keys_and_the_schemas_are_current():
    outdated = [name for name, text in current_files().items() if (ROOT / name).read_text() != text]
    assert not outdated, "Run: python scripts/write_key_tables.py"


@pytest.mark.parametrize("page", KEY_PAGES)
def test_a_page_has_every_key_of_every_group_once(page):
    schema, tables = KEY_PAGES[page].for_editors(), tables_in((ROOT / page).read_text())
    groups = [schema, *schema["$defs"].values()]
    every_key = [(group["title"], key) for group in groups for key in group["properties"]]
    listed = [(group.__name__, key) for _, group, keys in tables for key in keys]
    assert sorted(listed) == sorted(every_key)


@pytest.mark.parametrize("page", KEY_PAGES)
def test_each_key_has_an_example_that_we_and_editors_take(page):
    for _, group, keys in tables_in((ROOT / page).read_text()):
        editor = jsonschema.Draft202012Validator(group.for_editors() | {"required": []})
        for key in keys:
            field = group.model_fields[key]
            kind = TypeAdapter(Annotated[(field.annotation, None, *field.metadata)])
            default = field.get_default(call_default_factory=True)
            example = as_yaml(field.examples[0])
            assert kind.validate_python(_parse_yaml(example, key)) != default, key
            editor.validate({key: as_an_editor_reads(example)})


def as_an_editor_reads(text):
    """PyYAML follows YAML 1.1, in which 3e-4 is text."""
    return yaml.safe_load(re.sub(r"\b(\d)e(-?\d)", lambda m: f"{float(m[0]):f}", text))


def commands(group=None, name="sgt"):
    group = group or typer.main.get_command(app)
    if name == "sgt" or not hasattr(group, "commands"):
        yield name, group
    for word, inner in getattr(group, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


@pytest.mark.parametrize(("name", "command"), list(commands()))
def test_each_command_has_an_example_and_each_flag_its_default(name, command):
    parts = sections("commands")
    [own] = [text for title, text in parts.items() if re.fullmatch(rf"{name}( [A-Z\[].*)?", title)]
    assert re.search(rf"```sh\n{name}\s", own)
    flags = {p.opts[0]: p for p in command.params if p.opts[0].startswith("--")}
    listed = rows(parts["Flags that several commands take"]) | rows(own)
    assert rows(own).keys() <= flags.keys() <= listed.keys()
    for flag, option in flags.items():
        default, example = listed[flag]
        if option.required or option.is_flag:
            assert default == ("required" if option.required else "off")
        elif option.default not in (None, "") or default.startswith("`"):
            assert default == f"`{option.default}`"
        first, *values = shlex.split(example)
        assert (first, len(values)) == (flag, 0 if option.is_flag else 1)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_first_screen_shows_the_whole_way_in_real_commands(page):
    screen = "\n".join((ROOT / page).read_text().splitlines()[:24])
    shown = [shlex.split(line) for line in re.findall(r"\| `sgt ([^`]+)` \|", screen)]
    assert [name for name, *_ in shown] == ["curate", "mix", "build", "train", "export"]
    for name, *arguments in shown:  # This parses them, and runs nothing.
        dict(commands())[f"sgt {name}"].make_context(name, arguments)


@pytest.mark.parametrize(
    ("package", "name"),
    [(one, name) for one in (sgt_ray, sgt_ray.training, sgt_ray.mixing) for name in one.__all__],
)
def test_each_public_name_has_its_defaults_and_an_example(package, name):
    own, thing = sections("python")[name], getattr(package, name)
    assert re.search(rf"```python\n[^`]*from {package.__name__} import [^\n]*\b{name}\b", own)
    if not (isinstance(thing, type) and issubclass(thing, Settings | Exception)):
        parameters = inspect.signature(thing).parameters.values()
        bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
        assert f"`{name}{bare}`" in own


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text())
    for link in re.findall(r"\]\((?!https://)(.+?)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], link
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_errors_that_are_explained_are_ones_that_we_give():
    source = "".join(file.read_text() for file in (ROOT / "sgt_ray").rglob("*.py"))
    source = re.sub(r'"\n\s*f?"', "", source)
    quoted = re.findall(r'^\| "(.+?)" \|', (ROOT / "docs/errors.md").read_text(), re.M)
    assert len(quoted) > 15 and [words for words in quoted if words not in source] == []


@pytest.mark.parametrize("group", [Recipe, TrainConfig])
def test_the_schemas_take_the_shipped_files(group):
    schema = group.for_editors()
    files = [*ROOT.glob("recipes/*.yaml"), *ROOT.glob("sgt_ray/demo/*.yaml")]
    own = [file for file in files if ("sources:" in file.read_text()) == (group is Recipe)]
    assert len(own) >= 2
    for settings in (as_an_editor_reads(file.read_text()) for file in own):
        jsonschema.validate(settings, schema)
        for mistake in ({"sead": 1}, {"seed": "one"}, {"validation_tokens": "lots"}):
            with pytest.raises(jsonschema.ValidationError):
                jsonschema.validate(settings | mistake, schema)


def test_one_page_lists_every_name_that_allow_takes():
    for title, names in {"What a build refuses": ForBuilds, "What a run refuses": ForRuns}.items():
        table = sections("safety")[title]
        assert re.findall(r"^\| `(\w+)` \|", table, re.M) == sorted(get_args(names))

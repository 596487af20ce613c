"""Write the manual's tables of keys, and the JSON Schemas, from the fields that define the keys.

A table stands between two comments, of which the first names a group of settings:

    <!-- keys: sgt_ray.recipe.Source path weight -->
    <!-- end -->

It has the keys that the comment lists or, without a list, all that no other table of the page has.
A key's row comes from its field: the default, the first of `examples`, and the docstring's first
paragraph, in Markdown. A sentence there that starts with "By default" takes the default's place.
"""

import json
import math
import pkgutil
import re
from pathlib import Path

import numpy as np
import yaml
from pydantic.fields import FieldInfo

from sgt_ray import terminal
from sgt_ray.config import Settings, parse_count, parse_size
from sgt_ray.recipe import Recipe
from sgt_ray.training.config import TrainConfig

ROOT = Path(__file__).parent.parent
PAGES = ("docs/recipe.md", "docs/config.md")
SCHEMAS: dict[str, type[Settings]] = {
    "schemas/recipe.json": Recipe,
    "schemas/training.json": TrainConfig,
}

_TABLE = re.compile(
    r"(?P<marker><!-- keys: (?P<group>\S+)(?P<keys>[\w\s]*)-->).*?<!-- end -->", re.DOTALL
)
_DEFAULT_IN_WORDS = re.compile(r" By default (.+?)\.(?= |$)")
_HEADER = "| Key | Default | Example | Meaning |\n|---|---|---|---|\n"


def current_files() -> dict[str, str]:
    """Give the text that each page and schema should have, by its path in the repository."""
    files = {name: _with_tables((ROOT / name).read_text("utf-8")) for name in PAGES}
    for name, group in SCHEMAS.items():
        files[name] = json.dumps(group.for_editors(), indent=1) + "\n"
    return files


def tables_in(page: str) -> list[tuple[re.Match[str], type[Settings], list[str]]]:
    """Find each table of a page, with its group of settings and the keys that it is to have."""
    tables, found = [], list(_TABLE.finditer(page))
    for table in found:
        group = pkgutil.resolve_name(table["group"])
        listed = " ".join(one["keys"] for one in found if one["group"] == table["group"]).split()
        others = [key for key in group.model_fields if key not in listed]
        tables.append((table, group, table["keys"].split() or others))
    return tables


def _with_tables(page: str) -> str:
    for table, group, keys in reversed(tables_in(page)):
        rows = "".join(_row(key, group.model_fields[key]) for key in keys)
        written = f"{table['marker']}\n\n{_HEADER}{rows}\n<!-- end -->"
        page = page[: table.start()] + written + page[table.end() :]
    return page


def _row(key: str, field: FieldInfo) -> str:
    if not (field.description and field.examples):
        raise ValueError(f"The field `{key}` needs a docstring, and Field(examples=[...]).")
    meaning = " ".join(field.description.partition("\n\n")[0].split())
    in_words = _DEFAULT_IN_WORDS.search(meaning)
    cells = [
        f"`{key}`",
        in_words[1] if in_words else _default(field),
        f"`{as_yaml(field.examples[0])}`",
        _DEFAULT_IN_WORDS.sub("", meaning).removesuffix("."),
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", []):
        return "none"
    if isinstance(value, Settings):
        return "those of its keys"
    validators = [getattr(note, "func", None) for note in field.metadata]
    for parse, shorten in ((parse_count, terminal.count), (parse_size, terminal.size)):
        if parse in validators and parse(shorten(value)) == value:  # Shortening may round.
            return f"`{shorten(value).replace(' ', '')}`"
    return f"`{as_yaml(value)}`"


def as_yaml(value: object) -> str:
    """Spell a value on one line, as a user would write it."""
    if isinstance(value, float) and value and not 0.01 <= value < 100_000:
        return np.format_float_scientific(value, trim="-", exp_digits=1).replace("+", "")
    text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf)
    return text.removesuffix("...\n").strip()


if __name__ == "__main__":
    for path, content in current_files().items():
        (ROOT / path).write_text(content, "utf-8")

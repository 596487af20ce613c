"""The arguments that several commands share, and how a result is printed."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from sgt_ray.errors import SgtError
from sgt_ray.terminal import printable

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
OutputFolder = Annotated[
    str, typer.Argument(metavar="OUTPUT", help="A build's output: path or URL.")
]
ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A checkpoint, a run's output, a transformers folder or a Hub id."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override a key. May be repeated."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Address = Annotated[
    str | None, typer.Option(metavar="RAY", help="Join this Ray cluster: auto, or HOST:PORT.")
]
Cpus = Annotated[int | None, typer.Option(min=1, help="Use this many CPUs. [default: all]")]
Dashboard = Annotated[
    bool, typer.Option("--dashboard", help="Serve Ray's dashboard in local mode.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace another recipe's build there.")
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Ray's own logs.")]


def count(written: str) -> int:
    from sgt_ray.config import parse_count

    return parse_count(written.replace(",", ""))  # As we print positions.


def size(written: str) -> int:
    from sgt_ray.config import parse_size

    return parse_size(written)


def encoding_name(name: str) -> str:
    from sgt_ray.config import known_encoding

    return known_encoding(name)


def refuse_flags(flags: dict[str, object], what: str) -> None:
    """Refuse each of these flags that was given, as it does not go with `what`."""
    for flag, value in flags.items():
        if value is not None:
            raise SgtError(f"{flag} does not go with {what}.")


def print_result(as_json: bool, data: Any, text: str) -> None:
    print(json.dumps(data, indent=1) if as_json else printable(text))

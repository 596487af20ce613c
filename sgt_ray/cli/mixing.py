"""The command that finds a recipe's weights."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sgt_ray.cli.options import (
    Address,
    AsJson,
    Cpus,
    Dashboard,
    Overrides,
    RecipeFile,
    Verbose,
    print_result,
)
from sgt_ray.training import require


def mix(
    recipe: RecipeFile,
    to: Annotated[str, typer.Option(metavar="DIR", help="A folder or an s3:// URL.")],
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="PROXY", help="The trials' training config. [default: one that suits]"
        ),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, max=9999, help="[default: 24, or 4 for each source]")
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="NAME[=WEIGHT]",
            help="A source or a file of held-out text to do well on. May be repeated. "
            "[default: every source]",
        ),
    ] = None,
    overrides: Overrides = None,
    address: Address = None,
    cpus: Cpus = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another search.")] = False,
    dashboard: Dashboard = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Find a recipe's weights by training tiny models. Run it again to resume."""
    from sgt_ray.recipe import Recipe

    require("torch", "safetensors", "tensorboard")
    loaded = Recipe.load(recipe, overrides or ())

    from sgt_ray.mixing.step import mix

    found = mix(
        loaded,
        to,
        config=config,
        trials=trials,
        targets=targets or (),
        address=address,
        cpus=cpus,
        overwrite=overwrite,
        dashboard=dashboard,
        verbose=verbose,
    )
    print_result(as_json, asdict(found) | {"verdict": found.change.verdict}, str(found))

"""The commands that take a recipe to blocks, or to text."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from sgt_ray.cli.options import (
    Address,
    AsJson,
    Cpus,
    Dashboard,
    Overrides,
    Overwrite,
    RecipeFile,
    Verbose,
    count,
    print_result,
)
from sgt_ray.errors import SgtError
from sgt_ray.terminal import printable


def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("sgt-demo"),
) -> None:
    """Write sample shards and a recipe, and build them."""
    from sgt_ray.demo import next_steps, write_demo

    build(write_demo(folder))
    print(printable(next_steps(folder)))


def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    params: Annotated[
        int | None, typer.Option(parser=count, metavar="N", help="The model's size, such as 2.5B.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a build in seconds, without running it."""
    from sgt_ray.recipe import Recipe

    loaded = Recipe.load(recipe, overrides or ())

    from sgt_ray.pipeline.estimate import estimate
    from sgt_ray.progress import Progress
    from sgt_ray.report.forecast import forecast

    result = estimate(loaded, params, Progress())
    print_result(as_json, asdict(result), forecast(result))
    if result.refusals:
        raise SgtError("\n".join(result.refusals))


def build(
    recipe: RecipeFile,
    overrides: Overrides = None,
    address: Address = None,
    cpus: Cpus = None,
    overwrite: Overwrite = False,
    dashboard: Dashboard = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Turn a recipe's sources into mixed, shuffled blocks. Run it again to resume."""
    from sgt_ray.recipe import Recipe

    loaded = Recipe.load(recipe, overrides or ())

    from sgt_ray.pipeline.build import build
    from sgt_ray.report.summary import summarize

    built = build(
        loaded,
        address=address,
        cpus=cpus,
        overwrite=overwrite,
        dashboard=dashboard,
        verbose=verbose,
    )
    counts = built.manifest.model_dump(include={"sources", "splits", "stages"})
    fields = {name: value for name, value in vars(built).items() if name != "manifest"}
    print_result(as_json, fields | counts, summarize(built))


def curate(
    recipe: RecipeFile,
    to: Annotated[str, typer.Option(metavar="DIR", help="A folder or an s3:// URL.")],
    format: Annotated[Literal["parquet", "jsonl"], typer.Option()] = "parquet",
    overrides: Overrides = None,
    address: Address = None,
    cpus: Cpus = None,
    overwrite: Overwrite = False,
    dashboard: Dashboard = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Write a recipe's documents as clean text, and list all that was dropped."""
    from sgt_ray.recipe import Recipe

    loaded = Recipe.load(recipe, overrides or ())

    from sgt_ray.curation.describe import summary
    from sgt_ray.curation.step import curate

    curated = curate(
        loaded,
        to,
        format=format,
        address=address,
        cpus=cpus,
        overwrite=overwrite,
        dashboard=dashboard,
        verbose=verbose,
    )
    fields = {name: value for name, value in vars(curated).items() if name != "record"}
    lines = [summary(curated.record, curated.output), *map("warning: {}".format, curated.warnings)]
    print_result(as_json, fields | curated.record.model_dump(include={"sources"}), "\n".join(lines))


def cache(
    recipe: RecipeFile,
    overrides: Overrides = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the token shards that no output uses.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a cache's size, and how much of it a recipe uses."""
    from sgt_ray.recipe import Recipe

    loaded = Recipe.load(recipe, overrides or ())

    from sgt_ray.curation.step import cache_keys
    from sgt_ray.pipeline.inputs import list_inputs
    from sgt_ray.pipeline.pruning import survey_cache
    from sgt_ray.progress import Progress
    from sgt_ray.report.cache_use import cache_outcome, cache_table

    note = Progress().note
    inputs = list_inputs(loaded, note)
    own = inputs.cache_keys | cache_keys(inputs)
    use = survey_cache(loaded, own, (lambda use: note(cache_table(use))) if prune else None)
    table = "" if prune else f"{cache_table(use)}\n"
    print_result(as_json, asdict(use), table + cache_outcome(use))

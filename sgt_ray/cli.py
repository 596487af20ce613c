"""The `sgt` command: arguments in, one library call, result out.

Each command imports what it needs, so that help and recipe errors do not wait for Ray or torch.
"""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.terminal import printable

app = typer.Typer(
    help="Tokenize, mix and globally shuffle pretraining data on Ray, then train on it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
OutputFolder = Annotated[
    str, typer.Argument(metavar="OUTPUT", help="A build's output: path or URL.")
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


def _result(as_json: bool, data: Any, text: str) -> None:
    print(json.dumps(data, indent=1) if as_json else printable(text))


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("sgt-demo"),
) -> None:
    """Write sample shards and a recipe, and build them."""
    from sgt_ray.demo import next_steps, write_demo

    build(write_demo(folder))
    print(printable(next_steps(folder)))


@app.command()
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
    counts = built.manifest.model_dump(include={"sources", "splits"})
    fields = {name: value for name, value in vars(built).items() if name != "manifest"}
    _result(as_json, fields | counts, summarize(built))


@app.command()
def verify(
    output: OutputFolder,
    sample: Annotated[
        int, typer.Option(min=0, metavar="N", help="Also compare N documents with their sources.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Check every file of an output. Exits with 1 if any is faulty."""
    from sgt_ray.blocks.verify import verify

    verdict = verify(output, sample, quiet=False)
    _result(as_json, vars(verdict) | {"ok": verdict.ok}, str(verdict))
    raise typer.Exit(0 if verdict.ok else 1)


@app.command()
def publish(
    output: OutputFolder,
    repo: Annotated[str, typer.Argument(help="OWNER/REPO or OWNER/REPO/FOLDER on the Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Create the repo as public.")] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Upload an output to a private dataset repo on the Hugging Face Hub, with a card."""
    from sgt_ray.pipeline.publish import publish

    published = publish(output, repo, public=public, overwrite=overwrite)
    _result(as_json, vars(published), str(published))


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks Japanese is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explaining_os_errors():
            app(arguments, prog_name="sgt")
    except SgtError as error:
        sys.exit(printable(f"error: {error}"))

"""The `sgt` command: arguments in, one library call, result out.

Each command imports what it needs, so that help and recipe errors do not wait for Ray or torch.
"""

import io
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sgt_ray.errors import SgtError, explaining_os_errors
from sgt_ray.terminal import printable
from sgt_ray.training import require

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
CheckpointFolder = Annotated[
    str,
    typer.Argument(
        metavar="CHECKPOINT", help="A checkpoint, or a run's output for its newest sound one."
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


def _count(written: str) -> int:
    from sgt_ray.config import parse_count

    return parse_count(written.replace(",", ""))  # As we print positions.


def _encoding(name: str) -> str:
    from sgt_ray.config import known_encoding

    return known_encoding(name)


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
def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    params: Annotated[
        int | None, typer.Option(parser=_count, metavar="N", help="The model's size, such as 2.5B.")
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
    _result(as_json, asdict(result), forecast(result))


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
def cache(
    recipe: RecipeFile,
    overrides: Overrides = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the token shards that it does not use.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the size of a recipe's cache, and how much of it the recipe uses."""
    from sgt_ray.recipe import Recipe

    loaded = Recipe.load(recipe, overrides or ())

    from sgt_ray.pipeline.pruning import survey_cache
    from sgt_ray.progress import Progress
    from sgt_ray.report.cache_use import cache_outcome, cache_table

    note = Progress().note
    use = survey_cache(loaded, note, (lambda use: note(cache_table(use))) if prune else None)
    table = "" if prune else f"{cache_table(use)}\n"
    _result(as_json, asdict(use), table + cache_outcome(use))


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
def show(
    output: Annotated[
        str | None, typer.Argument(metavar="[OUTPUT]", help="[default: the config's data]")
    ] = None,
    token: Annotated[
        int | None, typer.Option(parser=_count, metavar="N", help="A position, from 0.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="As training logs it, from 1.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="The training config, for --step.")] = None,
    overrides: Overrides = None,
    split: Annotated[str, typer.Option(help="train or val, for --token.")] = "train",
    as_json: AsJson = False,
) -> None:
    """Print the documents at a token or a training step, and where they came from."""
    from sgt_ray.blocks.reader import Blocks
    from sgt_ray.report.show import at_step, at_token
    from sgt_ray.training.config import TrainConfig

    if output and token is not None and step is None:
        passages = at_token(Blocks(output, split), token)
    elif config and step is not None and token is None:
        run = TrainConfig.load(config, overrides or ())
        passages = at_step(
            Blocks(output or run.data), step, run.seq_len, run.global_batch, run.seed
        )
    else:
        raise SgtError("Give OUTPUT --token N, or --step K --config CONFIG.")
    _result(as_json, [one.to_json() for one in passages], "\n".join(map(str, passages)))


@app.command()
def report(
    output: OutputFolder,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="Write it here instead.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write OUTPUT/report.html: mixture, shuffle, lengths, drops, samples and licences."""
    from sgt_ray.report.page import write_report

    page = write_report(output, to)
    _result(as_json, {"report": page}, page)


@app.command()
def export(
    output: OutputFolder,
    format: Annotated[Literal["megatron", "llmc"], typer.Option()],
    to: Annotated[str, typer.Option(metavar="DIR")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier one.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write the blocks as Megatron's .bin and .idx, or as llm.c's .bin."""
    from sgt_ray.blocks.export import export

    files = export(output, format, to, overwrite)
    _result(as_json, {"files": files}, "\n".join(files))


@app.command()
def publish(
    output: OutputFolder,
    repo: Annotated[str, typer.Argument(help="OWNER/REPO or OWNER/REPO/FOLDER on the Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Create the repo as public.")] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Upload an output to a private dataset repo on the Hugging Face Hub, with a card."""
    from sgt_ray.publish.upload import publish

    published = publish(output, repo, public=public, overwrite=overwrite)
    _result(as_json, vars(published), str(published))


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A YAML training config.")],
    overrides: Overrides = None,
    address: Address = None,
    cpus: Cpus = None,
    dashboard: Dashboard = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Pretrain or fine-tune with Ray Train. Run it again to resume."""
    from sgt_ray.cluster import Connection
    from sgt_ray.training.config import TrainConfig

    require("torch", "safetensors", "tensorboard")
    loaded = TrainConfig.load(config, overrides or ())

    from sgt_ray.training.ray_job import train_on_ray

    last = train_on_ray(loaded, Connection(address, cpus, dashboard, verbose))
    metrics = last.state.metrics | {"step": last.state.step}
    losses = [f"{name} {value:.4f}" for name, value in metrics.items() if "loss" in name]
    text = ", ".join([f"Step {last.state.step:,}", *losses]) + f"\nCheckpoint: {last.url}"
    _result(as_json, {"checkpoint": last.url, **metrics}, text)


@app.command()
def generate(
    checkpoint: CheckpointFolder,
    prompt: Annotated[str, typer.Option(help="The text to continue or to answer.")] = "",
    max_tokens: Annotated[int, typer.Option(min=1)] = 100,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. [default: 0.8, or 0 after sft]")
    ] = None,
    top_k: Annotated[int, typer.Option(min=1)] = 50,
    seed: Annotated[int, typer.Option(min=0, max=2**63)] = 0,
    as_json: AsJson = False,
) -> None:
    """Sample text from a checkpoint."""
    require("torch", "safetensors")
    from sgt_ray.training.inference.generate import TextModel

    model = TextModel(checkpoint)
    text, stopped = model.generate(prompt, max_tokens, temperature, top_k, seed)
    data = {"prompt": prompt, "text": text, "stopped_at_eos": stopped}
    _result(as_json, data, text if model.is_tuned else prompt + text)


@app.command("eval")
def evaluate(
    checkpoint: CheckpointFolder,
    questions: Annotated[str, typer.Argument(help="JSONL or CSV: question, choices, answer.")],
    answers: Annotated[
        Literal["text", "letter", "from0", "from1"] | None,
        typer.Option(help="How the file names the right choice, where that is ambiguous."),
    ] = None,
    encoding: Annotated[str, typer.Option(parser=_encoding, metavar="NAME")] = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Score a multiple-choice exam by the choices' log-likelihoods."""
    require("torch", "safetensors")
    from sgt_ray.training.inference.multiple_choice import read_exam, score

    exam = read_exam(questions, answers, encoding)

    from sgt_ray.training.inference.generate import TextModel

    result = score(exam, TextModel(checkpoint).log_likelihood)
    _result(as_json, vars(result), str(result))


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks Japanese is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explaining_os_errors():
            app(arguments, prog_name="sgt")
    except SgtError as error:
        sys.exit(printable(f"error: {error}"))

"""The commands that train a model, or use one."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sgt_ray.cli.options import (
    Address,
    AsJson,
    CheckpointFolder,
    Cpus,
    Dashboard,
    Overrides,
    Verbose,
    encoding_name,
    print_result,
)
from sgt_ray.training import require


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
    print_result(as_json, {"checkpoint": last.url, **metrics}, text)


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
    print_result(as_json, data, text if model.is_tuned else prompt + text)


def evaluate(
    checkpoint: CheckpointFolder,
    questions: Annotated[str, typer.Argument(help="JSONL or CSV: question, choices, answer.")],
    answers: Annotated[
        Literal["text", "letter", "from0", "from1"] | None,
        typer.Option(help="How the file names the right choice, where that is ambiguous."),
    ] = None,
    encoding: Annotated[str, typer.Option(parser=encoding_name, metavar="NAME")] = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Score a multiple-choice exam by the choices' log-likelihoods."""
    require("torch", "safetensors")
    from sgt_ray.training.inference.multiple_choice import read_exam, score

    exam = read_exam(questions, answers, encoding)

    from sgt_ray.training.inference.generate import TextModel

    result = score(exam, TextModel(checkpoint).log_likelihood)
    print_result(as_json, vars(result), str(result))

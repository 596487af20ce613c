"""The commands that train a model, or use one."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sgt_ray.cli.options import (
    Address,
    AsJson,
    CheckpointFolder,
    Cpus,
    Dashboard,
    Overrides,
    Verbose,
    count,
    encoding_name,
    print_result,
)
from sgt_ray.errors import SgtError
from sgt_ray.training import require

if TYPE_CHECKING:
    from sgt_ray.training.checkpoints.checkpoint import Checkpoint

System = Annotated[str | None, typer.Option(metavar="TEXT", help="A chat model's system prompt.")]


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

    last, (remarks, stopped_by) = train_on_ray(
        loaded, Connection(address, cpus, dashboard, verbose)
    )
    metrics = last.state.metrics | {"step": last.state.step}
    losses = [f"{name} {value:.4f}" for name, value in metrics.items() if "loss" in name]
    text = ", ".join([f"Step {last.state.step:,}", *losses]) + f"\nCheckpoint: {last.url}"
    stopped = {"stopped_by": stopped_by.name.lower() if stopped_by else None}
    _print_about(last, as_json, metrics | stopped, text, remarks)
    raise typer.Exit(stopped_by.exit_status if stopped_by else 0)


def _print_about(
    checkpoint: "Checkpoint", as_json: bool, data: dict[str, Any], text: str, remarks: list[str]
) -> None:
    state = checkpoint.state
    about = {"checkpoint": checkpoint.url, "step": state.step, "planned_steps": state.planned_steps}
    print_result(as_json, about | data | {"remarks": remarks}, "\n".join([text, *remarks]))


def generate(
    checkpoint: CheckpointFolder,
    prompt: Annotated[str, typer.Option(help="The text to continue or to answer.")] = "",
    system: System = None,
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
    from sgt_ray.training.inference.text_model import TextModel

    model = TextModel(checkpoint, system)
    text, stopped = model.generate(prompt, max_tokens, temperature, top_k, seed)
    data = {"prompt": prompt, "text": text, "stopped_at_eos": stopped}
    _print_about(
        model.checkpoint, as_json, data, text if model.is_tuned else prompt + text, model.remarks
    )


def evaluate(
    checkpoint: CheckpointFolder,
    data: Annotated[
        str,
        typer.Argument(
            metavar="OUTPUT|QUESTIONS",
            help="A build's output, or a file or folder of rows with question, choices and answer.",
        ),
    ],
    seq_len: Annotated[
        int | None, typer.Option(min=2, help="For an output. [default: as in training]")
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(parser=count, metavar="N", help="Read only the val split's first N tokens."),
    ] = None,
    system: System = None,
    answers: Annotated[
        Literal["text", "letter", "from0", "from1"] | None,
        typer.Option(help="How the file names the right choice, where that is ambiguous."),
    ] = None,
    encoding: Annotated[str, typer.Option(parser=encoding_name, metavar="NAME")] = "utf-8",
    columns: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="The columns of an exam's CSV that has no header."),
    ] = None,
    quotes: Annotated[
        Literal["true", "false"] | None, typer.Option(help="Whether quotes enclose a TSV's cells.")
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="What stands before a choice, with {question}."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on a val split or a multiple-choice exam."""
    require("torch", "safetensors")
    is_exam = _is_exam(data)
    of_exams = {"--answers": answers, "--system": system, "--columns": columns}
    of_exams |= {"--quotes": quotes, "--prompt": prompt}
    strays = {"--seq-len": seq_len, "--max-tokens": max_tokens} if is_exam else of_exams
    for flag, value in strays.items():
        if value is not None:
            raise SgtError(f"{flag} does not go with {'an exam' if is_exam else 'a val split'}.")
    from sgt_ray.training.inference.text_model import TextModel

    if is_exam:
        from sgt_ray.training.inference.exams import read_exam
        from sgt_ray.training.inference.multiple_choice import score

        if prompt is not None and "{question}" not in prompt:
            raise SgtError("--prompt must hold {question}.")
        names = columns and [name.strip() for name in columns.split(",")]
        prompt = prompt and prompt.replace("\\n", "\n")
        exam = read_exam(data, answers, prompt, encoding=encoding, quotes=quotes, columns=names)
        model = TextModel(checkpoint, system)
        result = score(exam.questions, model)
        unused = [f"The columns {exam.unused} are not used."] if exam.unused else []
        _print_about(
            model.checkpoint, as_json, result.to_json(), str(result), model.remarks + unused
        )
    else:
        from sgt_ray.blocks.reader import Blocks
        from sgt_ray.progress import Progress
        from sgt_ray.training.inference.bits_per_byte import measure

        blocks = Blocks(data, "val")
        model = TextModel(checkpoint)
        found = measure(model, blocks, seq_len, max_tokens or len(blocks), Progress())
        remarks = model.remarks + found.remarks
        _print_about(model.checkpoint, as_json, found.to_json(), str(found), remarks)


def _is_exam(data: str) -> bool:
    """A folder is one if it has files of rows, and is no build's output."""
    from sgt_ray.sources.choosing import CLAIM
    from sgt_ray.training.config import is_named_as_rows

    if not os.path.isdir(data):
        return os.path.isfile(data) or is_named_as_rows(data)
    names = os.listdir(data)
    return not {CLAIM, "manifest.json"} & set(names) and any(map(is_named_as_rows, names))

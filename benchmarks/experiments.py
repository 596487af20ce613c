"""What the benchmarks that train and compare models share."""

import gzip
import json
import random
import subprocess
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from measure import SGT

from sgt_ray.training import TrainConfig, train
from sgt_ray.training.hardware import use_cores

WEIGHTS = {"ja": 55, "en": 34, "code": 11}
LANGUAGES = list(WEIGHTS)
_HELD_OUT_DOCUMENTS, _HELD_OUT_BYTES = 60, 1200


def sgt(*arguments: object) -> Any:
    command = [*SGT, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def set_aside(corpus: Path, work: Path) -> Path:
    """Copy the corpus to `text`, less every 50th document. Gives a file of pieces of those.

    It has the same number of bytes in each language, so the figure for all is their mean.
    """
    rng, rows = random.Random(0), []
    for name in LANGUAGES:
        (work / "text" / name).mkdir(parents=True)
        texts = []
        for shard in sorted((corpus / name).glob("*.jsonl.gz")):
            lines = gzip.decompress(shard.read_bytes()).splitlines(keepends=True)
            texts += [json.loads(line)["text"].encode() for line in lines[::50]]
            del lines[::50]
            (work / "text" / name / shard.stem).write_bytes(b"".join(lines))
        long = [text for text in texts if len(text) > _HELD_OUT_BYTES]
        for text in rng.sample(long, min(_HELD_OUT_DOCUMENTS, len(long))):
            piece = text[rng.randrange(len(text) - _HELD_OUT_BYTES) :][:_HELD_OUT_BYTES]
            rows.append({"source": name, "text": piece.decode(errors="ignore")})
    (path := work / "held-out.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def write_yaml(path: Path, settings: Mapping[str, object]) -> Path:
    path.write_text(json.dumps(settings))
    return path


def _train(settings: Mapping[str, object]) -> None:
    use_cores(1)
    train(TrainConfig.model_validate(settings), quiet=True)


def train_seeds(
    outputs: Iterable[Path], seeds: int, settings: Mapping[str, object]
) -> dict[Path, list[str]]:
    """Train on each build with so many seeds, one run on each core. Gives the runs by build."""
    runs = {data: [f"{data}-run-{seed}" for seed in range(seeds)] for data in outputs}
    configs = [
        {**settings, "data": data, "output": run, "seed": seed, "device": "cpu"}
        for data, own in runs.items()
        for seed, run in enumerate(own)
    ]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        list(pool.map(_train, configs))
    return runs


def show_comparison(runs: Iterable[str], held_out: Path) -> None:
    page = held_out.with_name("comparison.html")
    subprocess.run([*SGT, "compare", *runs, "--on", held_out, "--to", page], check=True)

"""Muon against AdamW on real text, each at its best of three learning rates."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

from experiments import WEIGHTS, sgt, write_yaml

from sgt_ray.training import TrainConfig, train

_VOCAB_SIZE = "4K"  # Small, so that most of the weights are in the layers, where the two differ.
_MODEL = {"layers": 4, "width": 128, "heads": 4}
_BATCH = {"seq_len": 128, "global_batch": 16, "micro_batch": 16}


def validation_losses(
    work: Path, steps: int, optimizer: str, rate: float, seed: int
) -> list[float]:
    """After each quarter of the run."""
    reports: list[dict[str, float]] = []
    settings = {"optimizer": optimizer, "learning_rate": rate, "seed": seed, "steps": steps}
    settings |= {"data": work / "blocks", "output": work / f"{optimizer}-{rate}-{seed}"}
    settings |= {"model": _MODEL, "validate_every": steps // 4, **_BATCH}
    train(TrainConfig.model_validate(settings), report=reports.append, quiet=True)
    losses = [report["val_loss"] for report in reports if "val_loss" in report]
    print(f"{optimizer} at {rate:g}, seed {seed}:", *(f"{one:.3f}" for one in losses), flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="with the folders ja, en and code")
    parser.add_argument("--rates", type=float, nargs=3, default=[1e-3, 3e-3, 1e-2])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3, help="for the best rate")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as root:
        work, size = Path(root), {"total_tokens": "10M", "validation_tokens": "50k"}
        corpus = options.corpus.resolve()
        sources = {name: {"path": f"{corpus}/{name}", "weight": w} for name, w in WEIGHTS.items()}
        recipe = write_yaml(work / "recipe.yaml", {"output": "blocks", "sources": sources, **size})
        sgt("tokenizer", "train", recipe, "--vocab-size", _VOCAB_SIZE, "--to", work / "trained")
        sgt("build", recipe, "--set", "tokenizer=trained")
        for optimizer in ("adamw", "muon"):
            run = partial(validation_losses, work, options.steps, optimizer)
            last = {rate: run(rate, 0)[-1] for rate in options.rates}
            best = min(last, key=last.__getitem__)
            losses = [last[best], *(run(best, seed)[-1] for seed in range(1, options.seeds))]
            spread = f" ± {stdev(losses):.3f}" if len(losses) > 1 else ""
            print(f"{optimizer} is best at {best:g}: {fmean(losses):.3f}{spread}", flush=True)


if __name__ == "__main__":
    main()

"""How well the mixing law ranks real runs: RegMix's, on 17 sources of the Pile."""

import argparse
from pathlib import Path

import numpy as np

from sgt_ray.mixing.law import fit, rank_correlation


def table(path: Path) -> np.ndarray:
    return np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the CSV files of RegMix's data folder")
    parser.add_argument("--runs", type=int, nargs="+", default=[24, 64, 128])
    options = parser.parse_args()
    weights, losses, test_weights, test_losses = (
        table(options.folder / f"{split}_{kind}_1m.csv")
        for split in ("train", "test")
        for kind in ("mixture", "pile_loss")
    )
    for runs in options.runs:
        predicted = fit(weights[:runs], losses[:runs]).predict(test_weights)
        correlation = rank_correlation(predicted.mean(1), test_losses.mean(1))
        print(f"Fitted on the first {runs}: {correlation:.3f} on {len(predicted)} test mixtures")


if __name__ == "__main__":
    main()

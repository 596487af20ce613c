"""Trains a tokenizer on the corpus, then times cold builds with it and others against GPT-2."""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from measure import SGT, measure, write_recipe

from sgt_ray import terminal
from sgt_ray.tokenizer import Encoder, fetch_tokenizer

PATTERNS = {
    "Qwen2's pattern": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "Llama 3's pattern": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


def train(corpus: Path, work: Path, weights: list[str], sample: str) -> Path:
    command = [*SGT, "tokenizer", "train", write_recipe(corpus, work), "--vocab-size", "50K"]
    overrides = [f"--set=sources.{weight.replace('=', '.weight=')}" for weight in weights]
    run = measure([*command, "--to", work / "trained", "--sample", sample, *overrides])
    print(f"{run.stdout}\nTrained in {run.seconds:.0f} s, peak {run.peak_bytes / 2**30:.2f} GiB\n")
    return work / "trained"


def with_pattern(trained: Path, pattern: str, target: Path) -> Path:
    """The trained vocabulary behind another split. Qwen2 also normalises its text."""
    spec = json.loads((trained / "tokenizer.json").read_bytes())
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern
    spec["normalizer"] = None if "{1,3}" in pattern else {"type": "NFC"}
    target.write_text(json.dumps(spec))
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("tokenizers", nargs="*", default=["HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--weights", nargs="*", default=[], metavar="FOLDER=WEIGHT")
    parser.add_argument("--sample", default="100MB")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        trained = train(options.corpus, root, options.weights, options.sample)
        names = {name: name for name in ["gpt2", *options.tokenizers]} | {"trained": str(trained)}
        for number, (label, pattern) in enumerate(PATTERNS.items()):
            names[label] = str(with_pattern(trained, pattern, root / f"{number}.json"))
        libraries = {label: Encoder(fetch_tokenizer(name)).library for label, name in names.items()}

        seconds, tokens = defaultdict(list), {}
        for _ in range(options.runs):
            for label, name in names.items():
                with tempfile.TemporaryDirectory(dir=root) as work:
                    recipe = write_recipe(options.corpus, Path(work), tokenizer=name)
                    run = measure([*SGT, "build", recipe, "--json"])
                seconds[label].append(run.seconds)
                tokens[label] = json.loads(run.stdout)["splits"]["train"]["tokens"]
    rows = [
        [
            *(label, libraries[label], f"{tokens[label]:,}", f"{median(some):.1f}"),
            f"{median(some) / median(seconds['gpt2']):.2f}",
        ]
        for label, some in seconds.items()
    ]
    print(terminal.table(["", "library", "tokens", "median s", "x GPT-2's time"], rows, labels=2))


if __name__ == "__main__":
    main()

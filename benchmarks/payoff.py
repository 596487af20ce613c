"""What a trained tokenizer buys, and what cleaning does, for the same compute."""

import argparse
from itertools import chain, product
from pathlib import Path

import numpy as np
from experiments import WEIGHTS, set_aside, sgt, show_comparison, train_seeds, write_yaml

from sgt_ray import Blocks
from sgt_ray.tokenizer import Encoder
from sgt_ray.training.inference.held_out import HeldOut

_VOCAB_SIZE = 50_257  # GPT-2's, so that all the models have the same shape.
_FAMILIAR, _STEP_TOKENS = 10, 8 * 128
_RUN = {"model": {"layers": 2, "width": 64, "heads": 2}, "seq_len": 128, "global_batch": 8}
_RUN |= {"learning_rate": 5e-3}


def write_recipe(work: Path, tokenizer: str, cleans: bool) -> Path:
    sources: dict[str, dict[str, object]] = {}
    for source, weight in WEIGHTS.items():
        sources[source] = {"path": f"text/{source}", "weight": weight}
        if cleans:
            language = {} if source == "code" else {"language": source}
            sources[source]["filters"] = {"quality": source, "mask_pii": True, **language}
    name = f"{tokenizer}-{'cleaned' if cleans else 'raw'}"
    recipe = {"output": name, "tokenizer": tokenizer, "total_tokens": "10M", "sources": sources}
    return write_yaml(work / f"{name}.yaml", recipe | {"near_duplicates": cleans})


def show_familiarity(output: Path, held_out: Path, tokens: int) -> None:
    """How much of the test a run of so many tokens can know, by merely counting them."""
    blocks = Blocks(output)
    encoder, counts = (
        Encoder(blocks.tokenizer()),
        np.bincount(blocks[:tokens], minlength=_VOCAB_SIZE),
    )
    chances = (counts + 0.5) / (counts + 0.5).sum()
    for source in WEIGHTS:
        texts = [
            one.text for one in HeldOut.of_file(str(held_out)).documents if one.source == source
        ]
        ids, size = encoder.encode(texts)[0], len("".join(texts).encode())
        print(
            f"{output.name}, {source}: {size / len(ids):.2f} bytes a token, "
            f"{(counts[ids] < _FAMILIAR).mean():.0%} seen under {_FAMILIAR} times, "
            f"{-np.log2(chances[ids]).sum() / size:.3f} bits per byte by counts alone"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="with the folders ja, en and code")
    parser.add_argument("work", type=Path, help="a new folder, or that of a run to resume")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if not (work := options.work.resolve()).exists():
        set_aside(options.corpus, work)
        raw = write_recipe(work, "gpt2", False)
        sgt("tokenizer", "train", raw, "--vocab-size", _VOCAB_SIZE, "--to", work / "trained")

    recipes = [write_recipe(work, *both) for both in product(["gpt2", "trained"], [False, True])]
    outputs = [Path(sgt("build", recipe)["output"]) for recipe in recipes]
    for output in outputs:
        show_familiarity(output, work / "held-out.jsonl", options.steps * _STEP_TOKENS)
    runs = train_seeds(outputs, options.seeds, _RUN | {"steps": options.steps})
    show_comparison(chain(*runs.values()), work / "held-out.jsonl")


if __name__ == "__main__":
    main()

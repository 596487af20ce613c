"""What a trained tokenizer buys, and what cleaning does, for the same compute."""

import argparse
import json
from collections import Counter
from itertools import chain, pairwise, product, starmap
from pathlib import Path
from statistics import fmean

import numpy as np
from experiments import WEIGHTS, set_aside, sgt, show_comparison, train_seeds, write_yaml

from sgt_ray import Blocks
from sgt_ray.tokenizer import Encoder
from sgt_ray.training.inference.held_out import HeldOut

_VOCAB_SIZE = 50_257  # GPT-2's, so that all the models have the same shape.
_STEP_TOKENS = 8 * 128
_RUN = {"model": {"layers": 2, "width": 64, "heads": 2}, "seq_len": 128, "global_batch": 8}
_RUN |= {"learning_rate": 5e-3}


def write_recipe(work: Path, tokenizer: str, cleans: bool, only: str | None = None) -> Path:
    sources: dict[str, dict[str, object]] = {}
    for source, weight in ({only: 1} if only else WEIGHTS).items():
        sources[source] = {"path": f"text/{source}", "weight": weight}
        if cleans:
            language = {} if source == "code" else {"language": source}
            sources[source]["filters"] = {"quality": source, "mask_pii": True, **language}
    name = f"{tokenizer}-{only or ('cleaned' if cleans else 'raw')}"
    recipe = {"output": name, "tokenizer": tokenizer, "total_tokens": "10M", "sources": sources}
    return write_yaml(work / f"{name}.yaml", recipe | {"near_duplicates": cleans})


def show_counting_models(output: Path, held_out: Path, tokens: int) -> None:
    """What a run's tokens teach a model that only counts them: singly, and then in pairs."""
    blocks = Blocks(output)
    seen, encoder = blocks[:tokens].tolist(), Encoder(blocks.tokenizer())
    singles, pairs = Counter(seen), Counter(pairwise(seen))
    followers = Counter(first for first, _ in pairs)

    def alone(token: int) -> float:
        return (singles[token] + 0.5) / (tokens + 0.5 * _VOCAB_SIZE)

    def after(first: int, token: int) -> float:  # Witten and Bell's smoothing.
        unseen = followers[first] or 1
        return (pairs[first, token] + unseen * alone(token)) / (singles[first] + unseen)

    documents = HeldOut.of_file(str(held_out)).documents
    for source in dict.fromkeys(one.source for one in documents):
        text = "".join(one.text for one in documents if one.source == source)
        ids, size = encoder.ids(text), len(text.encode())
        chances = list(map(alone, ids)), list(starmap(after, pairwise(ids)))
        bits = [-np.log2(own).sum() / size for own in chances]
        print(
            f"{output.name}, {source}: {fmean(one in pairs for one in pairwise(ids)):.0%} of its "
            f"pairs were seen. Bits per byte: {bits[0]:.3f} by tokens, {bits[1]:.3f} by pairs"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="with the folders ja, en and code")
    parser.add_argument("work", type=Path, help="a new folder, or that of a run to resume")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=WEIGHTS, help="train on this source alone, uncleaned")
    options = parser.parse_args()
    if not (work := options.work.resolve()).exists():
        set_aside(options.corpus, work)
        raw = write_recipe(work, "gpt2", False)
        sgt("tokenizer", "train", raw, "--vocab-size", _VOCAB_SIZE, "--to", work / "trained")

    held_out = work / "held-out.jsonl"
    if options.only:
        rows = [row for row in held_out.open() if json.loads(row)["source"] == options.only]
        (held_out := work / f"held-out-{options.only}.jsonl").write_text("".join(rows))
    variants = product(["gpt2", "trained"], [False] if options.only else [False, True])
    recipes = [write_recipe(work, *variant, options.only) for variant in variants]
    outputs = [Path(sgt("build", recipe)["output"]) for recipe in recipes]
    for output in outputs:
        show_counting_models(output, held_out, options.steps * _STEP_TOKENS)
    runs = train_seeds(outputs, options.seeds, _RUN | {"steps": options.steps})
    show_comparison(chain(*runs.values()), held_out)


if __name__ == "__main__":
    main()

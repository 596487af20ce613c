"""What dedup and the built-in filters add to a cold build."""

import argparse
import json
import random
import string
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from build_speed import repeat_corpus
from measure import SGT, measure, write_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        corpus, rng = (
            repeat_corpus(options.corpus, options.times, Path(root, "corpus")),
            random.Random(0),
        )
        letters = [string.ascii_lowercase, list(map(chr, range(0x3041, 0x3094)))]
        words = Path(root, "words.txt")
        words.write_text(
            "\n".join("".join(rng.choices(letters[i % 2], k=7)) for i in range(2000)), "utf-8"
        )
        # Limits that drop next to nothing, so that no less is tokenized.
        limits = {"min_characters": 1, "max_characters": "1B", "min_sentence_share": 1e-9}
        filters = json.dumps(limits | {"blocklist": str(words)})
        names = [folder.name for folder in corpus.iterdir() if folder.is_dir()] or [corpus.name]
        variants = {
            "plain": [],
            "dedup": ["--set=dedup=true"],
            "filters": [f"--set=sources.{name}.filters={filters}" for name in names],
        }
        for _ in range(options.runs):
            for name, overrides in variants.items():
                with tempfile.TemporaryDirectory(dir=root) as work:
                    run = measure(
                        [*SGT, "build", write_recipe(corpus, Path(work)), "--json", *overrides]
                    )
                seconds[name].append(run.seconds)
                tokens = json.loads(run.stdout)["splits"]["train"]["tokens"]
                print(f"{name}: {run.seconds:.1f} s, {tokens:,} tokens", flush=True)
    for name in ("dedup", "filters"):
        print(f"{name} adds {median(seconds[name]) / median(seconds['plain']) - 1:.1%}")


if __name__ == "__main__":
    main()

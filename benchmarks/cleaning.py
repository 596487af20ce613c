"""What dedup, `decontaminate` and the built-in filters add to a cold build."""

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


def variants(corpus: Path, words: Path, exams: list[Path]) -> dict[str, list[str]]:
    """By name, the overrides. Folders named `en`, `ja` and `code` get those quality presets."""
    rng, letters = random.Random(0), [string.ascii_lowercase, list(map(chr, range(0x3041, 0x3094)))]
    words.write_text("\n".join("".join(rng.choices(letters[i % 2], k=7)) for i in range(2000)))
    # Limits that drop next to nothing, so that no less is tokenized.
    limits = {"min_characters": 1, "max_characters": "1B", "min_sentence_share": 1e-9}
    names = [folder.name for folder in corpus.iterdir() if folder.is_dir()] or [corpus.name]

    def setting(name: str, filters: dict[str, object]) -> str:
        return f"--set=sources.{name}.filters={json.dumps(filters)}"

    def rules(name: str) -> dict[str, object]:
        preset = name if name in ("ja", "code") else "en"
        return {"language": "ja" if name == "ja" else "en", "quality": preset, "mask_pii": True}

    return {
        "plain": [],
        "dedup": ["--set=dedup=true"],
        "near_duplicates": ["--set=near_duplicates=true"],
        "decontaminate": [f"--set=decontaminate={json.dumps([str(e.resolve()) for e in exams])}"],
        "lengths and blocklist": [setting(n, {**limits, "blocklist": str(words)}) for n in names],
        "language, quality and mask_pii": [setting(name, rules(name)) for name in names],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--exams", nargs="+", type=Path, default=[], help="for `decontaminate`")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as dedup")
    options = parser.parse_args()

    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        corpus = repeat_corpus(options.corpus, options.times, Path(root, "corpus"))
        every = variants(corpus, Path(root, "words.txt"), options.exams)
        names = options.only or [n for n in every if options.exams or n != "decontaminate"]
        for _ in range(options.runs):
            for name in dict.fromkeys(["plain", *names]):
                with tempfile.TemporaryDirectory(dir=root) as work:
                    recipe = write_recipe(corpus, Path(work))
                    run = measure([*SGT, "build", recipe, "--json", *every[name]])
                seconds[name].append(run.seconds)
                tokens = json.loads(run.stdout)["splits"]["train"]["tokens"]
                print(f"{name}: {run.seconds:.1f} s, {run.peak_bytes >> 20} MiB, {tokens:,} tokens")
    for name, some in seconds.items():
        print(f"{name}: {median(some):.1f} s, {median(some) / median(seconds['plain']):.2f}x")


if __name__ == "__main__":
    main()

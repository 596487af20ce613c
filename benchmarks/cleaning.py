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
from isal import igzip
from measure import SGT, measure, write_recipe
from peers import shards_of

FULL, ONE_FILE = "full recipe", "one gz file"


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

    each = {
        "plain": [],
        "dedup": ["--set=dedup=true"],
        "near_duplicates": ["--set=near_duplicates=true"],
        "decontaminate": [f"--set=decontaminate={json.dumps([str(e.resolve()) for e in exams])}"],
        "lengths and blocklist": [setting(n, {**limits, "blocklist": str(words)}) for n in names],
        "language, quality and mask_pii": [setting(name, rules(name)) for name in names],
    }
    parts = "near_duplicates", "decontaminate", "language, quality and mask_pii"
    return each | {FULL: [override for part in parts for override in each[part]]}


def as_one_file(corpus: Path, folder: Path) -> Path:
    """All the shards' rows, in one gz file of one member."""
    folder.mkdir(exist_ok=True)
    with igzip.open(folder / "all.jsonl.gz", "wb", compresslevel=2) as whole:
        whole.writelines(igzip.decompress(shard.read_bytes()) for shard in shards_of(corpus))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--exams", nargs="+", type=Path, default=[], help="for `decontaminate`")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as dedup")
    parser.add_argument(
        "--datatrove-python", help="one that has datatrove, to time its full recipe"
    )
    parser.add_argument("--language-model", help="for that: fastText's lid.176.ftz")
    options = parser.parse_args()

    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        corpus = repeat_corpus(options.corpus, options.times, Path(root, "corpus"))
        every = variants(corpus, Path(root, "words.txt"), options.exams)
        every[ONE_FILE] = []
        names = options.only or [n for n in every if options.exams or n != "decontaminate"]
        inputs = {ONE_FILE: as_one_file(corpus, Path(root, "one"))} if ONE_FILE in names else {}
        for _ in range(options.runs):
            for name in dict.fromkeys(["plain", *names]):
                with tempfile.TemporaryDirectory(dir=root) as work:
                    recipe = write_recipe(inputs.get(name, corpus), Path(work))
                    run = measure([*SGT, "build", recipe, "--json", *every[name]])
                seconds[name].append(run.seconds)
                built = json.loads(run.stdout)
                steps = ", ".join(f"{step} {time:.1f}" for step, time in built["seconds"].items())
                print(
                    f"{name}: {run.seconds:.1f} s ({steps}), {run.peak_bytes >> 20} MiB, "
                    f"{built['splits']['train']['tokens']:,} tokens"
                )
        if options.datatrove_python:
            script = Path(__file__).with_name("their_recipe.py")
            given = corpus, Path(root, "theirs"), options.language_model, *options.exams
            run = measure([options.datatrove_python, script, *given])
            seconds["datatrove"].append(run.seconds)
            print(f"datatrove: {run.peak_bytes >> 20} MiB, {int(run.stdout.split()[-1]):,} tokens")
    for name, some in seconds.items():
        ratios = [own / plain for own, plain in zip(some, seconds["plain"], strict=False)]
        print(f"{name}: {median(some):.1f} s, {median(ratios):.2f}x the plain build of its round")


if __name__ == "__main__":
    main()

"""Whether `sgt mix` drops a source of shuffled characters, and its weights suit a larger model."""

import argparse
import json
import random
import time
from itertools import chain
from pathlib import Path

from experiments import LANGUAGES, set_aside, sgt, show_comparison, train_seeds, write_yaml

_NOISE_DOCUMENTS, _TOKENS = 2000, "10M"
_LARGER = {"model": {"layers": 4, "width": 128, "heads": 4}, "seq_len": 128, "global_batch": 4}
_LARGER |= {"optimizer": "muon", "learning_rate": 5e-3}


def write_noise(work: Path) -> None:
    """Documents of every language, each with its characters in a random order."""
    rng, rows = random.Random(0), []
    for name in LANGUAGES:
        lines = min((work / "text" / name).iterdir()).read_bytes().splitlines()
        for line in rng.choices(lines, k=_NOISE_DOCUMENTS):
            text = json.loads(line)["text"][:4000]
            rows.append(json.dumps({"text": "".join(rng.sample(text, len(text)))}))
    (work / "text/noise").mkdir()
    (work / "text/noise/noise.jsonl").write_text("\n".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="with the folders ja, en and code")
    parser.add_argument("work", type=Path, help="a new folder, or that of a run to resume")
    parser.add_argument("--steps", type=int, default=400, help="of the larger model")
    parser.add_argument("--seeds", type=int, default=3, help="0 ends after the search")
    options = parser.parse_args()
    work = options.work.resolve()
    if not work.exists():
        set_aside(options.corpus, work)
        write_noise(work)

    sources = {name: {"path": f"text/{name}", "weight": 1} for name in (*LANGUAGES, "noise")}
    settings = {"output": "equal", "total_tokens": _TOKENS, "sources": sources}
    recipe, started = write_yaml(work / "equal.yaml", settings), time.monotonic()
    found = sgt("mix", recipe, "--to", work / "mix", *(f"--target={one}" for one in LANGUAGES))
    print(
        f"{time.monotonic() - started:.0f} s for {len(found['trials'])} trials of {found['proxy']}"
    )
    for key in ("weights", "rank_correlation", "change"):
        print(f"{key}: {found[key]}", flush=True)

    if options.seeds:
        outputs = [Path(sgt("build", one)["output"]) for one in (recipe, work / "mix/recipe.yaml")]
        runs = train_seeds(outputs, options.seeds, _LARGER | {"steps": options.steps})
        show_comparison(chain(*runs.values()), work / "held-out.jsonl")


if __name__ == "__main__":
    main()

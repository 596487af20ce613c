"""Whether a trained tokenizer and cleaning give a better model for the same compute."""

import argparse
import gzip
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from measure import SGT

from sgt_ray.training import TrainConfig, train

_WEIGHTS = {"ja": 55, "en": 34, "code": 11}
_VOCAB_SIZE = 50_257  # GPT-2's, so that both models have the same shape.
_MODEL = {"layers": 2, "width": 64, "heads": 2}
_BATCH = {"seq_len": 128, "global_batch": 8, "micro_batch": 8}


def sgt(*arguments: object) -> Any:
    command = [*SGT, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def set_aside(corpus: Path, work: Path) -> None:
    """Every 50th document goes to `held-out`, where neither recipe nor tokenizer sees it."""
    for shard in (shard for name in _WEIGHTS for shard in (corpus / name).glob("*.jsonl.gz")):
        lines = gzip.decompress(shard.read_bytes()).splitlines(keepends=True)
        held_out = lines[::50]
        del lines[::50]
        for folder, some in {"text": lines, "held-out": held_out}.items():
            path = work / folder / shard.parent.name / shard.stem
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"".join(some))


def write_recipe(work: Path, name: str, text: str, cleans: bool, **settings: object) -> Path:
    sources: dict[str, dict[str, object]] = {}
    for source, weight in _WEIGHTS.items():
        sources[source] = {"path": f"{text}/{source}", "weight": weight}
        if cleans:
            language = {} if source == "code" else {"language": source}
            sources[source]["filters"] = {"quality": source, "mask_pii": True, **language}
    recipe = {"output": name, "sources": sources, "near_duplicates": cleans} | settings
    (path := work / f"{name}.yaml").write_text(json.dumps(recipe))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="with the folders ja, en and code")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as root:
        set_aside(options.corpus, work := Path(root))
        held_out = {"total_tokens": 1000, "validation_tokens": "100k", "block_tokens": "1M"}
        held_out["allow"] = "missed_shares"  # Only its val split is used.
        sgt("build", write_recipe(work, "exam", "held-out", False, **held_out))
        size = {"total_tokens": "10M", "block_tokens": "10M"}
        plain = write_recipe(work, "plain", "text", False, **size)
        cleaned = write_recipe(work, "cleaned", "text", True, **size)
        sgt("tokenizer", "train", cleaned, "--vocab-size", _VOCAB_SIZE, "--to", work / "trained")
        sgt("build", plain)
        sgt("build", cleaned, "--set", "tokenizer=trained")

        for name in ("plain", "cleaned"):
            results = []
            for seed in range(options.seeds):
                run = work / f"{name}-{seed}"
                settings = _BATCH | {"steps": options.steps, "seed": seed}
                places = {"data": work / name, "output": run, "learning_rate": 5e-3}
                train(TrainConfig.model_validate(settings | places | {"model": _MODEL}), quiet=True)
                found = sgt("eval", run, work / "exam")
                results.append(found["sources"] | {"all": found})
            for source in results[0]:
                bits = [result[source]["bits_per_byte"] for result in results]
                spread = f" ± {stdev(bits):.3f}" if len(bits) > 1 else ""
                size_kb = results[0][source]["bytes"] / 1000
                print(f"{name}, {source} ({size_kb:.0f} kB): {fmean(bits):.3f}{spread}", flush=True)


if __name__ == "__main__":
    main()

"""`quality: en` beside datatrove's Gopher filters on one core, and what `quality: ja` keeps."""

import argparse
import gzip
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from measure import measure
from peers import shards_of

from sgt_ray.cleaning.language import language_of
from sgt_ray.cleaning.quality import broken_rules
from sgt_ray.documents import batches


def texts_in(folder: Path) -> list[str]:
    return [json.loads(line)["text"] for shard in shards_of(folder) for line in gzip.open(shard)]


def verdicts(texts: list[str], preset: str) -> list[str | None]:
    some = batches(texts, text_of=str)
    return [rule for batch in some for rule in broken_rules(batch, {"preset": preset})]


def english(texts: list[str], python: str) -> None:
    started = time.process_time()
    ours = verdicts(texts, "en")
    seconds = time.process_time() - started
    print(f"quality: en keeps {ours.count(None):,} of {len(texts):,} texts, in {seconds:.1f} s")
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(texts, file)
        file.flush()
        for words in ("spacy", "spaces"):
            run = measure([python, Path(__file__).with_name("gopher.py"), file.name, words])
            taken, theirs = json.loads(run.stdout)
            pairs = list(zip(ours, theirs, strict=True))
            print(
                f"datatrove, words by {words}: keeps {theirs.count(None):,}, in {taken:.1f} s, "
                f"{taken / seconds:.1f}x our time\n"
                f"  only it drops {Counter(b for a, b in pairs if b and not a).most_common()}\n"
                f"  only we drop {Counter(a for a, b in pairs if a and not b).most_common()}"
            )


def japanese(texts: list[str]) -> None:
    long = [text for text in texts if len(text) > 800]
    judged = zip(long, verdicts(long, "ja"), strict=True)
    counts = Counter(rule if language_of(text) == "ja" else "language" for text, rule in judged)
    kept = counts.pop(None) / len(long)
    print(f"ja keeps {kept:.1%} of {len(long):,} long texts, and drops {counts.most_common()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="with the folders en and ja")
    parser.add_argument("--datatrove-python", default=sys.executable, help="one that has datatrove")
    options = parser.parse_args()
    japanese(texts_in(options.corpus / "ja"))
    english(texts_in(options.corpus / "en"), options.datatrove_python)

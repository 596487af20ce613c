"""Plants altered copies, or exams' items, in the corpus, and counts what a build finds."""

import argparse
import gzip
import json
import random
import re
import shutil
import tempfile
import textwrap
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow.parquet as pq
from measure import SGT, measure, write_recipe
from peers import shards_of

_PLANTED, _LEAST_CHARACTERS, _FRAME = 1000, 1500, 60
_WIDE = {code: code + 0xFEE0 for code in range(0x21, 0x7F)} | {0x20: 0x3000}
_NARROW_KANA = {ord(unicodedata.normalize("NFKC", chr(c))): c for c in range(0xFF61, 0xFFA0)}
ALTERATIONS: list[Callable[[str], str]] = [
    str,
    str.upper,
    lambda text: re.sub(r"\s", "", text).lower(),
    lambda text: "\r\n  ".join(textwrap.wrap(text, 11)),
    lambda text: text.translate(_WIDE),
    lambda text: unicodedata.normalize("NFKD", text).translate(_NARROW_KANA),
]
Place = tuple[str, int]


def read(corpus: Path) -> dict[str, list[str]]:
    texts: dict[str, list[str]] = {}
    for shard in shards_of(corpus):
        texts.setdefault(shard.parent.name, []).extend(_texts_in(shard))
    return texts


def _texts_in(shard: Path) -> list[str]:
    with gzip.open(shard) as lines:
        return [json.loads(line)["text"] for line in lines]


def write(path: Path, texts: Iterable[str]) -> set[Place]:
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    path.write_bytes(gzip.compress("".join(lines).encode(), 1))
    return {(str(path), row) for row in range(1, len(lines) + 1)}


def dropped(corpus: Path, **settings: object) -> tuple[set[Place], float]:
    """What a cold build lists as matches, and its seconds."""
    with tempfile.TemporaryDirectory() as work:
        run = measure([*SGT, "build", write_recipe(corpus, Path(work), **settings)])
        rows = pq.read_table(f"{work}/out/matches.parquet").to_pylist()
    print(f"The build took {run.seconds:.1f} s, with a peak of {run.peak_bytes >> 20} MiB.")
    return {(row["shard"], row["row"]) for row in rows}, run.seconds


def copies(corpus: Path, datatrove: str | None) -> None:
    """Each copy gets a new header and footer, and 5 other characters in every 600."""
    rng, planted = random.Random(0), {}
    for name, texts in read(corpus).items():
        long = [text for text in texts if len(text) >= _LEAST_CHARACTERS]

        def other(size: int, long: list[str] = long) -> str:
            """Text from here and there, so that it copies no document."""
            pieces = (rng.choice(long)[rng.randrange(1400) :][:100] for _ in range(size // 100 + 1))
            return "".join(pieces)[:size]

        def mirrored(text: str) -> str:
            body = "".join(text[at : at + 595] + other(5) for at in range(0, len(text), 600))
            return f"{other(_FRAME)}\n{body}\n{other(_FRAME)}"

        chosen = rng.sample(long, _PLANTED)
        thirds = (text[: len(text) // 3] + other(len(text) * 2 // 3) for text in chosen)
        planted[f"{name}, copies"] = write(corpus / name / "z1.jsonl.gz", map(mirrored, chosen))
        planted[f"{name}, sharing a third"] = write(corpus / name / "z2.jsonl.gz", thirds)

    verdicts = {"sgt": (ours := dropped(corpus, near_duplicates=True))[0]}
    if datatrove:
        with tempfile.TemporaryDirectory() as work:
            run = measure([datatrove, Path(__file__).with_name("their_minhash.py"), corpus, work])
        verdicts["datatrove"] = {(shard, row) for shard, row in json.loads(run.stdout)}
        print(f"datatrove took {run.seconds:.0f} s, {run.seconds / ours[1]:.0f}x our whole build.")
    for label, places in planted.items():
        shares = (f"{who} {len(own & places) / len(places):.1%}" for who, own in verdicts.items())
        print(f"{label}: dropped by", ", ".join(shares))
    # Exact copies are dropped before our search, so they are left out on both sides.
    unplanted = _without_exact_copies(corpus).difference(*planted.values())
    sets = [own & unplanted for own in verdicts.values()]
    both = len(set.intersection(*sets))
    print(f"Of {len(unplanted):,} others, each drops {[*map(len, sets)]}, and all drop {both}.")


def _without_exact_copies(corpus: Path) -> set[Place]:
    firsts: dict[int, Place] = {}
    for shard in shards_of(corpus):
        for row, text in enumerate(_texts_in(shard), 1):
            firsts.setdefault(hash(text), (str(shard), row))
    return set(firsts.values())


def items(corpus: Path, exams: list[Path]) -> None:
    """Each item goes into the middle of a document, in one of the altered forms."""
    rng, planted = random.Random(0), {}
    hosts = [text for texts in read(corpus).values() for text in texts]
    (corpus / "planted").mkdir()
    for number, exam in enumerate(exams):
        rows, texts = list(map(json.loads, exam.read_text("utf-8").splitlines())), []
        for i, row in enumerate(rng.sample(rows, min(len(rows), 2000))):
            host, alter = rng.choice(hosts)[:4000], ALTERATIONS[i % len(ALTERATIONS)]
            at = rng.randrange(len(host))
            texts.append(host[:at] + alter(row.get("question") or row["prompt"]) + host[at:])
        planted[exam.name] = write(corpus / f"planted/{number}.jsonl.gz", texts)
    found, _ = dropped(corpus, decontaminate=[str(exam.resolve()) for exam in exams])
    for name, places in planted.items():
        print(f"{name}: found {len(found & places):,} of {len(places):,}")
    others = found.difference(*planted.values())
    print(f"Dropped {len(others)} of {len(hosts):,} clean documents: {sorted(others)[:10]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of folders of *.jsonl.gz")
    parser.add_argument("--exams", nargs="+", type=Path, help="JSONL with `question` or `prompt`")
    parser.add_argument("--datatrove-python", help="one that has datatrove, to run its MinHash too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(options.corpus, Path(folder, "corpus"))
        items(copy, options.exams) if options.exams else copies(copy, options.datatrove_python)

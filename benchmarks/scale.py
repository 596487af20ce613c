"""Measures the shapes of input that could make a build grow faster than its work."""

import argparse
import gzip
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from measure import SGT, measure, write_recipe
from peers import shards_of

_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # Makes small numbers uniform, as real hashes are.


def plan_synthetic(documents: int = 60_000_000, shards: int = 5000) -> None:
    """The driver's work between tokenize and scatter: 8 sources, 5% duplicates, and validation."""
    from sgt_ray.pipeline.plan.corpus import Corpus, Segment, TokenShard
    from sgt_ray.pipeline.plan.divide import divide
    from sgt_ray.pipeline.plan.mix import Pool, plan_training
    from sgt_ray.pipeline.shuffle.jobs import ShuffleJobs, waves, windows
    from sgt_ray.pipeline.tokenize.cache import Cache
    from sgt_ray.sources.shard import Shard, Tally
    from sgt_ray.storage import File

    rng, each = np.random.default_rng(0), documents // shards
    sources: dict[str, list[Shard]] = {f"source {i}": [] for i in range(8)}
    loaded = {}
    for number in range(shards):
        shard = Shard(File(f"/{number}.jsonl.gz", 1, ""), "", "jsonl")
        lengths = rng.lognormal(6.4, 1, each).astype(np.uint32) + 2
        hashes = rng.integers(10 * documents, size=each).astype(np.uint64) * _SPREAD
        segments = [Segment(each, int(lengths.sum()), 0)]
        rows = np.arange(1, each + 1, dtype=np.uint32)
        loaded[shard.parts[0]] = TokenShard(str(number), lengths, rows, hashes, segments, Tally())
        sources[f"source {number % 8}"].append(shard)

    started, shares = time.monotonic(), [Fraction(1, 8)] * 8
    corpus = Corpus(sources, loaded)
    divisions = divide(corpus.lengths, corpus.hashes(), corpus.source_bounds, shares, 10**7, True)
    pools = [Pool(name, s.train, Fraction(2)) for name, s in zip(sources, divisions, strict=True)]
    stream = plan_training(corpus.lengths, pools, shares, 60 * 10**9, 0)
    print(f"divide and plan {time.monotonic() - started:.1f} s, at {_peak()}", end="; ")

    started = time.monotonic()
    shuffle = ShuffleJobs(corpus, Cache("/", "", 2), np.dtype("<u2"), 10**8, "/")
    for wave in waves(windows({"train": stream}, 10**8), 32 * 10**9):
        run: Any = SimpleNamespace(pieces=[(1, 0)] * len(wave))
        shuffle.assemble_jobs(wave, {job.url: run for job in shuffle.scatter_jobs(wave)})
    print(f"the shuffle's jobs {time.monotonic() - started:.1f} s, at {_peak()}")


def _peak() -> str:
    import resource

    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"


def _write(work: Path, name: str, content: bytes) -> None:
    (work / "data").mkdir(exist_ok=True)
    (work / "data" / name).write_bytes(gzip.compress(content, 1) if ".gz" in name else content)


def _lines(count: int, seed: int) -> bytes:
    rng = random.Random(seed)
    return "".join(f'{{"text": "Line {rng.random()} is short."}}\n' for _ in range(count)).encode()


def _build(label: str, corpus: Path, work: Path, **settings: object) -> None:
    run = measure([*SGT, "build", write_recipe(corpus, work, **settings), "--json"])
    result = json.loads(run.stdout)
    steps = ", ".join(f"{name} {seconds:.1f}" for name, seconds in result["seconds"].items())
    train = result["splits"]["train"]
    print(
        f"{label}: {train['tokens']:,} tokens, {len(train['blocks'])} blocks, "
        f"{run.seconds:.1f} s ({steps}), peak {run.peak_bytes / 2**20:.0f} MiB"
    )


def planner(corpus: Path, work: Path) -> None:
    program = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import scale"
    run = measure([sys.executable, "-c", f"{program}; scale.plan_synthetic()"])
    print(f"60M documents: {run.stdout.strip()}")


def tiny_shards(corpus: Path, work: Path) -> None:
    for number in range(5000):
        _write(work, f"{number}.jsonl.gz", _lines(20, number))
    _build("5,000 tiny shards", work / "data", work)


def small_blocks(corpus: Path, work: Path) -> None:
    _build("600 small blocks", corpus, work, block_tokens=175_000, total_tokens=105_000_000)


def short_documents(corpus: Path, work: Path) -> None:
    for number in range(10):
        _write(work, f"{number}.jsonl.gz", _lines(500_000, number))
    _build("5M one-line documents", work / "data", work)


def one_large_shard(corpus: Path, work: Path) -> None:
    pieces = [gzip.decompress(shard.read_bytes()) for shard in shards_of(corpus)]
    _write(work, "large.jsonl", b"".join(pieces) * 2)
    for number, piece in enumerate(pieces[:2]):
        _write(work, f"{number}.jsonl", piece)
    _build("one large JSONL and two small", work / "data", work)


def even_shards(corpus: Path, work: Path) -> None:
    pieces = [gzip.decompress(shard.read_bytes()) for shard in shards_of(corpus)]
    for number, piece in enumerate(pieces * 2 + pieces[:2]):
        _write(work, f"{number}.jsonl", piece)
    _build("the same text in even shards", work / "data", work)


def s3_requests(corpus: Path, work: Path) -> None:
    """Sources, cache and output on moto's server, on loopback."""
    import logging
    import os

    import boto3
    from moto.server import ThreadedMotoServer

    counts: Counter[str] = Counter()

    def count(record: logging.LogRecord) -> bool:
        if request := re.search(
            r"(GET|PUT|POST|HEAD|DELETE) /\w+(?:/(\w+/\w+)|\?)", record.getMessage()
        ):
            counts[f"{request[1]} {request[2] or 'the bucket'}"] += 1
        return False

    logging.getLogger("werkzeug").addFilter(count)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.update(
        AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_SESSION_TOKEN="",
    )
    bucket = boto3.resource("s3").create_bucket(Bucket="bench")
    for number, shard in enumerate(shards_of(corpus)):
        bucket.put_object(Key=f"data/all/{number}.jsonl.gz", Body=shard.read_bytes())
    counts.clear()
    places = {"output": "s3://bench/out", "cache": "s3://bench/cache", "block_tokens": "10M"}
    _build("on S3", corpus, work, sources={"all": {"path": "s3://bench/data"}}, **places)
    print(f"{counts.total()} requests: {dict(sorted(counts.items()))}")
    server.stop()


CASES: dict[str, Callable[[Path, Path], None]] = {
    case.__name__: case
    for case in (
        planner,
        tiny_shards,
        small_blocks,
        short_documents,
        one_large_shard,
        even_shards,
        s3_requests,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory() as work:
            CASES[name](options.corpus, Path(work))

"""Measures the shapes of input that could make a build grow faster than its work."""

import argparse
import gzip
import json
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import SGT, measure, write_recipe
from peers import shards_of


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


def _synthetic(case: str, work: Path) -> None:
    run = measure([sys.executable, Path(__file__).with_name("synthetic.py"), case, work])
    print(run.stdout.strip())


def planner(corpus: Path, work: Path) -> None:
    _synthetic("planner", work)


def requests(corpus: Path, work: Path) -> None:
    _synthetic("requests", work)


def reads(corpus: Path, work: Path) -> None:
    """The bytes that the shuffle's jobs read, as the kernel counts them in this process."""
    import psutil

    from sgt_ray import build
    from sgt_ray.pipeline.executor import Executor

    read: Counter[str] = Counter()

    def run(self: Executor, step: str, worker: Any, rows: Any, **_: Any) -> Any:
        for job in (job for row in rows for job in row):
            before = psutil.Process().io_counters().read_chars
            result = worker(job)
            read[step] += psutil.Process().io_counters().read_chars - before
            yield job, result

    originals = dict(vars(Executor))
    stand_ins = dict.fromkeys(["start_early", "connect", "count"], lambda *_, **__: None)
    for name, method in (stand_ins | {"run": run}).items():
        setattr(Executor, name, method)
    for limit in (256, 128, 26, 4):
        read.clear()
        settings = {"output": f"{limit}", "block_tokens": "1M", "scratch_limit": f"{limit}MB"}
        train = build(write_recipe(corpus, work, **settings), quiet=True).manifest.splits["train"]
        times = (read.total() - read["tokenize"]) / (2 * train.tokens)
        print(f"scratch_limit {limit}MB: the shuffle reads {times:.2f} times the output's size")
    for name in [*stand_ins, "run"]:
        setattr(Executor, name, originals[name])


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
        requests,
        reads,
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

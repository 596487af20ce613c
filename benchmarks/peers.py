"""The programs that `sgt build` is timed against. Each prints its token count, EOS included.

usage: peers.py NAME CORPUS WORK CPUS
"""

import gzip
import json
import os
import sys
from collections.abc import Iterator
from functools import cache
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import numpy as np

EOS = 50256


def gpt2_file(name: str) -> str:
    from huggingface_hub import hf_hub_download

    revision = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
    return hf_hub_download("openai-community/gpt2", name, revision=revision)


@cache
def tiktoken_gpt2() -> Any:
    import tiktoken
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = data_gym_to_mergeable_bpe_ranks(gpt2_file("merges.txt"), gpt2_file("vocab.json"))
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def tiktoken_ids(text: str) -> np.ndarray:
    return np.array([*tiktoken_gpt2().encode_ordinary(text), EOS], np.uint16)


def shards_of(corpus: Path) -> list[Path]:
    return sorted(corpus.rglob("*.jsonl.gz"))


def _pool_shard(shard: Path, target: Path) -> int:
    with gzip.open(shard, "rt", encoding="utf-8") as lines:
        texts = (json.loads(line)["text"] for line in lines)
        tokens = np.concatenate([tiktoken_ids(text) for text in texts if text])
    np.save(target, tokens)
    return len(tokens)


def pool(corpus: Path, work: Path, cpus: int) -> int:
    """multiprocessing.Pool, gzip, json, tiktoken and np.save. It neither mixes nor shuffles."""
    jobs = [(shard, work / f"{number}.npy") for number, shard in enumerate(shards_of(corpus))]
    with Pool(cpus) as workers:
        return sum(workers.starmap(_pool_shard, jobs, chunksize=1))


@cache
def _fastokens_gpt2() -> Any:
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1")
    import fastokens

    return fastokens.Tokenizer.from_file(gpt2_file("tokenizer.json"))


def _floor_shard(shard: Path) -> int:
    from isal import igzip

    tokens = 0
    with igzip.open(shard, "rt", encoding="utf-8") as lines:
        while batch := lines.readlines(1 << 18):
            texts = [text for line in batch if (text := json.loads(line)["text"])]
            ids, _ = _fastokens_gpt2().encode_batch_flat(texts, split_special_tokens=True)
            tokens += len(ids) // 4 + len(texts)
    return tokens


def floor(corpus: Path, work: Path, cpus: int) -> int:
    """A process pool that only inflates, parses and encodes with fastokens. It writes nothing."""
    with Pool(cpus) as workers:
        return sum(workers.map(_floor_shard, shards_of(corpus), chunksize=1))


class _RayEncoder:
    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[bytes]]:
        return {"tokens": [tiktoken_ids(text).tobytes() for text in batch["text"] if text]}


def ray_data(corpus: Path, work: Path, cpus: int) -> int:
    """Plain Ray Data: read_json, a pool of tiktoken actors, random_shuffle, and np.save."""
    from sgt_ray.cluster import Connection

    with Connection(address="local", cpus=cpus).open(print) as link:
        return sum(link.stream(_ray_data, corpus, work, cpus))


def _ray_data(note: object, corpus: Path, work: Path, cpus: int) -> Iterator[int]:
    import ray.data

    # Read first and whole: actors that hold every CPU would starve the read tasks.
    paths = [str(shard) for shard in shards_of(corpus)]
    texts = ray.data.read_json(paths, lines=True).select_columns(["text"]).materialize()
    actors = ray.data.ActorPoolStrategy(size=cpus)
    encoded = texts.map_batches(_RayEncoder, compute=actors, batch_size=1024, num_cpus=1)
    shuffled = encoded.materialize().random_shuffle(seed=0)
    for number, batch in enumerate(shuffled.iter_batches(batch_size=None, batch_format="pyarrow")):
        block = np.frombuffer(b"".join(batch["tokens"].to_pylist()), np.uint16)
        np.save(work / f"{number}.npy", block)
        yield len(block)


def datatrove(corpus: Path, work: Path, cpus: int) -> int:
    """datatrove's DocumentTokenizer on every CPU, then its DocumentTokenizerMerger."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger

    tokenize = DocumentTokenizer(
        f"{work}/tokenized",
        tokenizer_name_or_path=gpt2_file("tokenizer.json"),
        eos_token="<|endoftext|>",
        shuffle_documents=False,  # The merger shuffles.
        batch_size=1000,  # At its default of 10,000, each process takes 12 GiB on long documents.
    )
    steps = [JsonlReader(str(corpus), glob_pattern="**/*.jsonl.gz"), tokenize]
    LocalPipelineExecutor(steps, tasks=cpus, workers=cpus, logging_dir=f"{work}/logs/1").run()
    merge = DocumentTokenizerMerger(
        f"{work}/tokenized", f"{work}/merged", "block", max_tokens_per_file=100_000_000, seed=0
    )
    LocalPipelineExecutor([merge], logging_dir=f"{work}/logs/2").run()
    return sum(file.stat().st_size for file in (work / "merged").glob("*.ds")) // 2


PEERS = {"pool": pool, "floor": floor, "ray-data": ray_data, "datatrove": datatrove}

if __name__ == "__main__":
    name, corpus, work, cpus = sys.argv[1:]
    import peers  # Ray's workers can import this module by its name, but not as __main__.

    print(peers.PEERS[name](Path(corpus), Path(work), int(cpus)))

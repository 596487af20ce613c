import hashlib
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sgt_ray import verify
from tests.helpers import EOS, flip, sgt

BLOCK, INDEX = "train/block_00001.npy", "train/block_00001.parquet"


@pytest.fixture
def output(project, inline):
    for name in "ab":
        project.add(name, [f"{name}{i:048}" for i in range(200)])
    project.build(validation_tokens=500, block_tokens=4990)
    assert verify(project.output, sample=400).faults == []
    return project.output


def edit_manifest(output, change):
    manifest = json.loads((output / "manifest.json").read_text())
    change(manifest)
    (output / "manifest.json").write_text(json.dumps(manifest))


def reseal(output):
    """Make the checksums agree with the damage, so that only a deeper check can see it."""

    def change(manifest):
        block = manifest["splits"]["train"]["blocks"][1]
        block["sha256"] = hashlib.sha256((output / BLOCK).read_bytes()).hexdigest()
        block["index_sha256"] = hashlib.sha256((output / INDEX).read_bytes()).hexdigest()

    edit_manifest(output, change)


def tokens(change):
    def damage(output):
        np.save(output / BLOCK, change(np.load(output / BLOCK), output))
        reseal(output)

    return damage


def put(offset, values):
    def change(block, output):
        new = values(output) if callable(values) else values
        block[offset : offset + len(new)] = new
        return block

    return tokens(change)


def rows(change):
    def damage(output):
        table = pq.read_table(output / INDEX)
        pq.write_table(
            pa.Table.from_pylist(change(table.to_pylist()), table.schema), output / INDEX
        )
        reseal(output)

    return damage


def origin_of(row):
    return {key: row[key] for key in ("source", "shard", "row")}


# Documents are 50 tokens long, and the first to start in the block does so at offset 10.
DAMAGE = {
    "checksum": (lambda o: flip(o / BLOCK, 999), BLOCK, "fails its checksum"),
    "index checksum": (lambda o: flip(o / INDEX, 99), INDEX, "fails its checksum"),
    "tokenizer": (lambda o: flip(o / "tokenizer.json", 9), "tokenizer.json", "fails its checksum"),
    "missing": (lambda o: (o / BLOCK).unlink(), BLOCK, "is missing"),
    "stray": (lambda o: shutil.copy(o / BLOCK, o / "val"), "val/block_00001.npy", "another build"),
    "size": (tokens(lambda t, _: t[:-1]), BLOCK, "has the size"),
    "dtype": (tokens(lambda t, _: t.astype(np.int32)), BLOCK, "has the dtype int32"),
    "vocabulary": (put(20, [257]), BLOCK, "the id 257, outside the vocabulary"),
    "no eos": (put(59, [65]), BLOCK, "no EOS at a document's end, at offset 59"),
    "extra eos": (put(20, [EOS]), BLOCK, "an EOS in a document, at offset 20"),
    "gap": (rows(lambda r: [r[0] | {"length": 49}, *r[1:]]), INDEX, "does not tile"),
    "rows": (rows(lambda r: r[1:]), INDEX, "is not an index of 100 documents"),
    "twice": (rows(lambda r: [r[0] | origin_of(r[2]), *r[1:]]), INDEX, "twice in an epoch"),
    "unknown shard": (
        rows(lambda r: [r[0] | {"shard": "x"}, *r[1:]]),
        INDEX,
        "names a source or shard",
    ),
    "shares": (
        rows(lambda r: [row | origin_of(r[0]) | {"row": 999 + row["offset"]} for row in r]),
        BLOCK,
        "has a share of .*, not 50.00%",
    ),
    "counts": (
        lambda o: edit_manifest(o, lambda m: m["sources"]["a"]["used"].update(tokens=1)),
        "manifest.json",
        "gives 'a' 195 documents and 1 tokens",
    ),
    "leak": (put(10, lambda o: np.load(o / "val/block_00000.npy")[:50]), BLOCK, "shares 1 doc"),
    "wrong tokens": (put(20, [65]), BLOCK, "at token 5,000 differs from the reference"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_caught_and_its_file_named(output, kind):
    damage, name, problem = DAMAGE[kind]
    damage(output)
    faults = verify(output, sample=400).faults
    assert faults and all(re.match(f"{output}/{name}: .*{problem}", fault) for fault in faults)


@pytest.mark.process
def test_the_exit_status_tells(output):
    assert sgt("verify", output).returncode == 0
    flip(output / BLOCK, 999)
    result = sgt("verify", output)
    assert result.returncode == 1 and BLOCK in result.stdout

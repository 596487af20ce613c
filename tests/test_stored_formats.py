"""What users have stored must stay usable. The pinned values may change only with a migration."""

import hashlib

from sgt_ray import Recipe
from sgt_ray.blocks.order import Order
from sgt_ray.cleaning.filters import Cleaner
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.sources.shard import Part, Shard
from sgt_ray.storage import File
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.models.sgt import Shape, Transformer
from tests.helpers import contents


def test_a_build_keeps_its_bytes(project, inline):
    project.add("a", [f"a {i % 150} " * (i % 7 + 1) for i in range(900)], shards=9, weight=2)
    project.add("b", [f"b {i}" for i in range(200)], weight=1, max_epochs=4)
    project.build(total_tokens=9000, validation_tokens=300, dedup=True, seed=7)
    blocks = sorted(contents(project.output, "*/*.npy").items())
    assert (
        hashlib.sha256(b"".join(block for _, block in blocks)).hexdigest()[:16]
        == "5a91a3d8ffc04242"
    )


def test_outputs_and_token_shards_keep_their_ids():
    source = {"path": "/data", "filters": {"min_characters": 5}}
    shard = Shard(File("/data/a.jsonl", 1, "1"), "1", "jsonl")
    recipe, tokenizer = Recipe(output="/out", sources={"a": source}), Tokenizer("t", b"{}", 0, 9)
    cleaner = Cleaner.load(recipe.sources["a"].filters)
    inputs = Inputs(recipe, tokenizer, {"a": [shard]}, {"a": cleaner}, {})
    ids = *inputs.ids, inputs.cache.key(Part(shard)), cleaner.digest
    assert [id[:8] for id in ids] == ["ecbd9d0e", "0b5cf920", "26ca3290", "7cb8205e"]


def test_training_keeps_its_order_and_its_parameters_names():
    order = Order(10_000, 100, 10, 2, seed=1)
    assert [*order.starts(3), *order.starts(700)] == [0, 20, 9610, 9630]
    names = " ".join(Transformer(Shape(9, 1, 2, 1, 2)).state_dict())
    assert hashlib.sha256(names.encode()).hexdigest()[:8] == "60f63644"

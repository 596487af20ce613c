import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray import Blocks, SgtError
from sgt_ray.blocks.order import Order
from sgt_ray.blocks.reader import Span
from sgt_ray.training import BlockLoader
from sgt_ray.training.objectives import make_objective
from tests.helpers import contents, stream


class Counting(Blocks):
    """Blocks whose tokens are `range(n)`."""

    def __init__(self, tokens, block_tokens):
        self.output, self.dtype = "/", np.dtype(np.uint32)
        self.tokens, self.block_tokens = tokens, block_tokens
        self.bounds = [*range(0, tokens, block_tokens), tokens]
        self.stages = [Span("", 0, tokens, range(len(self.bounds) - 1))]

    def __len__(self):
        return self.tokens

    def _read(self, number, start, stop):
        return np.arange(start, stop, dtype=np.uint32) + number * self.block_tokens


@given(st.integers(100, 3000), st.integers(3, 4000), st.integers(1, 12), st.integers(0, 9))
def test_each_epoch_serves_every_target_once(tokens, block_tokens, seq_len, seed):
    loader = BlockLoader(Counting(tokens, block_tokens), seq_len, 8, seed=seed)
    batches = iter(loader)
    for _ in range(2):
        epoch = itertools.islice(batches, loader.steps_per_epoch)
        inputs, labels = map(torch.cat, zip(*epoch, strict=True))
        assert inputs.dtype == torch.int64 and torch.equal(labels, inputs + 1)
        targets = labels.flatten().tolist()
        assert len(set(targets)) == len(targets) and set(targets) <= set(range(1, tokens))
        assert tokens - 1 - len(targets) < 8 * seq_len


@pytest.mark.parametrize("world", [1, 2, 4, 8])
@pytest.mark.parametrize("start", [0, 7, 61, 130])
def test_global_batches_are_the_same_from_any_step_on_any_ranks(world, start):
    blocks = Counting(5000, 333)
    expected = list(BlockLoader(blocks, 10, 8, stop_step=start + 5))[start:]
    ranks = [BlockLoader(blocks, 10, 8, rank, world, start) for rank in range(world)]
    for (inputs, _), shares in zip(expected, zip(*ranks, strict=False), strict=False):
        assert shares[0][0].shape == (8 // world, 10) and shares[0][1].is_contiguous()
        assert torch.equal(torch.cat([share[0] for share in shares]), inputs)
    assert len(expected) == 5


def test_epochs_and_seeds_differ_and_far_steps_pass_two_to_the_32():
    order = Order(60 * 10**9, 10**8, 2048, 512, seed=0)
    far = order.starts(order.steps_per_epoch - 1)
    assert far.min() > 59 * 10**9 and len(set(far)) == 512
    assert not np.array_equal(order.starts(0), order.starts(order.steps_per_epoch * 10**6))
    assert not np.array_equal(order.starts(0), Order(60 * 10**9, 10**8, 2048, 512, 1).starts(0))


def test_what_cannot_work_is_refused():
    with pytest.raises(SgtError, match="global_batch 10 does not divide among 4 ranks"):
        BlockLoader(np.arange(999), 4, 10, 0, 4)
    with pytest.raises(SgtError, match=r"has 40 tokens.* needs 41"):
        BlockLoader(np.arange(40), 4, 10)


@pytest.mark.process
def test_real_blocks_need_no_ray(blocks):
    loader, tokens = BlockLoader(blocks, 50, 8), stream(blocks)
    for row, start in zip(loader.batch(3)[1], loader.positions(3), strict=True):
        assert row.tolist() == tokens[start + 1 : start + 51].tolist()
    program = "import sys; sys.modules['ray'] = None; import sgt_ray.training.api"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_remote_blocks_are_fetched_once_for_all_ranks_and_checked(blocks, hub, tmp_path):
    repo = hub.add("o/blocks", contents(blocks, "**/*.*"))
    remote, local = Blocks("hf://datasets/o/blocks"), BlockLoader(blocks, 50, 8)
    steps, count = local.steps_per_epoch, len(remote.entries)
    hub.requests.clear()

    def read(rank, **cache):
        return list(BlockLoader(remote, 50, 8, rank, 2, stop_step=steps, **cache))

    with ThreadPoolExecutor() as threads:
        ranks = list(threads.map(lambda rank: read(rank, cache_dir=tmp_path / "all"), (0, 1)))
    assert hub.requests["resolve"] == count
    for step, shares in enumerate(zip(*ranks, strict=True)):
        assert torch.equal(torch.cat([share[0] for share in shares]), local.batch(step)[0])

    read(0, cache_dir=tmp_path / "few", cache_bytes=45_000)
    assert count > 4 >= len(list(tmp_path.glob("few/*.copy")))
    repo.commit({"train/block_00001.npy": repo.files["train/block_00002.npy"]})
    remote = Blocks("hf://datasets/o/blocks")
    with pytest.raises(SgtError, match=r"block_00001.npy fails its checksum"):
        read(0, cache_dir=tmp_path / "damaged")


def test_a_run_neither_trains_nor_validates_on_a_later_build(project, inline, configure):
    project.add("a", 100)
    project.build(validation_tokens=500)
    objective = make_objective(configure(data=str(project.output)), None, 0, 1)
    project.add("a", 200, shards=4)
    project.build(overwrite=True, validation_tokens=500)
    with pytest.raises(SgtError, match=r"val/block_00000.npy .*has been built again"):
        next(objective.validation(8))
    with pytest.raises(SgtError, match=r"train/block_00000.npy .*has been built again"):
        objective.batch(0)


def test_a_copy_that_rotted_on_the_node_is_fetched_again(blocks, bucket, tmp_path):
    for name, content in contents(blocks, "**/*.*").items():
        bucket.put_object(Key=f"out/{name}", Body=content)

    def first_batch():
        return BlockLoader(f"s3://{bucket.name}/out", 32, 8, cache_dir=tmp_path).batch(0)[0]

    sound = first_batch()
    for copy in tmp_path.glob("*.copy"):
        content = copy.read_bytes()
        copy.write_bytes(content[:128] + bytes(len(content) - 128))
    assert first_batch().tolist() == sound.tolist()

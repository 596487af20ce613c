import itertools
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from sgt_ray import SgtError
from sgt_ray.training import BlockDataset, BlockLoader
from tests.helpers import ROOT, contents, stream
from tests.training.helpers import ON_LOOPBACK


def rows(batches):
    return [inputs.tolist() for inputs, _ in batches]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("place", "start_method", "workers"),
    [("disk", "fork", 3), ("s3", "fork", 2), ("hub", "fork", 2), ("s3", "spawn", 2)],
)
@pytest.mark.process
def test_workers_serve_each_batch_once_and_in_order(
    blocks, request, tmp_path, place, start_method, workers
):
    url, files = blocks, contents(blocks, "**/*.*")
    if place == "hub":
        request.getfixturevalue("hub").add("o/blocks", files)
        url = "hf://datasets/o/blocks"
    elif place == "s3":
        bucket = request.getfixturevalue("bucket")
        for name, content in files.items():
            bucket.put_object(Key=f"out/{name}", Body=content)
        url = f"s3://{bucket.name}/out"
    loader = BlockLoader(url, 50, 16, 1, 2, start_step=3, stop_step=70, cache_dir=tmp_path)
    loader.batch(0)  # So that connections are open, and a fetch is under way.
    served = DataLoader(
        loader, None, num_workers=workers, multiprocessing_context=start_method, timeout=120
    )
    assert rows(served) == rows(BlockLoader(blocks, 50, 16, 1, 2, stop_step=70))[3:]
    with pytest.raises(SgtError, match=r"state_dict\(step="):
        loader.state_dict()
    assert loader.state_dict(step=9)["step"] == 9


def test_a_state_resumes_on_other_ranks(blocks):
    loader = BlockLoader(blocks, 50, 8, start_step=2)
    expected = rows(itertools.islice(loader, 7))
    list(itertools.islice(DataLoader(loader, None), 5))
    state = pickle.loads(pickle.dumps(loader.state_dict()))
    half = BlockLoader(blocks, 50, 8, 1, 2)
    half.load_state_dict(state)
    assert half.state_dict() == state
    assert rows(itertools.islice(half, 2)) == [batch[4:] for batch in expected[5:]]
    with pytest.raises(SgtError, match="seed=0, not 1"):
        BlockLoader(blocks, 50, 8, seed=1).load_state_dict(state)


@pytest.mark.process
def test_a_state_reaches_persistent_workers(blocks):
    loader = BlockLoader(blocks, 50, 8, stop_step=9)
    served = DataLoader(loader, None, num_workers=2, persistent_workers=True)
    whole = rows(served)
    loader.load_state_dict(loader.state_dict(step=7))
    assert rows(served) == whole[7:]


def test_a_state_in_a_second_epoch_gets_all_of_a_new_stage(project, inline, blocks):
    project.add("a", 100)
    stages = [{"name": "x", "tokens": 1001}, {"name": "y", "tokens": 801}]
    project.build(stages=stages[:1])
    state = BlockLoader(project.output, 50, 2).state_dict(step=13)
    project.build(stages=stages)
    for _ in range(2):
        (loader := BlockLoader(project.output, 50, 2)).load_state_dict(state)
        state = loader.state_dict()
        starts = [start for step in range(13, 21) for start in loader.positions(step)]
        assert sorted(starts) == list(range(1001, 1801, 50))
    with pytest.raises(SgtError, match="on other data"):
        BlockLoader(blocks, 50, 2).load_state_dict(state)


def test_items_tile_each_stage(project, inline):
    project.add("a", 100)
    project.build(stages=[{"name": "x", "tokens": 1050}, {"name": "y", "tokens": 730}])
    tokens = stream(project.output).tolist()
    with pytest.raises(SgtError, match=r"stages x, y.*stage='x'"):
        BlockDataset(project.output, 100)
    dataset = BlockDataset(project.output, 100, allow=["mixed_stages"])
    served = [id for item in dataset for id in item["input_ids"].tolist()]
    assert served == tokens[:1000] + tokens[1050:1750]
    last = pickle.loads(pickle.dumps(BlockDataset(project.output, 100, stage="y")))
    assert len(last) == 7 and last[-1]["labels"].tolist() == tokens[1650:1750]
    with pytest.raises(SgtError, match=r"no stage 'z'\. The blocks have x, y"):
        BlockDataset(project.output, 100, stage="z")


@pytest.mark.transformers
def test_the_real_trainer_shifts_labels_once(blocks, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, num_hidden_layers=1, **sizes))
    settings = {"max_steps": 30, "learning_rate": 0.01, "use_cpu": True, "report_to": "none"}
    dataset = BlockDataset(blocks, 32)
    trainer = Trainer(model, TrainingArguments(tmp_path, **settings), train_dataset=dataset)
    trainer.train()
    reported = trainer.evaluate(torch.utils.data.Subset(dataset, range(16)))["eval_loss"]
    ids = torch.tensor(stream(blocks)[: 16 * 32].tolist()).view(16, 32)
    logits = model.eval()(ids).logits
    expected = F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:])
    assert reported == pytest.approx(expected.item(), rel=1e-4) and reported < 3.5


@pytest.mark.parametrize("place", [0, 5_000_000, -1])
def test_a_state_knows_an_array_by_its_content(place):
    tokens = np.arange(5_000_002, dtype=np.uint16)
    state = BlockLoader(tokens, 50, 2).state_dict(step=3)
    BlockLoader(tokens.astype(np.int64), 50, 2).load_state_dict(state)
    tokens[place] += 1
    with pytest.raises(SgtError, match="on other data"):
        BlockLoader(tokens, 50, 2).load_state_dict(state)
    (loader := BlockLoader(tokens, 50, 2)).load_state_dict(state | {"data": ["5000002"]})  # 0.1.0.
    assert loader.start_step == 3


RANK = """
import json, sys, numpy as np, torch.distributed as dist
from torch.utils.data import DataLoader
from sgt_ray.training import BlockLoader

tokens = np.arange(900)
early = BlockLoader(tokens, 4, 4)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
loaders = [
    DataLoader(early, None, num_workers=1, multiprocessing_context="spawn"),
    BlockLoader(tokens, 4, 4),
    BlockLoader(tokens, 4, 4, world_size=2),
    BlockLoader(tokens, 4, 4, world_size=1),
]
print(json.dumps([next(iter(loader))[0].tolist() for loader in loaders]))
dist.destroy_process_group()
"""


@pytest.mark.process
def test_the_rank_comes_from_the_process_group(tmp_path):
    options = {"stdout": subprocess.PIPE, "cwd": ROOT, "env": os.environ | ON_LOOPBACK}
    command = [sys.executable, "-c", RANK, tmp_path / "group"]
    ranks = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        first, second = (json.loads(rank.communicate(timeout=240)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    whole = BlockLoader(np.arange(900), 4, 4).batch(0)[0].tolist()
    assert first == [whole[:2]] * 3 + [whole] and second == [whole[2:]] * 3 + [whole]


def test_without_a_group_the_rank_is_given_or_comes_from_torchrun(monkeypatch):
    with pytest.raises(SgtError, match="Pass `rank`"):
        BlockLoader(np.arange(900), 4, 4, world_size=2)
    whole = BlockLoader(np.arange(900), 4, 4).positions(0).tolist()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert BlockLoader(np.arange(900), 4, 4).positions(0).tolist() == whole[2:]

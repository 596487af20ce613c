"""What a checkpoint says of its past: under which keys, and where version 1 did not record it."""

import json
import shutil
from pathlib import Path

from sgt_ray.training import train
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.run import lineage

OF_VERSION_1 = ("step", "shape", "config", "data_fingerprint", "tokenizer", "metrics")


def stored_state(config):
    return Path(Checkpoint.open(config.output).url, "state.json")


def as_version_1(config):
    state = json.loads(stored_state(config).read_text())
    old = {key: state[key] for key in OF_VERSION_1} | {"format_version": 1}
    stored_state(config).write_text(json.dumps(old))
    return Checkpoint.open(config.output)


def test_renamed_fields_keep_their_stored_keys(configure):
    train(configure("base", steps=1), quiet=True)
    train(config := configure(model=None, init_from="base", steps=1), quiet=True)
    state = json.loads(stored_state(config).read_text())
    assert (state["shape"]["kind"], state["gains"], state["shards"]) == ("sgt", [], 1)
    assert state["served_before"][0]["gains"] == []


def test_version_1_recovers_what_version_3_records(configure, blocks, tmp_path):
    data = str(shutil.copytree(blocks, tmp_path / "data"))
    train(base := configure("base", data=data, steps=2), quiet=True)
    train(config := configure(data=data, model=None, init_from="base", steps=1), quiet=True)
    new = Checkpoint.open(config.output)
    as_version_1(base)
    old = as_version_1(config)
    assert old.state.schedule == new.state.schedule
    assert lineage.served(old) == lineage.served(new) and len(lineage.served(old)) == 2
    assert lineage.provenance(old) == new.state.provenance

    shutil.rmtree(data)
    assert [run.mixture for run in lineage.provenance(old).runs] == [[], []]

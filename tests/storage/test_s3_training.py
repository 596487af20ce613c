"""A run checks its store before it starts Ray."""

import pytest

from sgt_ray import SgtError
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.ray_job import train_on_ray
from tests.s3 import refusal


@pytest.mark.parametrize("treatment", ["ignored", refusal(501, "NotImplemented")])
def test_a_store_without_conditional_writes_is_named(store, project, inline, treatment):
    project.add("a", 300)
    project.build(validation_tokens=3000)
    path = project.folder / "train.yaml"
    path.write_text(
        f"{{data: out, output: '{store.root}/run', model: {{layers: 1, width: 32, heads: 2}}, "
        "seq_len: 32, global_batch: 8, steps: 30, warmup_steps: 3, learning_rate: 0.005}"
    )
    store.conditions = {"If-Match": treatment}
    with pytest.raises(SgtError, match=f"{store.root}/run.*no conditional writes"):
        train_on_ray(TrainConfig.load(path), connection=None)

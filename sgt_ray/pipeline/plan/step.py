"""The plan step: from each source's documents to the streams of the splits."""

from collections.abc import Sequence

import numpy as np

from sgt_ray.errors import SgtError
from sgt_ray.pipeline.plan.corpus import refuse_too_many_documents
from sgt_ray.pipeline.plan.divide import Division
from sgt_ray.pipeline.plan.mix import Pool, Stream, plan_training, plan_validation
from sgt_ray.pipeline.plan.shares import Mixture


def plan(
    lengths: np.ndarray, divisions: Sequence[Division], mixture: Mixture, seed: int
) -> dict[str, Stream]:
    pools = [
        Pool(name, division.train, max_epochs)
        for (name, max_epochs), division in zip(mixture.max_epochs.items(), divisions, strict=True)
    ]
    train = plan_training(
        lengths, pools, mixture.shares, mixture.total_tokens, seed, refuse_too_many_documents
    )
    if not mixture.validation_tokens:
        return {"train": train}
    validation = plan_validation(lengths, [division.validation for division in divisions])
    if not validation.tokens:
        raise SgtError("No document can be spared for validation. Raise `validation_tokens`.")
    return {"train": train, "val": validation}

"""Whether a model can be trained on some data. Each check refuses, or gives its warnings."""

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.models import Shape
from sgt_ray.training.models.configured import unlisted_keys
from sgt_ray.training.models.pretrained import Pretrained
from sgt_ray.training.objectives import Objective


def check_data(
    config: TrainConfig,
    weights: Checkpoint | Pretrained,
    theirs: Tokenizer | None,
    objective: Objective,
) -> list[str]:
    """`theirs` is the tokenizer that comes with the weights."""
    shape, ours = weights.shape, objective.tokenizer
    if shape.causal != objective.causal:
        kind = "a causal" if shape.causal else "a masked"
        raise SgtError(f"{weights.url} is {kind} LM, which {config.objective} cannot continue.")
    if config.objective == "sft":  # Its rows are encoded with that tokenizer.
        return []
    if theirs and ours and not theirs.covers(ours):
        raise SgtError(
            f"{weights.url} has another tokenizer than {config.data_name}: {_named(theirs)}, and "
            f"not {_named(ours)}. Build the data with the model's tokenizer."
        )
    if not shape.may_have_spare_ids and shape.vocab_size != objective.vocab_size:
        raise SgtError(f"{weights.url} has another tokenizer than {config.data_name}.")
    if ours and not theirs and shape.causal:
        return [
            f"Warning: {weights.url} has no tokenizer, so nothing shows that it fits {ours.name}."
        ]
    marks = {"bos_token": "opening", "eos_token": "eos_id"}
    return [
        f"Warning: {weights.url} was trained with another `{key}` than {config.data_name} "
        "has. The model, and its later prompts, will follow the data."
        for key, field in marks.items()
        if theirs and ours and getattr(theirs, field) != getattr(ours, field)
    ]


def _named(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.name} ({tokenizer.vocab_size:,} ids, {tokenizer.sha256[:8]})"


def check_shape(
    config: TrainConfig, shape: Shape, objective: Objective, pretrained: Tokenizer | None
) -> list[str]:
    notes = _check_vocabulary(shape, objective, pretrained) + _check_context(config, shape)
    return notes + unlisted_keys(config, shape)


def _check_vocabulary(
    shape: Shape, objective: Objective, pretrained: Tokenizer | None
) -> list[str]:
    if pretrained:  # Some are published with more added tokens than their model has room for.
        more = min(pretrained.vocab_size, objective.vocab_size) - shape.vocab_size
        return [f"The model gains {more:,} id(s) that only its tokenizer had."] if more > 0 else []
    if objective.tokenizer and shape.vocab_size < objective.tokenizer.vocab_size:
        raise SgtError(
            f"The model's vocab_size is {shape.vocab_size:,}, and the tokenizer is "
            f"{_named(objective.tokenizer)}."
        )
    return []


def _check_context(config: TrainConfig, shape: Shape) -> list[str]:
    if not shape.context or config.seq_len <= shape.context:
        return []
    too_long = (
        f"seq_len is {config.seq_len:,}, and the model was made for {shape.context:,} tokens."
    )
    if not shape.has_rope:
        raise SgtError(f"{too_long} Lower `seq_len`.")
    return [f"Warning: {too_long} Its config will go on saying that."]

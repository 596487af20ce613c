"""Whether a run's model is the one that its config asks for, and fits its data."""

import json
from collections.abc import Iterator

from sgt_ray.allow import Refusal
from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.tokenizer.extend import before_extending, old_pieces
from sgt_ray.tokenizer.marks import end_of_text
from sgt_ray.tokenizer.sameness import difference
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.config import TrainConfig, TransformersModel
from sgt_ray.training.models import Architecture
from sgt_ray.training.models.adapter import TransformersArchitecture
from sgt_ray.training.models.model_keys import ineffective_keys
from sgt_ray.training.models.pretrained import Pretrained
from sgt_ray.training.objectives import Objective

_PADDING = 128
"""Published models round their vocabulary up to a multiple of this, or add up to a hundredth."""


def check_data(
    config: TrainConfig,
    weights: Checkpoint | Pretrained,
    theirs: Tokenizer | None,
    objective: Objective,
) -> None:
    """Raise if the data's tokenizer or objective cannot continue these weights.

    `theirs` is the tokenizer that comes with the weights.
    """
    architecture, ours = weights.architecture, objective.tokenizer
    if architecture.causal != objective.causal:
        kind = "a causal" if architecture.causal else "a masked"
        raise SgtError(f"{weights.url} is {kind} LM, which {config.objective} cannot continue.")
    if config.objective == "sft":  # Its rows are encoded with that tokenizer.
        return
    if theirs and ours and old_pieces(ours, theirs):
        return
    if theirs and ours and not theirs.covers(ours):
        raise SgtError(
            f"{weights.url} has another tokenizer than {config.data_name}: {_named(theirs)}, and "
            f"not {_named(ours)}. Build the data with the model's tokenizer, or with an "
            "extension of it."
        )
    if not architecture.may_have_spare_ids and architecture.vocab_size != objective.vocab_size:
        raise SgtError(f"{weights.url} has another tokenizer than {config.data_name}.")


def _named(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.name} ({tokenizer.vocab_size:,} ids, {tokenizer.sha256[:8]})"


def check_architecture(
    config: TrainConfig,
    architecture: Architecture,
    objective: Objective,
    base_tokenizer: Tokenizer | None,
) -> list[str]:
    """Raise if the model cannot take the batches. Give what to tell the user."""
    if architecture.context and config.seq_len > architecture.context and not architecture.has_rope:
        raise SgtError(f"{_too_long(config, architecture)} Lower `seq_len`.")
    if base_tokenizer:  # Some are published with more added tokens than their model has room for.
        more = min(base_tokenizer.vocab_size, objective.vocab_size) - architecture.vocab_size
        return [f"The model gains {more:,} id(s) that only its tokenizer had."] if more > 0 else []
    if objective.tokenizer and architecture.vocab_size < objective.tokenizer.vocab_size:
        raise SgtError(
            f"The model's vocab_size is {architecture.vocab_size:,}, and the tokenizer is "
            f"{_named(objective.tokenizer)}."
        )
    return []


def _too_long(config: TrainConfig, architecture: Architecture) -> str:
    context = architecture.context
    return f"seq_len is {config.seq_len:,}, and the model was made for {context:,} tokens."


def within_context(refusal: Refusal, architecture: Architecture) -> Refusal:
    """Add the model's limit to a refusal that advises a `seq_len`, if its context cannot grow."""
    limit = architecture.context
    if not (
        limit and "`seq_len" in refusal.mend and architecture.lengthened(limit + 1).context == limit
    ):
        return refusal
    advice = f"The model reads at most {limit:,} tokens: shorten or remove longer rows."
    return refusal._replace(mend=f"{refusal.mend} {advice}")


def model_refusals(
    config: TrainConfig, architecture: Architecture, objective: Objective
) -> Iterator[Refusal]:
    """Give the refusals of a new run's model, wherever its weights come from."""
    if isinstance(config.model, TransformersModel) and isinstance(
        architecture, TransformersArchitecture
    ):
        yield from ineffective_keys(config.model.transformers, architecture)
    if architecture.has_unbalanced_experts:
        yield Refusal(
            "unbalanced_experts",
            "transformers has no balancing loss for this mixture of experts, so a few experts "
            "could come to take all the tokens.",
            "Choose one that has such a loss, such as mixtral, olmoe or qwen3_moe.",
        )
    if architecture.context and objective.width > architecture.context:
        yield Refusal(
            "longer_context",
            f"{_too_long(config, architecture)} Its config would go on saying that.",
            f"{'Lower' if config.init_from else 'Raise max_position_embeddings, or lower'} "
            "`seq_len`.",
        )


def published_refusals(base: Pretrained, reads_weights: bool) -> Iterator[Refusal]:
    """Refuse a published model that has code or weights which would go unused."""
    if base.custom_code:
        yield Refusal(
            "custom_code",
            f"The `auto_map` of {base.url} names code of its own, "
            f"{base.custom_code[0]}, which is never run. It would run as transformers' "
            f"{base.architecture.model_type}, which may be another model.",
            "Use a version of it that needs no remote code.",
        )
    if reads_weights and (unused := base.unused_weights()):
        yield Refusal(
            "unused_weights",
            f"{base.url} has weights that its {base.architecture.model_type} has no place for, "
            f"and that would be thrown away: {unused[0]} and {len(unused) - 1:,} more.",
            "Check its config.json against its weights, and merge any adapter first.",
        )


def tokenizer_refusals(
    config: TrainConfig,
    weights: Checkpoint | Pretrained,
    theirs: Tokenizer | None,
    ours: Tokenizer,
) -> Iterator[Refusal]:
    """Refuse blocks that are tokenized otherwise than the base's text was.

    `check_data` has already found that their ids mean the same tokens.
    """
    if not theirs:
        size, spare = (
            weights.architecture.vocab_size,
            weights.architecture.vocab_size - ours.vocab_size,
        )
        if weights.architecture.causal and spare > max(-ours.vocab_size % _PADDING, size // 100):
            yield Refusal(
                "unknown_tokenizer",
                f"{weights.url} has {size:,} ids and no tokenizer, and {config.data_name} was "
                f"built with {_named(ours)}. So its ids would mean other tokens.",
                "Save the model's tokenizer in its folder, and build the data with that.",
            )
        return
    if cause := difference(theirs, before_extending(ours, theirs)):
        yield Refusal(
            None,
            f"{weights.url} has another tokenizer than {config.data_name}: {cause}. So the same "
            "text has other ids in the blocks than in the model's prompts.",
            "Build the data with the model's tokenizer.",
        )
    # A chat model declares the end of a turn, and its documents had the end of text.
    ends = {theirs.spelling(theirs.eos_id), end_of_text(theirs)}
    their_bos, our_bos = _document_bos(theirs), _document_bos(ours)
    their_eos = end_of_text(theirs) or theirs.spelling(theirs.eos_id)
    our_eos = ours.spelling(ours.eos_id)
    for key, known, given, fits in (
        ("bos_token", their_bos, our_bos, our_bos == their_bos),
        ("eos_token", their_eos, our_eos, our_eos in ends),
    ):
        if not fits:
            yield Refusal(
                "other_bos_or_eos",
                f"{weights.url} knows documents with the `{key}` {known or 'false'}, and "
                f"{config.data_name} has {given or 'false'}. The model would have to unlearn that.",
                f"Build the data with `{key}: {json.dumps(known or False, ensure_ascii=False)}`.",
            )


def _document_bos(tokenizer: Tokenizer) -> str | None:
    bos_id = tokenizer.document_bos_id
    return None if bos_id is None else tokenizer.spelling(bos_id)

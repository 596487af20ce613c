"""The defaults of fine-tuning, which follow from its base. A run keeps those that it began with."""

from typing import Any

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.models.pretrained import Pretrained
from sgt_ray.training.run.start import Start
from sgt_ray.training.transformers_tokenizer import chat_templates

_GLOBAL_BATCH, _EPOCHS, _LEARNING_RATE = 16, 3.0, 2e-5
_SHARE_OF_PRETRAINING = 0.1
_KEYS = {
    "learning_rate": ["learning_rate"],
    "global_batch": ["global_batch"],
    "seq_len": ["seq_len"],
    "length": ["steps", "epochs"],
}


def left_open(config: TrainConfig) -> list[str]:
    """List the settings that a fine-tuning config leaves to the defaults."""
    if config.objective != "sft":
        return []
    given = {key for key in config.model_fields_set if getattr(config, key) is not None}
    has_format = config.sft.chat_template or config.sft.template is not None
    names = [name for name, keys in _KEYS.items() if given.isdisjoint(keys)]
    return names if has_format else [*names, "format"]


def with_defaults(config: TrainConfig, start: Start, tokenizer: Tokenizer | None) -> TrainConfig:
    """Fill in the settings that are `left_open`, from the base or from the run's checkpoint."""
    if not (start.weights and (names := left_open(config))):
        return config
    values = _for_base(start.weights, tokenizer)
    if start.checkpoint:
        state = start.checkpoint.state
        values |= {name: _recorded(state.config, name) for name in state.left_open}
    changes = {key: value for name in names for key, value in values[name].items()}
    sft = config.sft.model_copy(update=changes.pop("sft", {}))
    if sft.has_chat_template and (sft.prompt_max_len or sft.answer_max_len):
        raise SgtError(
            "The base is a chat model, and its template takes no `prompt_max_len` or "
            "`answer_max_len`. Remove them, or set `chat_template: none`."
        )
    return config.model_copy(update=changes | {"sft": sft})


def _recorded(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Give the value that a checkpoint's config has for one of the settings left open."""
    if name == "format":
        return {"sft": {key: config["sft"].get(key) for key in ("chat_template", "template")}}
    return {key: config.get(key) for key in _KEYS[name]}


def _for_base(
    base: Checkpoint | Pretrained, tokenizer: Tokenizer | None
) -> dict[str, dict[str, Any]]:
    """Give the default of each setting that may be left open, as it suits this base."""
    rate, seq_len = _LEARNING_RATE, TrainConfig.model_fields["seq_len"].default
    form: dict[str, Any] = (
        {"chat_template": "auto"} if tokenizer and chat_templates(tokenizer) else {}
    )
    if isinstance(base, Checkpoint):
        before, provenance = TrainConfig.model_validate(base.state.config), base.state.provenance
        if before.objective == "sft":
            rate = before.learning_rate
            form = form if before.sft.has_chat_template else {"template": before.sft.template}
        elif not (provenance and provenance.base_model):  # A small model needs a higher rate.
            rate = before.learning_rate * _SHARE_OF_PRETRAINING
    seq_len = min(seq_len, base.architecture.lengthened(seq_len).context or seq_len)
    return {
        "learning_rate": {"learning_rate": rate},
        "global_batch": {"global_batch": _GLOBAL_BATCH},
        "seq_len": {"seq_len": seq_len},
        "length": {"epochs": _EPOCHS},
        "format": {"sft": form},
    }

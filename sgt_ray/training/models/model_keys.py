"""Finding the keys under `model.transformers` that have no effect.

transformers takes any key without a word, so a slip would leave a size at that of a large model.
"""

import difflib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sgt_ray.allow import Refusal
from sgt_ray.training.library import transformers
from sgt_ray.training.models.adapter import AdapterShape

_OF_THE_SGT_MODEL = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "feed_forward": "intermediate_size",
}
# A pasted config.json has these, which say how it was saved and not what the model is.
_ABOUT_THE_FILE = ("transformers_version", "dtype", "torch_dtype", "architectures", "_name_or_path")


def ineffective_keys(given: Mapping[str, Any], shape: AdapterShape) -> Iterator[Refusal]:
    kind = shape.model_type
    usual = transformers().AutoConfig.for_model(kind)
    known = [*usual.to_dict(), *usual.attribute_map, *(["rope_theta"] if shape.has_rope else [])]
    code = inspect.getsource(inspect.getmodule(type(shape.skeleton)) or object)
    of_generation = transformers().GenerationConfig().to_dict()
    for key, value in given.items():
        name = usual.attribute_map.get(key, key)
        made = shape.config.get(name, value)
        is_read = re.search(rf"""config(\.|, "){re.escape(key)}\b""", code)  # Though not listed.
        if key in _ABOUT_THE_FILE or value is None:
            continue
        if isinstance(value, dict) and key.startswith("rope_"):
            yield from _unknown_in(key, value, _rope_keys(), kind)
        elif isinstance(value, dict) and key in usual.sub_configs:
            yield from _unknown_in(key, value, list(getattr(usual, key).to_dict()), kind)
        elif key in known and not isinstance(value, dict | list) and made != value:
            yield Refusal(
                "unknown_model_keys",
                f"model.transformers: with the other keys, {kind} makes {key} {made}, not {value}.",
                "Remove the key, or set those that it depends on.",
            )
        # An unknown key that the config does not keep is an old spelling, which it has converted.
        elif not (key in known or is_read) and (key in shape.config or key in of_generation):
            yield _unknown(key, key, known, kind)


def _rope_keys() -> list[str]:
    return [*transformers().modeling_rope_utils.RopeParameters.__annotations__, "type"]


def _unknown_in(
    place: str, given: Mapping[str, Any], known: list[str], kind: str
) -> Iterator[Refusal]:
    for key, value in given.items():
        if key not in known and isinstance(value, dict):  # RoPE may differ by the kind of layer.
            yield from _unknown_in(f"{place}.{key}", value, known, kind)
        elif key not in known:
            yield _unknown(f"{place}.{key}", key, known, kind)


def _unknown(place: str, key: str, known: list[str], kind: str) -> Refusal:
    nearest = difflib.get_close_matches(_OF_THE_SGT_MODEL.get(key, key), known, 1)
    return Refusal(
        "unknown_model_keys",
        f"model.transformers: {kind} has no {place!r}, so that key would have no effect.",
        f"Did you mean {nearest[0]!r}?" if nearest else "Remove it.",
    )

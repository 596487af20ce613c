"""The keys under which programs built on transformers 4 look for a model's RoPE.

They know nothing of `rope_parameters`, and would take their defaults.
"""

from typing import Any

_BY_LAYER = {"modernbert-decoder": ("global_rope_theta", "local_rope_theta")}
_USUALLY_BY_LAYER = ("rope_theta", "rope_local_base_freq")


def for_version_4(config: dict[str, Any]) -> dict[str, Any]:
    """Give what to add to the content of a config.json."""
    if isinstance(text := config.get("text_config"), dict):
        return {"text_config": text | for_version_4(text)}
    rope, kind = config.get("rope_parameters") or {}, config.get("model_type")
    of_full, of_sliding = _BY_LAYER.get(str(kind), _USUALLY_BY_LAYER)
    keys: dict[str, Any] = {}
    if sliding := rope.get("sliding_attention"):
        keys[of_sliding] = sliding["rope_theta"]
    if "_sliding_window_pattern" in config:
        keys["sliding_window_pattern"] = config["_sliding_window_pattern"]
    rope = rope.get("full_attention") or sliding or rope
    if "rope_theta" not in rope:
        return keys
    keys[of_full] = rope["rope_theta"]
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = rope
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if kind == "gpt_neox":
        keys |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    return keys

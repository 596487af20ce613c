"""A checkpoint's state.json.

| Version | What it added |
|---|---|
| 2 | Tensors in shards, and transformers' models |
| 3 | The `kind` of its shape, and the config's `optimizer`, `z_loss` and `document_mask` |
"""

from typing import Any

_BEFORE_VERSION_3 = {
    "optimizer": {"name": "adamw", "betas": [0.9, 0.95]},
    "z_loss": 0.0,
    "document_mask": False,
}


def upgrade_state(fields: dict[str, Any]) -> dict[str, Any]:
    """Give the fields of an earlier version as the newest would have them."""
    if fields.get("format_version", 1) >= 3:
        return fields
    shape = dict(fields.get("shape", {}))
    shape["kind"] = "transformers" if "config" in shape else "sgt"
    config = dict(fields.get("config", {})) | _BEFORE_VERSION_3
    return fields | {"format_version": 3, "shape": shape, "config": config}

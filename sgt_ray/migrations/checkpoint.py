"""A checkpoint's state.json.

| Version | What it added |
|---|---|
| 2 | Tensors in shards, and transformers' models |
| 3 | The `kind` of its shape |
"""

from typing import Any


def upgrade_state(fields: dict[str, Any]) -> dict[str, Any]:
    """Give the fields of an earlier version as the newest would have them."""
    if fields.get("format_version", 1) >= 3:
        return fields
    shape = dict(fields.get("shape", {}))
    shape["kind"] = "transformers" if "config" in shape else "sgt"
    return fields | {"format_version": 3, "shape": shape}

"""An output's manifest and claim. Those of 0.1.0 have no `defaults` and no digests."""

from typing import Any

_DEFAULTS_OF_0_1 = {"min_shards": 1, "bos_token": None, "eos_token": None}


def upgrade_claim(fields: dict[str, Any]) -> dict[str, Any]:
    """Give a claim's fields with the defaults that its build had."""
    return {"defaults": _DEFAULTS_OF_0_1} | fields


def upgrade_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Give a manifest's fields as they are written today."""
    if "defaults" in fields:
        return fields
    for source in fields["recipe"]["sources"].values():
        # Every source was shareable by default, even one from a private repo.
        if source["redistribute"] and any(path.startswith("hf://") for path in source["path"]):
            source["redistribute"] = None
    return upgrade_claim(fields) | {"has_bad_rows": "rejects.jsonl" in fields["files"]}


def source_as_read(name: str, recipe: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Give a manifest's source, with the keys that make it read as it did for that build."""
    source = recipe["sources"][name]
    # In 0.1.0, quotes enclosed cells in a TSV too.
    return source | {"quotes": True} if defaults and source.get("quotes") is None else source

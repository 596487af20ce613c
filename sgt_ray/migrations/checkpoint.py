"""A checkpoint's state.json, and which of its folder's files are its own.

| Version | What it added |
|---|---|
| 2 | Tensors in shards, transformers' models, and the schedule |
| 3 | A list of its files, its shape's `kind`, the run's history, and more keys in its config |
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

_BEFORE_VERSION_3 = {
    "optimizer": {"name": "adamw", "betas": [0.9, 0.95]},
    "z_loss": 0.0,
    "document_mask": False,
    "freeze": None,
}
_STATE = "state.json"
_FILES_OF_VERSION_1 = ("model.safetensors", "optimizer.safetensors", "tokenizer.json")


def upgrade_state(fields: dict[str, Any]) -> dict[str, Any]:
    """Give the fields of an earlier version as the newest would have them."""
    if fields.get("format_version", 1) >= 3:
        return fields
    shape = dict(fields.get("shape", {}))
    shape["kind"] = "transformers" if "config" in shape else "sgt"
    config = dict(fields.get("config", {})) | _BEFORE_VERSION_3
    if not fields.get("schedule") and dict(fields.get("metrics", {})).get("seconds_left") == 0:
        config["steps"] = fields.get("step")  # Nothing else in version 1 shows a run's end.
    fields = fields | {"longest_seq_len": _longest_seq_len(fields, config, shape)}
    if config.get("objective") == "sft":
        fields |= _of_fine_tuning(config)
    _drop_unused_keys(config)
    return fields | {"format_version": 3, "shape": shape, "config": config}


def _longest_seq_len(fields: dict[str, Any], config: dict[str, Any], shape: dict[str, Any]) -> int:
    """It had only that of the runs before it, and not the length of fine-tuning's rows."""
    lengths = [fields.get("longest_seq_len", 0)]
    if dict(fields.get("provenance") or {}).get("base_model"):
        lengths.append(dict(shape.get("config", {})).get("max_position_embeddings") or 0)
    if config.get("objective") != "sft" or not any(lengths):
        lengths.append(config.get("seq_len", 0))
    return max(lengths)


def _of_fine_tuning(config: dict[str, Any]) -> dict[str, Any]:
    """It had pretraining's defaults."""
    sft, usual = (
        dict(config.get("sft", {})),
        {"learning_rate": 3e-4, "global_batch": 512, "seq_len": 2048},
    )
    left_open = ["length", *(key for key, value in usual.items() if config.get(key) == value)]
    has_format = sft.get("chat_template") or sft.get("template") is not None
    return {
        "left_open": left_open + ([] if has_format else ["format"]),
        "template_in_pieces": sft.get("template") is not None,
    }


def _drop_unused_keys(config: dict[str, Any]) -> None:
    """Those that its objective did not use were accepted."""
    config.update({name: {} for name in ("mlm", "sft") if name != config.get("objective")})
    reads_rows = re.search(
        r"(?i)\.(jsonl?|ndjson|[ct]sv|parquet)(\.\w+)?$", str(config.get("data"))
    )
    if config.get("tokenizer") or not reads_rows:
        config["mlm"] = dict(config.get("mlm", {})) | {"vocab_size": None}


def upgrade_loader_data(data: list[str], tokens: int, fingerprints: list[str]) -> list[str]:
    """A `BlockLoader`'s state of version 0.1.0 knows an array only by its length."""
    return fingerprints if data == [str(tokens)] and len(fingerprints) == 1 else data


def files_without_a_list(
    folder: str, sizes: Mapping[str, Mapping[str, int]], read: Callable[[str], bytes]
) -> list[str]:
    """The files that are ours in a folder of version 1 or 2, and none for someone else's folder.

    `sizes` has those of the files in each of the run's folders that has no list. The last may be
    an upload that was cut off before its state.json. It is known by a file of tensors that is
    exactly as large as in the checkpoint before it.
    """
    *earlier, last = sorted(one for one in sizes if re.search(r"_\d{8}$", one)) or [""]
    before = earlier[-1:] if folder == last else []
    for other in [folder, *before]:
        alike = [name for name, _ in sizes[folder].items() & sizes[other].items()]
        if other == folder or any(name.endswith(".safetensors") for name in alike):
            with suppress(FileNotFoundError, ValueError, TypeError):
                state = dict(json.loads(read(f"{other}/{_STATE}")))
                if {"step", "shape", "config", "data_fingerprint"} <= state.keys():
                    return [*(state.get("checksums") or _FILES_OF_VERSION_1), _STATE]
    return []

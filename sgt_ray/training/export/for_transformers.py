"""A checkpoint as a folder that transformers loads."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from sgt_ray.blocks.manifest import CARD
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.export.card import write_card
from sgt_ray.training.export.tokenizer import class_to_load, exported_tokenizer
from sgt_ray.training.export.version_4 import for_version_4
from sgt_ray.training.library import explaining, transformers
from sgt_ray.training.objectives import prompting_for
from sgt_ray.training.run import lineage
from sgt_ray.training.tokenizing import with_stop_ids

_CONFIG = "config.json"


def write_transformers(checkpoint: Checkpoint, folder: Path, dtype: str) -> list[str]:
    """Gives any warnings."""
    model = checkpoint.model(torch.device("cpu")).to_transformers(checkpoint.state.longest_seq_len)
    prompting = prompting_for(checkpoint)
    tokenizer = exported_tokenizer(prompting)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token

    provenance, config = lineage.provenance(checkpoint), model.config.get_text_config()
    bos_id, stop_ids = tokenizer.bos_token_id, prompting.stop_ids
    if provenance.base_model:  # Its config has what it was published with.
        bos_id = getattr(config, "bos_token_id", None) if bos_id is None else bos_id
        declared = [getattr(config, "eos_token_id", None)]
        stop_ids = list(
            dict.fromkeys(stop_ids + with_stop_ids(prompting.encoder.tokenizer, declared).stop_ids)
        )
    had_several = isinstance(getattr(config, "eos_token_id", None), list)
    config.update(
        {"bos_token_id": bos_id, "eos_token_id": stop_ids if had_several else stop_ids[0]}
    )
    model.generation_config = transformers().GenerationConfig(
        bos_token_id=bos_id, eos_token_id=stop_ids, pad_token_id=tokenizer.pad_token_id
    )
    with explaining("Cannot write the export"):
        model.to(torch.bfloat16 if dtype == "bf16" else torch.float32).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # Their library lets only the owner read them.
        with suppress(OSError):  # Some network disks have no modes.
            shutil.copymode(folder / _CONFIG, weights)
    _add_to(folder / _CONFIG, for_version_4(json.loads((folder / _CONFIG).read_bytes())))
    _add_to(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    loading = class_to_load(folder, tokenizer)
    facts = type(model).__name__, model.num_parameters(), prompting.is_tuned, prompting.stop_text
    (folder / CARD).write_text(write_card(provenance, *facts, loading), "utf-8")
    if loading == "AutoTokenizer":
        return []
    return [
        f"Load its tokenizer with {loading}, as the card does: AutoTokenizer would give other ids."
    ]


def _add_to(file: Path, keys: dict[str, Any]) -> None:
    file.write_text(json.dumps(json.loads(file.read_bytes()) | keys, indent=2) + "\n")

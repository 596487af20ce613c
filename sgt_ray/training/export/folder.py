"""Writing an export's files."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from sgt_ray import storage
from sgt_ray.blocks import ownership
from sgt_ray.blocks.manifest import CARD, MANIFEST
from sgt_ray.blocks.reader import as_url
from sgt_ray.errors import SgtError
from sgt_ray.training.checkpoints import choose
from sgt_ray.training.checkpoints.checkpoint import FOR_WEIGHTS, Checkpoint
from sgt_ray.training.checkpoints.history import STATE
from sgt_ray.training.export.card import write_card
from sgt_ray.training.export.tokenizer import class_to_load, exported_tokenizer
from sgt_ray.training.export.version_4 import for_version_4
from sgt_ray.training.library import explaining, transformers
from sgt_ray.training.objectives import prompting_for
from sgt_ray.training.run import lineage
from sgt_ray.training.tokenizing import with_stop_ids

_CONFIG = "config.json"
# All that an export has, and what transformers would load along with it.
_LOADED = re.compile(
    r"((generation_|tokenizer_|adapter_)?config|tokenizer|special_tokens_map|added_tokens)\.json"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|README\.md"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)


def export(
    where: str | os.PathLike[str],
    to: str | os.PathLike[str],
    overwrite: bool,
    note: Callable[[str], None],
) -> list[str]:
    """Returns the files written. An earlier export goes only once this one is ready."""
    folder = as_url(to)
    earlier = _earlier_files(folder, overwrite)
    checkpoint, notes = choose.final(where, FOR_WEIGHTS)
    if not checkpoint.shape.causal:
        raise SgtError(
            f"{checkpoint.url} is a masked LM, and transformers has none of its shape. Only a "
            "causal LM is exported. In Python, `sgt_ray.training.load_model` loads either."
        )
    beside = folder if storage.is_local(folder) else None
    os.makedirs(beside or ".", exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as staging:
        for text in notes + _write(checkpoint, Path(staging)):
            note(text)
        files = storage.walk(staging)
        _replace(folder, files, earlier)
    return [f"{folder}/{name}" for name in sorted(files)]


def _replace(folder: str, files: Mapping[str, storage.File], earlier: Sequence[str]) -> None:
    """Nothing loads without the config, so that goes first and comes last."""
    storage.remove(earlier)
    for name, file in files.items():
        ownership.record(f"{folder}/{name}", storage.sha256(file))
    for name in sorted(files, key=lambda name: name == _CONFIG):
        if storage.is_local(folder):
            os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
            os.replace(files[name].url, f"{folder}/{name}")
        else:
            storage.copy(files[name], f"{folder}/{name}")


def _earlier_files(folder: str, overwrite: bool) -> list[str]:
    if folder.startswith("hf://"):
        raise SgtError(
            "--to must be a folder or an s3:// URL. `hf upload` takes a folder to the Hub."
        )
    names = storage.walk(folder)
    if STATE in names or MANIFEST in names:
        raise SgtError(f"{folder} is a checkpoint or a build's output. Choose another folder.")
    loaded = sorted(filter(_LOADED.fullmatch, names), key=lambda name: name != _CONFIG)
    earlier = [f"{folder}/{name}" for name in loaded]
    if earlier and not ownership.recorded_hashes(f"{folder}/{_CONFIG}"):  # Perhaps a tokenizer's.
        raise SgtError(
            f"{folder} holds {loaded[0]}, and sgt-ray has no record of an export there, so it is "
            "left alone. Move or delete it yourself, or give --to another folder."
        )
    ownership.claim(earlier, overwrite)
    return earlier


def _write(checkpoint: Checkpoint, folder: Path) -> list[str]:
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
        model.save_pretrained(folder)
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

"""Which token shards each output was made from, so that pruning a cache can spare them."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from sgt_ray import storage
from sgt_ray.blocks.claim import CLAIM
from sgt_ray.blocks.manifest import MANIFEST
from sgt_ray.blocks.ownership import exists
from sgt_ray.errors import SgtError
from sgt_ray.sources.choosing import CURATED
from sgt_ray.storage.retry import briefly

_RECORD = "token-shards.json"


def record_use(
    state: str, output: str, keys: Collection[str], only_if_missing: bool = False
) -> None:
    """Note in the cache which token shards an output is made from.

    `state` is the output's folder in the cache.
    """
    url, content = f"{state}/{_RECORD}", json.dumps({"output": output, "keys": sorted(keys)})
    if not only_if_missing:
        storage.write(url, content.encode(), durable=True)
        return
    with suppress(OSError):  # Looking at a finished output needs no right to write.
        if not exists(url):
            storage.write(url, content.encode(), durable=True)


def keys_of_outputs(cache: str, own_state: str, for_pruning: bool) -> set[str]:
    """Give the token shards of the outputs that are still where they were built."""
    files, keys = storage.walk(f"{cache}/builds"), set()
    receipts = (re.match(rf"([0-9a-f]{{32}})/([0-9a-f]{{32}}/|{_RECORD})", name) for name in files)
    for folder in sorted({found[1] for found in receipts if found}):
        state = f"{cache}/builds/{folder}"
        if f"{folder}/{_RECORD}" in files:
            record = json.loads(storage.read(f"{state}/{_RECORD}"))
            if _is_there(record["output"]):
                keys.update(record["keys"])
        elif for_pruning and state != own_state:
            raise SgtError(
                f"An output of sgt-ray 0.1.0 was built from {cache}, and does not say what it "
                f"needs. Run `sgt build` once on its recipe or, if it is gone, remove {state}."
            )
    return keys


def _is_there(output: str) -> bool:
    """Whether an output still exists. One that cannot be reached just now may well be."""
    with suppress(SgtError, OSError), briefly():
        return any(exists(f"{output}/{name}") for name in (MANIFEST, CLAIM, CURATED))
    return True

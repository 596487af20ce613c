"""The token shards that sgt-ray 0.1.0 cached. Their indexes have no `user_files`."""

import ast
import gzip
import json
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgt_ray.cleaning.filters import Cleaner
    from sgt_ray.pipeline.plan.corpus import TokenShard
    from sgt_ray.sources.shard import Shard

_READ_NO_FILES = {
    *("__future__", "collections", "dataclasses", "functools", "html", "itertools", "math"),
    *("re", "regex", "statistics", "string", "textwrap", "typing", "unicodedata"),
}
_CAN_READ = {"open", "__import__", "exec", "eval", "__builtins__"}


def upgrade_index(notes: dict[str, Any], bad_rows: bytearray) -> tuple[dict[str, Any], bytearray]:
    """Give an index's notes and its packed bad rows as they are written today."""
    notes = {"changed": {}, "matches": [], "user_files": None} | notes
    if isinstance(listed := notes["bad_rows"], list):
        reasons = Counter(reason for _, reason, _ in listed)
        notes["bad_rows"] = {"reasons": reasons, "first": listed[0] if listed else None}
        bad_rows = bytearray(gzip.compress(json.dumps(listed).encode() + b"\n") if listed else b"")
    return notes, bad_rows


def why_outdated(
    shard: "Shard",
    token_shard: "TokenShard",
    cleaner: "Cleaner | None",
    has_val: bool,
    read_start: Callable[[], bytes],
) -> str:
    """Say why a token shard must be made again, if it must. `read_start` gives the shard's."""
    if token_shard.user_files is None:
        if shard.format == "csv" and _may_be_misread(shard, read_start()):
            return "sgt-ray 0.1.0 may have misread a TSV's quotes, or a CSV's fence"
        if cleaner and "score" in cleaner.functions:
            return "sgt-ray 0.1.0 may have read a score function's dict by its keys"
    if has_val and token_shard.tally.changed and token_shard.original_hashes is None:
        source = shard.processing.cleaner
        return f"the cache does not say what the texts of {source!r} were before its filters"
    return ""


def _may_be_misread(shard: "Shard", start: bytes) -> bool:
    is_tsv = ".tsv" in shard.file.name.lower() or b"\t" in start
    return (is_tsv and shard.layout.quotes is None) or b"```" in start[:16] or b"~~~" in start[:16]


def may_read_files(code: bytes) -> bool:
    """Whether a module's answers could depend on a file, as far as its text shows."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            modules = {alias.name for alias in node.names}
        else:
            modules = {node.module or ""} if isinstance(node, ast.ImportFrom) else set()
        if {name.partition(".")[0] for name in modules} - _READ_NO_FILES:
            return True
        if isinstance(node, ast.Name) and node.id in _CAN_READ:
            return True
    return not code

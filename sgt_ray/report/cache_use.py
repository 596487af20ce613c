"""The table that `sgt cache` prints."""

from typing import TYPE_CHECKING

from sgt_ray import terminal

if TYPE_CHECKING:
    from sgt_ray.pipeline.pruning import CacheUse


def cache_table(use: "CacheUse") -> str:
    amounts = {
        "this recipe": use.this_recipe,
        "other builds, running now": use.running_builds,
        "other outputs": use.other_outputs,
        "other recipes, earlier filters and files": use.unused,
    }
    rows = [[who, f"{a.token_shards:,}", terminal.size(a.bytes)] for who, a in amounts.items()]
    size = sum(amount.bytes for amount in amounts.values()) + use.other_bytes
    rows += [["scratch files and receipts", "", terminal.size(use.other_bytes)]]
    rows += [["total", "", terminal.size(size)]]
    return f"{use.cache}\n" + terminal.table(["used by", "token shards", "size"], rows)


def cache_outcome(use: "CacheUse") -> str:
    unused = f"{use.unused.token_shards:,} token shard(s), {terminal.size(use.unused.bytes)}"
    if not use.unused.bytes:
        return "There is nothing to prune."
    if use.is_pruned:
        return f"Removed {unused}."
    return f"--prune would remove {unused}. Any recipe that needs them would tokenize again."

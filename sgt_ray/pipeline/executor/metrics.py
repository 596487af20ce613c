"""A build's counts as Ray metrics, for Prometheus and Grafana."""

from collections.abc import Mapping
from typing import Any

_MEANINGS = {
    "tokens": "Tokens read from the shards",
    "documents": "Documents read from the shards",
    "bad_rows": "Bad rows that were skipped",
    "blocks": "Blocks written that hold documents of the source",
    "block_tokens": "Tokens of the source's documents in the blocks written",
}
_counters: dict[str, Any] = {}


def register() -> None:
    """Make the counters. They belong to one Ray, so do that for each connection."""
    from ray.util.metrics import Counter

    _counters.update({n: Counter(f"sgt_{n}", text, ("source",)) for n, text in _MEANINGS.items()})


def add(source: str, amounts: Mapping[str, int]) -> None:
    for name, amount in amounts.items():
        if amount:
            _counters[name].inc(amount, {"source": source})

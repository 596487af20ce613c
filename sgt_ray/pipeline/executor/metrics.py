"""A build's counts as Ray metrics, for Prometheus and Grafana."""

from functools import cached_property
from typing import Any

_COUNTERS = {
    "tokens": "Tokens read from the shards",
    "documents": "Documents read from the shards",
    "bad_rows": "Bad rows that were skipped",
    "blocks": "Blocks written that hold documents of the source",
    "block_tokens": "Tokens of the source's documents in the blocks written",
}


class Metrics:
    @cached_property
    def _counters(self) -> dict[str, Any]:
        from ray.util.metrics import Counter

        return {name: Counter(f"sgt_{name}", text, ("source",)) for name, text in _COUNTERS.items()}

    def add(self, source: str, **amounts: int) -> None:
        for name, amount in amounts.items():
            if amount:
                self._counters[name].inc(amount, {"source": source})

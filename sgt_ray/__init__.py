"""Tokenize, mix and globally shuffle pretraining data on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sgt_ray.errors import SgtError

if TYPE_CHECKING:
    from sgt_ray.blocks.reader import Blocks
    from sgt_ray.curation.step import curate
    from sgt_ray.pipeline.build import build
    from sgt_ray.recipe import Recipe, Source, Stage
    from sgt_ray.verification.verify import verify

__all__ = ["Blocks", "Recipe", "SgtError", "Source", "Stage", "build", "curate", "verify"]

# Loaded on first use, so that `sgt --help` and readers of blocks pay only for what they need.
_HOMES = {
    "Blocks": "blocks.reader",
    "Recipe": "recipe",
    "Source": "recipe",
    "Stage": "recipe",
    "build": "pipeline.build",
    "curate": "curation.step",
    "verify": "verification.verify",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("sgt-ray")
    if name not in _HOMES:
        raise AttributeError(f"module 'sgt_ray' has no attribute {name!r}")
    return getattr(import_module(f"sgt_ray.{_HOMES[name]}"), name)

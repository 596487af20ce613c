"""Training on blocks. Only `ray_job` imports Ray."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from sgt_ray.errors import SgtError

if TYPE_CHECKING:
    from sgt_ray.training.api import load_model, train
    from sgt_ray.training.config import TrainConfig
    from sgt_ray.training.data.dataset import BlockDataset
    from sgt_ray.training.data.loader import BlockLoader
    from sgt_ray.training.data.mlm import MLMCollator
    from sgt_ray.training.data.sft import SFTDataset

__all__ = [
    "BlockDataset",
    "BlockLoader",
    "MLMCollator",
    "SFTDataset",
    "TrainConfig",
    "load_model",
    "train",
]

_HOMES = {
    "BlockDataset": "data.dataset",
    "BlockLoader": "data.loader",
    "MLMCollator": "data.mlm",
    "SFTDataset": "data.sft",
    "TrainConfig": "config",
    "load_model": "api",
    "train": "api",
}


def require(*packages: str) -> None:
    """Raise an error that names the extra to install, if any of these packages is missing."""
    if missing := [package for package in packages if not find_spec(package)]:
        extras = "train,transformers" if {"transformers", "gguf"} & {*missing} else "train"
        raise SgtError(
            f"This needs {', '.join(missing)}. Install sgt-ray again with an extra. "
            f'In a clone: pip install ".[{extras}]"'
        )


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that importing this package loads no torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'sgt_ray.training' has no attribute {name!r}")
    if name != "TrainConfig":
        require("torch", *(["safetensors", "tensorboard"] if _HOMES[name] == "api" else []))
    return getattr(import_module(f"sgt_ray.training.{_HOMES[name]}"), name)

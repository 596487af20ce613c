"""The models. `protocol` says what they all offer, and the rest of training knows only that."""

from sgt_ray.training.models.adapter import TransformersArchitecture
from sgt_ray.training.models.protocol import Architecture, Head, Hidden, LanguageModel, Role
from sgt_ray.training.models.sgt import SgtArchitecture

__all__ = ["ARCHITECTURES", "Architecture", "Head", "Hidden", "LanguageModel", "Role"]

ARCHITECTURES: dict[str, type[Architecture]] = {
    architecture.kind: architecture for architecture in (SgtArchitecture, TransformersArchitecture)
}

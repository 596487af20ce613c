"""The models. `protocol` says what they all offer, and the rest of training knows only that."""

from sgt_ray.training.models.adapter import AdapterShape
from sgt_ray.training.models.protocol import Head, Hidden, LanguageModel, Role, Shape
from sgt_ray.training.models.sgt import SgtShape

__all__ = ["SHAPES", "Head", "Hidden", "LanguageModel", "Role", "Shape"]

SHAPES: dict[str, type[Shape]] = {shape.kind: shape for shape in (SgtShape, AdapterShape)}

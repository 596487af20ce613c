"""Finding a recipe's weights by experiment. `step.mix` has the whole search, in order."""

from sgt_ray.mixing.law import fit

__all__ = ["fit"]

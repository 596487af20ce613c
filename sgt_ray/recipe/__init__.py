"""The recipe's settings, and what each of them decides."""

from sgt_ray.recipe.decides import Decides, ForBlocks, ForNeither, ForTokens, deciding, declaration
from sgt_ray.recipe.filters import Filters, Score
from sgt_ray.recipe.recipe import Format, Recipe, Source

__all__ = [
    "Decides",
    "Filters",
    "ForBlocks",
    "ForNeither",
    "ForTokens",
    "Format",
    "Recipe",
    "Score",
    "Source",
    "deciding",
    "declaration",
]

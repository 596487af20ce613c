"""The commits at which a build reads its Hub sources, kept so that it resumes on the same files."""

import json
from contextlib import suppress

from sgt_ray import storage
from sgt_ray.blocks.manifest import Manifest
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.cache import state_folder
from sgt_ray.recipe import Recipe


def recall(recipe: Recipe, overwrite: bool) -> dict[str, str]:
    """Those of the unfinished build or, unless it is to be replaced, of the finished one."""
    if any(path.startswith("hf://") for s in recipe.sources.values() for path in s.path):
        with suppress(FileNotFoundError, ValueError):
            return json.loads(storage.read(f"{state_folder(recipe)}/commits.json"))
        with suppress(SgtError):
            return {} if overwrite else Manifest.read(recipe.output).commits
    return {}


def record(recipe: Recipe, commits: dict[str, str]) -> None:
    if commits:
        storage.write(
            f"{state_folder(recipe)}/commits.json", json.dumps(commits).encode(), durable=True
        )
    else:
        storage.remove([f"{state_folder(recipe)}/commits.json"])

"""The commits at which a build reads its Hub sources, kept so that it resumes on the same files."""

import json
from collections.abc import Callable
from contextlib import suppress

from sgt_ray import storage
from sgt_ray.blocks.manifest import Manifest
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.tokenize.cache import state_folder
from sgt_ray.recipe import Recipe


def recall(recipe: Recipe, note: Callable[[str], None]) -> dict[str, str]:
    """Those of the unfinished build, or else of the finished one."""
    commits = {}
    if any(path.startswith("hf://") for s in recipe.sources.values() for path in s.path):
        try:
            commits = json.loads(storage.read(f"{state_folder(recipe)}/commits.json"))
        except (FileNotFoundError, ValueError):
            with suppress(SgtError):
                commits = Manifest.read(recipe.output).commits
    for repo, commit in commits.items():
        note(
            f"{repo} stays at the commit {commit[:12]}. A build with --overwrite takes the newest."
        )
    return commits


def record(recipe: Recipe, commits: dict[str, str]) -> None:
    if commits:
        storage.write(
            f"{state_folder(recipe)}/commits.json", json.dumps(commits).encode(), durable=True
        )
    else:
        storage.remove([f"{state_folder(recipe)}/commits.json"])

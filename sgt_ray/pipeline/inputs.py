"""A recipe, resolved: its tokenizer, its shards, and the ids that tell builds apart."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from sgt_ray import storage
from sgt_ray.blocks.manifest import Manifest
from sgt_ray.cleaning.filters import Cleaner
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.tokenize.cache import Cache, digest, state_folder
from sgt_ray.recipe import Recipe
from sgt_ray.sources.listing import as_shards, find_files, hub_commits
from sgt_ray.sources.shard import Reading, Shard
from sgt_ray.tokenizer import Tokenizer, fetch_tokenizer

# The keys that decide a build's blocks. A new key may join only where its value is not the default,
# or earlier outputs would no longer be recognised.
_RECIPE_KEYS = ("seed", "block_tokens", "total_tokens", "validation_tokens", "dedup")
_SOURCE_KEYS = ("path", "weight", "max_epochs", "text_field", "format", "encoding", "filters")


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    tokenizer: Tokenizer
    reading: Reading
    shards: dict[str, list[Shard]]
    cleaners: dict[str, Cleaner]
    """By digest."""
    commits: dict[str, str]

    @classmethod
    def resolve(
        cls, recipe: Recipe, note: Callable[[str], None], known_commits: Mapping[str, str]
    ) -> "Inputs":
        commits = hub_commits(recipe, known_commits)
        files = find_files(recipe, commits, note)
        tokenizer = fetch_tokenizer(recipe.tokenizer, recipe.eos_token)
        block_bytes = recipe.block_tokens * tokenizer.dtype.itemsize
        if recipe.scratch_limit < block_bytes:
            raise SgtError(
                f"scratch_limit is {recipe.scratch_limit:,} bytes, and one block takes "
                f"{block_bytes:,}. Raise it, or lower `block_tokens`."
            )
        reading = Reading(
            recipe.on_bad_row == "skip",
            recipe.max_line_bytes,
            tokenizer.eos_id,
            tokenizer.vocab_size,
        )
        shards = {}
        cleaners: dict[str, Cleaner] = {}
        for name, source in recipe.sources.items():
            cleaner = Cleaner.load(source.filters) if source.filters else None
            cleaners |= {cleaner.digest: cleaner} if cleaner else {}
            filters = cleaner.digest if cleaner else ""
            shards[name] = as_shards(name, source, files[name], reading, filters)
        return cls(recipe, tokenizer, reading, shards, cleaners, commits)

    @cached_property
    def cache(self) -> Cache:
        tokenizer = self.tokenizer
        identity = f"{tokenizer.sha256}-{tokenizer.eos_id}"
        return Cache(self.recipe.cache, identity, tokenizer.dtype.itemsize)

    @cached_property
    def recipe_id(self) -> str:
        settings = self.recipe.public()
        sources = [
            [name, [source[key] for key in _SOURCE_KEYS]]
            for name, source in settings["sources"].items()
        ]
        return digest([self.cache.tokenizer, [settings[key] for key in _RECIPE_KEYS], sources])

    @cached_property
    def build_id(self) -> str:
        files = [
            [[s.file.name, s.version, s.filters] for s in shards] for shards in self.shards.values()
        ]
        return digest([self.recipe_id, files])


def recall_commits(recipe: Recipe, note: Callable[[str], None]) -> dict[str, str]:
    """The Hub commits that the unfinished build read, or else the finished one."""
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


def record_commits(recipe: Recipe, commits: dict[str, str]) -> None:
    if commits:
        storage.write(
            f"{state_folder(recipe)}/commits.json", json.dumps(commits).encode(), durable=True
        )
    else:
        storage.remove([f"{state_folder(recipe)}/commits.json"])

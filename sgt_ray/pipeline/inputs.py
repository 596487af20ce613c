"""The list step: a recipe's tokenizer, shards and filters, found and pinned down."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from sgt_ray import storage
from sgt_ray.blocks.manifest import Manifest
from sgt_ray.cleaning.exams.reading import Exams, read_exams
from sgt_ray.cleaning.filters import Cleaner
from sgt_ray.errors import SgtError
from sgt_ray.pipeline import identity
from sgt_ray.pipeline.identity import Ids
from sgt_ray.pipeline.tokenize.cache import Cache
from sgt_ray.progress import watching
from sgt_ray.recipe import Filters, Recipe
from sgt_ray.sources.listing import as_shards, find_files, hub_commits, hub_repos
from sgt_ray.sources.overlap import reached_twice
from sgt_ray.sources.shard import Reading, Shard
from sgt_ray.sources.splits import evaluation_splits
from sgt_ray.storage import File
from sgt_ray.tokenizer import Tokenizer, fetch_tokenizer


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    tokenizer: Tokenizer
    shards: dict[str, list[Shard]]
    """By source."""
    cleaners: dict[str, Cleaner]
    """By source, for those that have filters."""
    commits: dict[str, str]
    exams: Exams

    @property
    def reading(self) -> Reading:
        return _reading(self.recipe, self.tokenizer)

    @property
    def cache(self) -> Cache:
        tokenizer = self.tokenizer
        tokenizer_id = f"{tokenizer.sha256}-{tokenizer.eos_id}"
        return Cache(self.recipe.cache, tokenizer_id, tokenizer.dtype.itemsize)

    @property
    def cache_keys(self) -> set[str]:
        return self.cache.keys(shard for shards in self.shards.values() for shard in shards)

    @property
    def urls(self) -> dict[str, list[str]]:
        """By source, what its workers read: the shards, and then any model from the Hub."""
        urls = {name: [shard.file.url for shard in some] for name, some in self.shards.items()}
        for name, cleaner in self.cleaners.items():
            if cleaner.classifier:
                urls[name] += cleaner.classifier.hub_urls
        return urls

    @property
    def warnings(self) -> list[str]:
        twice = reached_twice(self.shards, self.recipe.drops_copies)
        return [*twice, *evaluation_splits(self.shards)]

    @property
    def ids(self) -> Ids:
        """The build's id knows a filter's files by content alone. The recipe's has their names,
        so that editing one builds again in place, while pointing at another is another recipe.
        """
        used = {name: cleaner for name, cleaner in self.cleaners.items() if cleaner.digest}
        digests = {name: cleaner.digest for name, cleaner in used.items()}
        by_name = self._ids({name: own.with_file_names for name, own in used.items()}, digests)
        by_content = self._ids({name: own.placeless for name, own in used.items()}, digests)
        return Ids(by_name.recipe, by_content.build)

    def released_ids(self, manifest: Manifest | None) -> list[Ids]:
        """The ids that the first release gave this build, which named where filters' files lie.

        They may have lain where they do now, or where the output's manifest says.
        """
        recipes = [self.recipe.public(), *([manifest.recipe] if manifest else [])]
        found = []
        for recipe in recipes:
            filters, digests = {}, {}
            for name, cleaner in self.cleaners.items():
                places = recipe["sources"].get(name, {}).get("filters") or {}
                filters[name], digests[name] = cleaner.as_released(places)
            found.append(self._ids(filters, digests))
        return found

    def _ids(self, filters: Mapping[str, dict], digests: Mapping[str, str]) -> Ids:
        exams = self.exams.digest
        shards = [
            [(one.file.name, one.version, digests.get(name, "") + exams) for one in some]
            for name, some in self.shards.items()
        ]
        return identity.ids(self.recipe, self.cache.tokenizer, filters, shards)


def list_inputs(recipe: Recipe, note: Callable[[str], None], newest: bool = False) -> Inputs:
    """Hub sources stay at the commits of an earlier run, unless the `newest` are asked for."""
    files, commits = list_files(recipe, note, newest)
    tokenizer = fetch_tokenizer(recipe.tokenizer, recipe.eos_token, recipe.bos_token)
    block_bytes = recipe.block_tokens * tokenizer.dtype.itemsize
    if recipe.scratch_limit < block_bytes:
        raise SgtError(
            f"scratch_limit is {recipe.scratch_limit:,} bytes, and one block takes "
            f"{block_bytes:,}. Raise it, or lower `block_tokens`."
        )
    reading = _reading(recipe, tokenizer)
    exams = read_exams(recipe.decontaminate, commits, reading, note)
    shards, cleaners = list_shards(recipe, files, reading, note, exams.digest)
    return Inputs(recipe, tokenizer, shards, cleaners, commits, exams)


def list_files(
    recipe: Recipe, note: Callable[[str], None], newest: bool = False
) -> tuple[dict[str, list[File]], dict[str, str]]:
    """Each source's files, and the commit of each Hub repo."""
    repos = hub_repos([*recipe.sources.values(), *(exam.source() for exam in recipe.decontaminate)])
    commits = hub_commits(repos, _recall_commits(recipe, note) if repos and not newest else {})
    ours = [f"{recipe.output}/", *recipe.cache_folders]
    return find_files(recipe.sources, commits, ours, note), commits


def list_shards(
    recipe: Recipe,
    files: Mapping[str, list[File]],
    reading: Reading,
    note: Callable[[str], None],
    exams: str = "",
) -> tuple[dict[str, list[Shard]], dict[str, Cleaner]]:
    shards, cleaners = {}, {}
    for name in files:
        source = recipe.sources[name]
        marks = {"options": identity.token_options(recipe, source, exams)}
        if source.filters:
            cleaner = cleaners[name] = _load_cleaner(name, source.filters, note)
            marks |= {"filters": cleaner.digest, "released_filters": cleaner.as_released({})[1]}
            marks["cleaner"] = name if cleaner.digest else ""
        found = as_shards(name, source, files[name], reading)
        shards[name] = [replace(shard, **marks) for shard in found]  # type: ignore[arg-type]
    return shards, cleaners


def _load_cleaner(source: str, filters: Filters, note: Callable[[str], None]) -> Cleaner:
    with watching("list", lambda: f"the filters of {source!r} to load", note):
        return Cleaner.load(filters)


def _reading(recipe: Recipe, tokenizer: Tokenizer) -> Reading:
    return Reading(
        recipe.on_bad_row == "skip",
        recipe.max_line_bytes,
        tokenizer.eos_id,
        tokenizer.vocab_size,
        recipe.max_bad_row_share,
        tokenizer.document_bos_id,
    )


def state_folder(cache: str, output: str) -> str:
    """Where the cache keeps what it knows of one output."""
    return f"{cache}/builds/{identity.digest(output)}"


def _recall_commits(recipe: Recipe, note: Callable[[str], None]) -> dict[str, str]:
    """Those of the unfinished build, or else of the finished one."""
    commits = {}
    try:
        state = state_folder(recipe.cache, recipe.output)
        commits = json.loads(storage.read(f"{state}/commits.json"))
    except (FileNotFoundError, ValueError):
        with suppress(SgtError):
            commits = Manifest.read(recipe.output).commits
    for repo, commit in commits.items():
        note(
            f"{repo} stays at the commit {commit[:12]}. A build with --overwrite takes the newest."
        )
    return commits


def record_commits(state: str, commits: Mapping[str, str]) -> None:
    """Keep them until the manifest has them, so that a build resumes on the same files."""
    if commits:
        storage.write(f"{state}/commits.json", json.dumps(commits).encode(), durable=True)
    else:
        storage.remove([f"{state}/commits.json"])

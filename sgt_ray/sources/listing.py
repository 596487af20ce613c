"""A recipe's paths to its shards."""

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from sgt_ray import storage
from sgt_ray.errors import SgtError, redact
from sgt_ray.recipe import Decides, Format, Source, deciding
from sgt_ray.sources import jsonl, refuse_lfs_pointer, tokens
from sgt_ray.sources.compression import compression_of
from sgt_ray.sources.shard import Reading, Shard
from sgt_ray.sources.version import version_of
from sgt_ray.storage import File

_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".npy": "tokens",
}
_HUB_REPO = re.compile(r"^(hf://datasets/[^/]+/[^/@]+)(@[^/]+)?")


def hub_repos(sources: Iterable[Source]) -> list[str]:
    """Each hf://datasets/OWNER/REPO[@REVISION] among the sources' paths."""
    paths = (path for source in sources for path in source.path)
    return list(dict.fromkeys(repo[0] for path in paths if (repo := _HUB_REPO.match(path))))


def hub_commits(repos: Sequence[str], known: Mapping[str, str]) -> dict[str, str]:
    """The commit behind each repo, asked of the Hub if unknown."""
    if known.keys() >= set(repos):
        return {repo: known[repo] for repo in repos}
    from sgt_ray.storage import hub

    return {repo: known.get(repo) or hub.commit_of(repo) for repo in repos}


def find_files(
    sources: Mapping[str, Source],
    commits: Mapping[str, str],
    ours: Sequence[str],
    note: Callable[[str], None],
) -> dict[str, list[File]]:
    """Each source's input files, sorted by name. `ours` are the folders that the build writes."""
    found = {}
    for name, source in sources.items():
        files: dict[str, File] = {}
        for written in source.path:
            path = _HUB_REPO.sub(lambda repo: f"{repo[1]}@{commits[repo[0]]}", written)
            # What we write under a source's folder is not its data, unless the path points there.
            inner = tuple(folder for folder in ours if not f"{path}/".startswith(folder))
            matches = [file for file in storage.match(path) if not file.url.startswith(inner)]
            if not matches:
                raise SgtError(f"sources.{name}.path: {redact(written)} matches no file.")
            if matches[0].url == path and matches[0].name.lower().endswith(".txt"):
                matches = _listed_files(matches[0])
            else:
                matches = _data_files(matches, path, name, source, note)
            files |= {file.url: file for file in matches}
        found[name] = sorted(_named_apart(files.values()), key=lambda file: file.name)
    return found


def _listed_files(listing: File) -> list[File]:
    """A .txt file that is named as a source lists URLs, one on each line."""
    urls = []
    with io.TextIOWrapper(storage.open_file(listing), "utf-8-sig", "replace") as lines:
        for number, line in enumerate(map(str.strip, lines), 1):
            if line.startswith(("http://", "https://", "s3://")):
                urls.append(line)
            elif line and not line.startswith("#"):
                raise SgtError(
                    f"{listing.name}, line {number}: not an http(s):// or s3:// URL. A .txt file "
                    "is read as a list of URLs, in UTF-8. Documents must be in JSONL or Parquet."
                )
    if not urls:
        raise SgtError(f"{listing.name} lists no URL.")
    return storage.each(urls[0], storage.stat, urls)


def _named_apart(files: Iterable[File]) -> Iterator[File]:
    """Names leave out a URL's query, so number the files that differ in nothing else."""
    seen: Counter[str] = Counter()
    for file in files:
        seen[file.name] += 1
        yield replace(file, copy=seen[file.name]) if seen[file.name] > 1 else file


def as_shards(name: str, source: Source, files: list[File], reading: Reading) -> list[Shard]:
    shards = [_shard(file, source) for file in files]
    token_files = [shard for shard in shards if shard.format == "tokens"]
    if not token_files:
        return shards
    if len(token_files) < len(shards):
        raise SgtError(
            f"sources.{name} holds both text and token files, such as {token_files[0].file.name}. "
            "Choose with `format: jsonl`, `format: parquet` or `format: tokens`."
        )
    if source.filters and deciding(source.filters, Decides.TOKENS):
        raise SgtError(f"sources.{name}.filters: filters need text, and these are token files.")
    for shard in shards:
        refuse_lfs_pointer(shard.file)
    return tokens.link(shards, reading)


def holds_tokens(source: Source, files: Iterable[File]) -> bool:
    return all((source.format or _format_of(file)) == "tokens" for file in files)


def _format_of(file: File) -> Format | None:
    stem, suffix = os.path.splitext(file.name.lower())
    if compression_of(suffix):
        return "jsonl" if _FORMATS.get(os.path.splitext(stem)[1]) == "jsonl" else None
    return _FORMATS.get(suffix)


def _data_files(
    matches: list[File], path: str, name: str, source: Source, note: Callable[[str], None]
) -> list[File]:
    """Pick the shards out of a folder or a glob, and say what is left."""
    # Hidden files and folders, such as .git, count only where the path itself names them.
    matches = [file for file in matches if file.name.count("/.") <= path.count("/.")]
    wanted = [source.format] if source.format else _FORMATS.values()
    named = [file for file in matches if _format_of(file) in wanted]
    # Beside real shards, a bare .json is metadata, such as state.json or dataset_info.json.
    chosen = [file for file in named if not file.name.lower().endswith(".json")] or named
    if not chosen and source.format:
        chosen = matches
    if not chosen:
        raise SgtError(
            f"sources.{name}.path: nothing at {redact(path)} is named like a shard (.jsonl, "
            ".jsonl.gz, .json.gz, .parquet, .npy and so on). To read it anyway, set `format`."
        )
    if left := sorted(os.path.basename(file.name) for file in set(matches) - set(chosen)):
        examples = ", ".join(left[:5]) + (", ..." if len(left) > 5 else "")
        note(
            f"{name}: not reading {len(left):,} file(s) that are not named like shards: {examples}"
        )
    return chosen


def _shard(file: File, source: Source) -> Shard:
    format = source.format or _format_of(file) or "jsonl"
    plain_lines = not compression_of(file.name) and jsonl.is_utf8(source.encoding)
    return Shard(
        file,
        version_of(file),
        format,
        source.text_field,
        source.encoding,
        splittable=file.has_ranges and (format == "parquet" or (format == "jsonl" and plain_lines)),
    )

"""A recipe's paths to its shards."""

import os
from collections.abc import Callable

import xxhash

from sgt_ray import storage
from sgt_ray.errors import SgtError, redact
from sgt_ray.recipe import Format, Recipe, Source
from sgt_ray.sources import jsonl, refuse_lfs_pointer, tokens
from sgt_ray.sources.compression import compression_of
from sgt_ray.sources.shard import Reading, Shard
from sgt_ray.storage import File

_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".npy": "tokens",
}
_EDGE_BYTES = 4096


def find_files(recipe: Recipe, note: Callable[[str], None]) -> dict[str, list[File]]:
    """Each source's input files, sorted by name."""
    ours = (f"{recipe.output}/", f"{recipe.cache_folder}/")
    found = {}
    for name, source in recipe.sources.items():
        files: dict[str, File] = {}
        for path in source.path:
            matches = [file for file in storage.match(path) if not file.url.startswith(ours)]
            if not matches:
                raise SgtError(f"sources.{name}.path: {redact(path)} matches no file.")
            files |= {file.url: file for file in _data_files(matches, path, name, source, note)}
        found[name] = sorted(files.values(), key=lambda file: file.name)
    return found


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
    for shard in shards:
        refuse_lfs_pointer(shard.file)
    return tokens.link(shards, reading)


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
        _version(file),
        format,
        source.text_field,
        source.encoding,
        splittable=format == "parquet" or (format == "jsonl" and plain_lines),
    )


@storage.retrying
def _version(file: File) -> str:
    if not storage.is_local(file.url):
        return f"{file.size}-{file.stamp}"
    # Copies keep modification times. An archive's last bytes hold the checksum of its content.
    with storage.open_file(file) as stream:
        edges = stream.read(_EDGE_BYTES)
        stream.seek(max(file.size - _EDGE_BYTES, 0))
        return f"{file.size}-{file.stamp}-{xxhash.xxh3_64_hexdigest(edges + stream.read())}"

"""What a file's name says: its format, and whether it is one of a folder's shards."""

import os
import re
from collections.abc import Sequence

from sgt_ray.recipe import Format, Source
from sgt_ray.sources.compression import compression_of
from sgt_ray.storage import File

_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".npy": "tokens",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
    ".warc": "warc",
    ".wet": "warc",
}
_METADATA = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SURELY_DATA, _WARC, _WET, _BARE_JSON, _ARROW, _CSV, _SURELY_METADATA = range(7)
PAGE = re.compile(r"(?i)\.[sx]?html?(\.(gz|zstd?|bz2|xz))?$")
_BESIDE_PAGES = re.compile(
    r"(?i)\.(css|m?js|json|map|txt|md|pdf|zip|png|jpe?g|gif|svg|ico|webp|avif|woff2?|[ot]tf|eot"
    r"|mp[34]|webm|mov|wav|ogg)$"
)
CODE = re.compile(r"(?i)\.(py|[jt]sx?|java|go|rs|c|cc|cpp|cs|h|hpp|rb|php|kt|swift|scala|sh|sql)\b")
_NOTES = re.compile(r"\.(md|txt|ya?ml|log|json|csv(\.gz)?)$|/(readme|licen[cs]e)$", re.IGNORECASE)


def format_of(file: File) -> Format | None:
    stem, suffix = os.path.splitext(file.name.lower())
    if compression_of(suffix):
        inner = _FORMATS.get(os.path.splitext(stem)[1])
        return inner if inner in ("jsonl", "csv", "warc") else None
    return _FORMATS.get(suffix)


def stated_format(source: Source) -> Format | None:
    return "tokens" if source.dtype else source.format


def is_metadata(file: File) -> bool:
    return _rank(file) == _SURELY_METADATA


def shards_among(files: Sequence[File], format: Format | None) -> list[File]:
    """The files that are named like shards: of this format, or else of the likeliest kind."""
    if format == "html":
        return [file for file in files if not (_BESIDE_PAGES.search(file.name) or format_of(file))]
    named = [file for file in files if (own := format_of(file)) and format in (None, own)]
    if format == "tokens" and not named:
        return [file for file in files if not _NOTES.search(file.name)]
    best = min(map(_rank, named), default=_SURELY_DATA)
    if best == _BARE_JSON:  # Among such files, state.json is one more.
        return [file for file in named if file.name.lower().endswith(".json")]
    return [file for file in named if _rank(file) == best] or (list(files) if format else [])


def _rank(file: File) -> int:
    """How unlikely a file is to be a shard, by its name.

    Beside shards of a lower rank, a file is taken for their metadata.
    """
    name = file.name.lower().rpartition("/")[2]
    # `datasets` keeps the results of `map` and `filter` beside the data, as cache-*.arrow.
    if name in _METADATA or (name.startswith("cache-") and name.endswith(".arrow")):
        return _SURELY_METADATA
    if name.endswith(".json"):
        return _BARE_JSON
    if format_of(file) == "warc":  # A WET file has the text of the WARC file beside it.
        return _WET if ".wet" in name else _WARC
    return {"arrow": _ARROW, "csv": _CSV}.get(str(format_of(file)), _SURELY_DATA)

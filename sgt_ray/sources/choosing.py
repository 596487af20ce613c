"""Which of the files in a folder, or of a glob, are a source's shards, and why the rest are not."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median

from sgt_ray import sources, storage
from sgt_ray.blocks.claim import CLAIM
from sgt_ray.errors import SgtError
from sgt_ray.recipe import Source
from sgt_ray.sources.compression import plain_chunks
from sgt_ray.sources.naming import format_of, is_metadata, shards_among, stated_format
from sgt_ray.sources.shard import Layout, Reading, Shard
from sgt_ray.sources.splits import evaluation_files
from sgt_ray.storage import File

CURATED = ".sgt-curated.json"
"""The file that marks a folder as the output of `sgt curate`, as `CLAIM` does a build's."""
REASONS = {
    "evaluation_split": "named like a test or validation split. To read them, name them in `path`",
    "maybe_split": "that may be a test or validation split. To read them, name them in `path`",
    "hidden": "that are hidden. To read them, name them in `path`",
    "link": "that are links to files that are read. To read them again: `allow: [repeated_files]`",
    "earlier_output": "that a build wrote. To read them, name their folder in `path`",
    "unread": "that may hold data",
    "no_data": "that are not named like its shards. `format` and `path` choose which are read",
}
"""Why a file is left out: the manifest's word, and how a sentence about such files goes on."""

_OF_AN_OUTPUT = re.compile(
    r"(.*)/((train|val)/block_\d+\.(npy|parquet)|(dropped|rejects)\.jsonl|matches\.parquet"
    r"|(manifest|tokenizer)\.json|report\.html)"
)
_OF_A_CACHE = re.compile(
    r"(.*)/(builds/[0-9a-f]{32}/.*"
    r"|tokens/[0-9a-f]{32}\.(tokens|index|\d+\.minhash|\w{32}\.verdicts)"
    r"|text/[0-9a-f]{32}\.(pages|scores))"
)
_OF_A_CURATION = re.compile(
    r"(.*)/(data/[^/]+/part-\d+\.[\w.]+|dropped/[^/]+\.parquet|recipe\.yaml|README\.md|report\.html)"
)
_MARKS = {_OF_AN_OUTPUT: CLAIM, _OF_A_CURATION: CURATED, _OF_A_CACHE: None}
_PACKED = re.compile(
    r"\.((jsonl|ndjson|parquet|[ct]sv)\.(?!crc|idx|index|md5|sha|lock|json|meta)\w+"
    r"|zip|tar|tgz|7z|rar|lz4|xlsx?)(\.\w+)?$"
)
_ABOUT_THE_DATA = re.compile(
    r"^(readme|licen[cs]e|notice|change(s|log)|citation|makefile|requirements|urls|paper)\b"
    r"|^((data(set)?|files?)[-_.]?)?(stats|statistics|index|info|summary|card|sheet)\.\w+$"
    r"|(?<![a-z])(meta(data)?|manifest|config|schema|tokenizer|vocab|merges|(md5|sha\d*|check)sums?)(?![a-z])"
    r"|\.(ya?ml|toml|log|py|sh|ipynb|png|jpe?g|gif|svg|crc|idx|md5|sha\d*|lock|cff|bib)$"
)
_LEAST_DATA_BYTES = 1000
_NAMED_FILES = 5
_PEEKING = Reading(skip_bad_rows=True, max_line_bytes=256_000_000, eos_id=-1, vocab_size=0)


@dataclass
class Listing:
    """A listing is the files that a source's paths lead to: those to read, and those left out."""

    files: list[File] = field(default_factory=list)
    left_out: dict[str, list[File]] = field(default_factory=lambda: defaultdict(list))
    """The files that are not read, by one of the `REASONS`."""

    def leave_out(self, reason: str, files: Iterable[File]) -> None:
        if unwanted := set(files):
            self.left_out[reason] += [file for file in self.files if file in unwanted]
            self.files = [file for file in self.files if file not in unwanted]


def is_about_the_data(file: File) -> bool:
    """Whether its name is that of a README, a list of checksums or other metadata."""
    return is_metadata(file) or bool(_ABOUT_THE_DATA.search(file.name.lower().rpartition("/")[2]))


def describe_left_out(reason: str, files: Sequence[File]) -> str:
    return f"{len(files):,} file(s), such as {some_names(files)}, {REASONS[reason]}"


def some_names(files: Sequence[File]) -> str:
    return ", ".join(file.name.rpartition("/")[2] for file in files[:_NAMED_FILES])


def choose(matches: Sequence[File], path: str, source: Source, is_exam: bool = False) -> Listing:
    """Sort what a folder or a glob matches into shards and files that are left out.

    An exam is meant to have a test split, so it keeps that.
    """
    # Hidden files and folders, such as .git, count only where the path itself names them.
    listing = Listing([file for file in matches if file.name.count("/.") <= path.count("/.")])
    if hidden := [file for file in set(matches) - set(listing.files) if _is_hidden_data(file)]:
        listing.left_out["hidden"] = hidden
    listing.leave_out("earlier_output", written_by_builds(listing.files, path))
    if not is_exam:
        splits, doubtful = evaluation_files(listing.files, path, source.has_a_file_each)
        listing.leave_out("evaluation_split", splits)
        listing.leave_out(
            "maybe_split", doubtful.intersection(shards_among(listing.files, stated_format(source)))
        )
    likeliest = shards_among(listing.files, stated_format(source))
    others = list(set(listing.files) - set(likeliest))
    if is_exam or stated_format(source) or not likeliest or format_of(likeliest[0]) == "tokens":
        listing.leave_out("no_data", others)
        return listing
    if format_of(likeliest[0]) == "warc":
        stems = {file.name.rpartition("/")[2].partition(".warc")[0] for file in likeliest}
        derived = {f for f in others if f.name.rpartition("/")[2].partition(".warc")[0] in stems}
        listing.leave_out("no_data", derived)  # Such as a WET file, which has the same pages.
        others = list(set(others) - derived)
    verdicts = storage.each(path, lambda file: _has_the_text(file, source), others)
    others = [file for file, has_text in zip(others, verdicts, strict=True) if not has_text]
    listing.leave_out("unread", _may_hold_data(others, likeliest))
    listing.leave_out("no_data", set(others) & set(listing.files))
    return listing


def written_by_builds(files: Iterable[File], path: str) -> list[File]:
    """The files that belong to an output, a curation or a cache, unless `path` leads into it."""
    by_folder = defaultdict(list)
    for file in files:
        for pattern, mark in _MARKS.items():
            if (found := pattern.fullmatch(file.url)) and not f"{path}/".startswith(f"{found[1]}/"):
                by_folder[found[1], mark].append(file)
    written = []
    for (folder, mark), some in by_folder.items():
        with suppress(FileNotFoundError):
            if mark:
                storage.stat(f"{folder}/{mark}")  # Without its mark, the folder is not ours.
            written += some
    return written


def _has_the_text(file: File, source: Source) -> bool:
    """Whether a file that is often only metadata has the column that the source reads."""
    if is_metadata(file) or (format := format_of(file)) is None:
        return False
    with suppress(SgtError):
        if format != "jsonl":
            layout = Layout(source.text_field, source.encoding, quotes=source.quotes)
            shard = Shard(file, "", format, layout)
            return source.text_field in sources.column_names(shard, _PEEKING)
        # By its bytes, so that a file counts even if its first rows are damaged.
        key = re.escape(source.text_field.rpartition(".")[2])
        with storage.open_file(file) as stream:
            chunks = plain_chunks(storage.chunks(stream), file.name)
            start = next(filter(None, chunks), b"")
        return bool(re.search(rf'"{key}"\s*:\s*"', start.decode(source.encoding, "replace")))
    return False


def _is_hidden_data(file: File) -> bool:
    return bool(format_of(file)) and not re.search(r"/\.(_|git/|sgt-|cache/|ipynb_)", file.name)


def _may_hold_data(others: Sequence[File], shards: Sequence[File]) -> list[File]:
    """The files among `others` that look like data.

    Those are archives, files about as large as a shard, and many small ones of one kind.
    """
    by_ending, found = defaultdict(list), []
    for file in others:
        name = file.name.lower().rpartition("/")[2]
        if file.size and _PACKED.search(name):
            found.append(file)
        elif not is_about_the_data(file):
            by_ending[os.path.splitext(name)[1]].append(file)
    sizes = [file.size for file in shards]
    large, much = (max(size / 2, _LEAST_DATA_BYTES) for size in (median(sizes), sum(sizes)))
    for some in by_ending.values():
        is_much = sum(file.size for file in some) >= much
        found += [file for file in some if is_much or file.size >= large]
    return found

"""Which files of rows a config's paths lead to, and which of them are not trained on."""

from typing import NamedTuple

from sgt_ray.errors import SgtError
from sgt_ray.sources.choosing import some_names
from sgt_ray.sources.tables import list_files
from sgt_ray.training.config import TrainConfig, paths_in

_WHY_NOT_READ = {
    "evaluation_split": "named like a test or validation split",
    "hidden": "that are hidden",
    "link": "that are links to files that are read",
    "earlier_output": "that a build wrote",
    "no_data": "that are not named like files of rows",
}
_DOUBTS = {
    "maybe_split": "may be a test or validation split",
    "unread": "may hold rows, but not as JSON, CSV, TSV, Parquet or Arrow",
}


class RowFiles(NamedTuple):
    """These are the URLs of a run's files, and what to tell the user of any that are left out."""

    trained: list[str]
    held_out: list[str]
    notes: list[str]


def find_row_files(config: TrainConfig) -> RowFiles:
    listing, held_out = list_files(paths_in(config.data), "data", is_trained_on=True), []
    if paths := paths_in(config.validation_data):
        held_out = [file.url for file in list_files(paths, "validation_data").files]
    notes = []
    for reason, all_files in listing.left_out.items():
        if not (files := [file for file in all_files if file.url not in held_out]):
            continue
        found = f"{len(files):,} file(s), such as {some_names(files)},"
        if reason in _DOUBTS:
            raise SgtError(f"data: {found} {_DOUBTS[reason]}. List the files to train on.")
        notes.append(f"data: not reading {found} {_WHY_NOT_READ[reason]}.")
    urls = [file.url for file in listing.files]
    trained = [url for url in urls if url not in held_out] or urls
    if len(trained) < len(urls):
        notes.append("data: not training on the files that `validation_data` names.")
    return RowFiles(trained, held_out, notes)

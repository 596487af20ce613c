"""Which held-out documents a model has been trained on, as far as our records show.

A document counts if it is from the same row of the same file as one that a step has read from.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sgt_ray.blocks.manifest import Manifest, fingerprint
from sgt_ray.blocks.published import LOCAL
from sgt_ray.blocks.reader import Blocks
from sgt_ray.errors import SgtError
from sgt_ray.sources.shard import without_commit
from sgt_ray.sources.version import content_key
from sgt_ray.storage.retry import briefly
from sgt_ray.training.checkpoints.state import ServedData


@dataclass
class Origins:
    """Origins are the files and rows that some held-out documents came from."""

    rows: dict[str, dict[int, list[int]]] = field(default_factory=dict)
    """The documents' numbers, by a file's name and then by the row in it."""
    files: dict[str, str] = field(default_factory=dict)
    """The `content_key` of each file, where it is known."""
    validation_id: str | None = None

    @classmethod
    def of(cls, val: Blocks) -> Self:
        manifest = val.manifest
        origins = cls(
            {}, _content_keys(manifest) | manifest.validation_files, manifest.validation_id
        )
        for number, document in enumerate(val.between(0, len(val))):
            origins.add(document.shard, document.row, number)
        return origins

    def add(self, file: str, row: int, number: int) -> None:
        self.rows.setdefault(file, {}).setdefault(row, []).append(number)


def seen_documents(runs: Sequence[ServedData], held_out: Origins) -> set[int]:
    """Give the numbers of the held-out documents that these runs were trained on.

    A build that is gone, or was built anew, shows nothing.
    """
    seen: set[int] = set()
    for run in runs:
        train = data_of(run)
        if train is None or (held_out.validation_id or "") == train.manifest.validation_id:
            continue
        if shared := list(shared_documents(train, held_out)):
            order = train.order(run.seq_len, run.global_batch, run.seed, run.added_stages)
            starts = np.unique(np.concatenate([order.starts(step) for step in range(run.steps)]))
            firsts, stops, numbers = np.array(shared).T
            is_read = starts.searchsorted(firsts - run.seq_len) < starts.searchsorted(stops)
            seen.update(numbers[is_read].tolist())
    return seen


def data_of(run: ServedData) -> Blocks | None:
    """Open a run's build, if it still holds what the run was served."""
    with suppress(SgtError, OSError), briefly():
        train = Blocks(run.data)
        stages = [fingerprint(train.entries[: stage.blocks.stop]) for stage in train.stages]
        order = train.order(run.seq_len, run.global_batch, run.seed, run.added_stages)
        reached = max(sum(steps.start < run.steps for steps in order.steps), 1)
        reached = min(reached, len(run.stage_fingerprints))
        if run.steps and stages[:reached] == run.stage_fingerprints[:reached]:
            return train
    return None


def shared_documents(train: Blocks, held_out: Origins) -> Iterator[tuple[int, int, int]]:
    """Yield the start, the stop and the number of each document of `train` that is held out too."""
    wanted, in_val = held_out.rows, files_in_both(train.manifest, held_out)
    if train.manifest.inputs and not any(in_val(one.shard) for one in train.manifest.inputs):
        return
    for number in range(len(train.entries)):
        index = train.index(number)
        groups = index.append_column("place", [np.arange(len(index))]).group_by("shard")
        lists = groups.aggregate([("place", "list")])
        rows, offsets, lengths = (index[key].to_numpy() for key in ("row", "offset", "length"))
        for shard, listed in zip(lists["shard"].to_pylist(), lists["place_list"], strict=True):
            places = listed.values.to_numpy()
            for own in in_val(shard):
                for place in places[np.isin(rows[places], list(wanted[own]))].tolist():
                    start = train.bounds[number] + int(offsets[place])
                    for held in wanted[own][rows[place]]:
                        yield start, start + int(lengths[place]), held


def files_in_both(manifest: Manifest, held_out: Origins) -> Callable[[str], set[str]]:
    """Make a function that gives the held-out files which are the same as a build's input."""
    val_keys, train_keys = held_out.files, _content_keys(manifest)
    by_place = defaultdict(list)
    for name in held_out.rows:
        for place in _places(name, val_keys.get(name, "")):
            by_place[place].append(name)

    def in_val(name: str) -> set[str]:
        key = train_keys.get(name, "")
        found = {own for place in _places(name, key) for own in by_place.get(place, ())}
        # A file that has changed its size may have other rows now.
        sizes = {own: val_keys.get(own, "").partition("-")[0] for own in found}
        return {own for own in found if not key or sizes[own] in ("", key.partition("-")[0])}

    return in_val


def _content_keys(manifest: Manifest) -> dict[str, str]:
    """Give the `content_key` of each input, by name. A manifest on the Hub lists none."""
    return {one.shard: content_key(one.shard, one.size, one.version) for one in manifest.inputs}


def _places(name: str, key: str) -> list[str]:
    """List what a file is known by: its name and, in any copy, the bytes at its ends."""
    by_name = [] if name.startswith(LOCAL) and not key else [without_commit(name)]
    return by_name + ([key] if "-" in key else [])

"""Which documents of a val split a model has been trained on, as far as our records show.

A document counts if it is from the same row of the same file as one that a step has read from.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from sgt_ray.blocks.manifest import Manifest, fingerprint
from sgt_ray.blocks.published import LOCAL
from sgt_ray.blocks.reader import Blocks
from sgt_ray.errors import SgtError
from sgt_ray.sources.shard import without_commit
from sgt_ray.sources.version import content_key
from sgt_ray.storage.retry import briefly
from sgt_ray.training.checkpoints.state import Served

_Rows = dict[str, dict[int, list[int]]]
"""By a file's name and a row of it: the positions of val's documents from there."""


def seen_documents(runs: Sequence[Served], val: Blocks) -> set[int]:
    """Their positions in `val`. A build that is gone, or was built anew, shows nothing."""
    seen: set[int] = set()
    for run in runs:
        train = _data_of(run)
        if train is None or train.manifest.validation_id == val.manifest.validation_id:
            continue
        if shared := list(_shared(train, val)):
            order = train.order(run.seq_len, run.global_batch, run.seed, run.gains)
            starts = np.unique(np.concatenate([order.starts(step) for step in range(run.steps)]))
            firsts, stops, positions = np.array(shared).T
            is_read = starts.searchsorted(firsts - run.seq_len) < starts.searchsorted(stops)
            seen.update(positions[is_read].tolist())
    return seen


def _data_of(run: Served) -> Blocks | None:
    with suppress(SgtError, OSError), briefly():
        train = Blocks(run.data)
        stages = [fingerprint(train.entries[: stage.blocks.stop]) for stage in train.stages]
        order = train.order(run.seq_len, run.global_batch, run.seed, run.gains)
        reached = max(sum(steps.start < run.steps for steps in order.steps), 1)
        reached = min(reached, len(run.stage_fingerprints))
        if run.steps and stages[:reached] == run.stage_fingerprints[:reached]:
            return train
    return None


def _shared(train: Blocks, val: Blocks) -> Iterator[tuple[int, int, int]]:
    """For each document of `train` that val has too: its start and stop, and its place in val."""
    wanted = _rows_of(val)
    val_keys = _content_keys(val.manifest) | val.manifest.validation_files
    train_keys = _content_keys(train.manifest)
    by_place = defaultdict(list)
    for name in wanted:
        for place in _places(name, val_keys.get(name, "")):
            by_place[place].append(name)

    def in_val(name: str) -> set[str]:
        key = train_keys.get(name, "")
        found = {own for place in _places(name, key) for own in by_place.get(place, ())}
        # A file that has changed its size may have other rows now.
        sizes = {own: val_keys.get(own, "").partition("-")[0] for own in found}
        return {own for own in found if not key or sizes[own] in ("", key.partition("-")[0])}

    if train_keys and not any(map(in_val, train_keys)):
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
                    for position in wanted[own][rows[place]]:
                        yield start, start + int(lengths[place]), position


def _rows_of(val: Blocks) -> _Rows:
    rows: _Rows = defaultdict(lambda: defaultdict(list))
    for document in val.between(0, len(val)):
        rows[document.shard][document.row].append(document.position)
    return rows


def _content_keys(manifest: Manifest) -> dict[str, str]:
    """A manifest on the Hub lists no inputs."""
    return {one.shard: content_key(one.shard, one.size, one.version) for one in manifest.inputs}


def _places(name: str, key: str) -> list[str]:
    """A file is known by its name and, wherever it was copied to, by the bytes at its ends."""
    by_name = [] if name.startswith(LOCAL) and not key else [without_commit(name)]
    return by_name + ([key] if "-" in key else [])

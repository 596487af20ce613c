"""Keeping the val split's documents out of train, however else they are reached or changed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from sgt_ray.pipeline.plan.chunks import CHUNK, filtered, in_threads, packed
from sgt_ray.pipeline.plan.corpus import Corpus
from sgt_ray.pipeline.plan.dedup import among
from sgt_ray.pipeline.plan.divide import Division


def keep_out(
    corpus: Corpus, divisions: Mapping[str, Division], held_out: np.ndarray, texts: np.ndarray
) -> dict[str, Division]:
    """Drop from train each document that shares a text or a row with one that is `held_out`.

    `texts` has the hashes of further texts to drop.
    """
    if not len(held_out):
        return dict(divisions)
    is_held_out = np.zeros(len(corpus.lengths), bool)
    is_held_out[held_out] = True
    is_related = np.zeros_like(is_held_out)

    # Texts count without their white space, and both before and after the filters.
    taken = np.concatenate([texts, *(own[is_held_out[some]] for some, own in _text_hashes(corpus))])
    batches = packed(_text_hashes(corpus), lambda pair: len(pair[1]), CHUNK)
    verdicts = in_threads(lambda b: among(np.concatenate([own for _, own in b]), taken), batches)
    for batch, found in zip(batches, verdicts, strict=True):
        for some, hashes in batch:
            is_related[some] |= found[: len(hashes)]
            found = found[len(hashes) :]

    for readings in _files_read_twice(corpus):
        rows = np.concatenate([corpus.rows(some)[is_held_out[some]] for some in readings])
        for some in readings:
            is_related[some] |= np.isin(corpus.rows(some), rows)

    kept = {name: filtered(own.train, lambda d: ~is_related[d]) for name, own in divisions.items()}
    return {
        name: replace(
            own,
            train=kept[name],
            validation_copies=own.validation_copies + len(own.train) - len(kept[name]),
        )
        for name, own in divisions.items()
    }


def originals_of(corpus: Corpus, documents: np.ndarray) -> np.ndarray:
    """The hashes from before the filters, for those documents that a filter changed."""
    found = [np.empty(0, np.uint64)]
    for part, first in corpus.parts_with_firsts():
        if part.original_hashes is not None and part.text_hashes is not None:
            own = documents[(first <= documents) & (documents < first + len(part.lengths))] - first
            found.append(np.setdiff1d(part.original_hashes[own], part.text_hashes[own]))
    return np.unique(np.concatenate(found))


def _text_hashes(corpus: Corpus) -> Iterator[tuple[slice, np.ndarray]]:
    for part, first in corpus.parts_with_firsts():
        for hashes in (part.text_hashes, part.original_hashes):
            if hashes is not None:
                yield slice(first, first + len(hashes)), hashes


def _files_read_twice(corpus: Corpus) -> list[list[slice]]:
    """For each such file, the documents of each reading, as of two of its columns."""
    readings = defaultdict(list)
    for read, first in zip(corpus.shards, corpus.shard_bounds, strict=False):
        if read.documents and not read.shard.bundled:
            readings[read.shard.file.fingerprint].append(slice(first, first + read.documents))
    return [some for some in readings.values() if len(some) > 1]

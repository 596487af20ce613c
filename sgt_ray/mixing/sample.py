"""The one build that all the trials read: a stage for each source, and a val split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sgt_ray.blocks.reader import Blocks
from sgt_ray.pipeline.estimate import estimate
from sgt_ray.progress import Progress
from sgt_ray.recipe import Recipe, Stage
from sgt_ray.tokenizer import Encoder
from sgt_ray.training.inference.held_out import HeldOut
from sgt_ray.training.run.seen import shared_documents

_FEWEST_SHARDS = 8
_MOST_EPOCHS = 10_000
_VAL_OF_A_SMALL_SOURCE = 0.2


def sample_recipe(recipe: Recipe, output: str, tokens: int, val: Mapping[str, int]) -> Recipe:
    """The user's reading and cleaning, with so many `tokens` of each source that `val` names.

    No weight or size of the user's has a part in it. A val split goes by the weights of the first
    stage, so there is one of next to no tokens for that.
    """
    unbounded = {"weight": None, "max_epochs": _MOST_EPOCHS}
    sources = {
        name: recipe.sources[name].model_copy(
            update=unbounded | _fair(recipe.sources[name].min_shards)
        )
        for name in val
    }
    stages = [Stage(name="for val", tokens=len(val), weights=dict(val))]
    stages += [Stage(name=f"only {name}", tokens=tokens, weights={name: 1}) for name in val]
    changes = {
        "output": output,
        "sources": sources,
        "stages": stages,
        "total_tokens": None,
        "validation_tokens": sum(val.values()),
        "validation_from": None,
        "allow": sorted({*recipe.allow, "missed_shares", "uneven_validation"}),
    }
    return recipe.model_copy(update=changes | _fair(recipe.min_shards))


def _fair(min_shards: int | str | None) -> dict[str, int]:
    is_few = isinstance(min_shards, int) and min_shards < _FEWEST_SHARDS
    return {"min_shards": _FEWEST_SHARDS} if is_few else {}


def val_tokens(recipe: Recipe, output: str, sources: Sequence[str], wanted: int) -> dict[str, int]:
    """What each source gives the val split. Of a small one, `wanted` would take too much."""
    probe = sample_recipe(recipe, output, 1, dict.fromkeys(sources, 1))
    sizes = {
        name: one.tokens
        for name, one in estimate(probe, None, Progress(quiet=True)).sources.items()
    }
    # A power of two, so that what the cache adds to the estimate seldom has a say.
    spare = {name: int(size * _VAL_OF_A_SMALL_SOURCE).bit_length() for name, size in sizes.items()}
    return {name: min(wanted, 2 ** max(spare[name] - 1, 0)) for name in sources}


@dataclass(frozen=True)
class Pool:
    """A pool is where one source's sequences start in the sample."""

    starts: np.ndarray
    fresh: int
    """How many of them come before its documents repeat."""
    left_out: int
    """How many are left out for holding a target's text."""

    @classmethod
    def each_of(
        cls, blocks: Blocks, sources: Sequence[str], seq_len: int, targets: Iterable[HeldOut]
    ) -> list[Self]:
        """No sequence touches a document of the `targets`."""
        spans = [span for one in targets for span in _places_of(one, blocks)]
        firsts, stops = np.sort(np.array(spans, np.int64).reshape(-1, 2).T)
        pools = []
        for name in sources:
            [stage] = [one for one in blocks.stages if one.name == f"only {name}"]
            starts = np.arange(stage.start, stage.stop - seq_len, seq_len)
            is_free = firsts.searchsorted(starts + seq_len, "right") == stops.searchsorted(
                starts, "right"
            )
            end = stage.start + blocks.manifest.sources[name].available.tokens
            free = starts[is_free]
            pools.append(cls(free, int(free.searchsorted(end)), len(starts) - len(free)))
        return pools


def _places_of(target: HeldOut, blocks: Blocks) -> Iterable[tuple[int, int]]:
    """Those of the documents that are from the target's own rows, or that have the same tokens."""
    yield from (span[:2] for span in shared_documents(blocks, target.origins))
    encoder = Encoder(blocks.tokenizer())
    opening, eos = encoder.tokenizer.opening, encoder.tokenizer.eos_id
    wanted = {(*opening, *encoder.ids(one.text), eos) for one in target.documents}
    sizes = list({len(ids) for ids in wanted})
    for number in range(len(blocks.entries)):
        offsets, lengths = (blocks.index(number)[key].to_numpy() for key in ("offset", "length"))
        for place in np.flatnonzero(np.isin(lengths, sizes)):
            start = blocks.bounds[number] + int(offsets[place])
            if tuple(blocks[start : (stop := start + int(lengths[place]))].tolist()) in wanted:
                yield start, stop

"""The manifest's figures: what each stage holds, and what became of each source."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from sgt_ray.blocks.manifest import Amount, SourceCounts, StageCounts, StageSource, count_blocks
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.plan.chunks import by_chunk, total
from sgt_ray.pipeline.plan.corpus import Corpus
from sgt_ray.pipeline.plan.divide import Division
from sgt_ray.pipeline.plan.mix import Stream
from sgt_ray.pipeline.plan.shares import Mixture


def stage_counts(inputs: Inputs, corpus: Corpus, streams: Sequence[Stream]) -> list[StageCounts]:
    counts, ids = [], inputs.stage_ids or [""]
    for stage, id, stream in zip(Mixture.each_of(inputs.recipe), ids, streams, strict=True):
        names, used = list(stage.max_epochs), used_in(corpus, stream)
        counts.append(
            StageCounts(
                name=stage.name,
                id=id,
                tokens=stream.tokens,
                documents=len(stream.documents),
                blocks=count_blocks([stream.tokens], inputs.recipe.block_tokens),
                last_document_cut=stream.last_document_cut,
                sources={
                    name: StageSource(used=used[name], target_share=float(share))
                    for name, share in zip(names, stream.shares, strict=True)
                },
            )
        )
    return counts


def used_in(corpus: Corpus, stream: Stream) -> dict[str, Amount]:
    """Give each source's documents and tokens in a stream."""
    # A source's shards mostly stand together, and few bounds are searched much faster than many.
    names = [read.source for read in corpus.shards]
    firsts = [n for n, name in enumerate(names) if not n or name != names[n - 1]]
    bounds = np.array([corpus.shard_bounds[first] for first in firsts[1:]], np.uint32)

    def amounts(some: slice) -> np.ndarray:
        stretches, ends = bounds.searchsorted(stream.documents[some], "right"), stream.ends
        lengths = np.diff(ends[some], prepend=ends[some.start - 1] if some.start else 0)
        return np.array([np.bincount(stretches, w, len(firsts)) for w in (None, lengths)], np.int64)

    each = (own for _, own in by_chunk(amounts, len(stream.documents)))
    documents, tokens = sum(each, np.zeros((2, len(firsts)), np.int64))
    used = {name: Amount(documents=0, tokens=0) for name in names}
    for first, count, size in zip(firsts, documents.tolist(), tokens.tolist(), strict=True):
        used[names[first]].documents += count
        used[names[first]].tokens += size
    return used


def source_counts(
    inputs: Inputs,
    corpus: Corpus,
    divisions: Mapping[str, Division],
    stages: Sequence[StageCounts],
) -> dict[str, SourceCounts]:
    def amount(documents: np.ndarray) -> Amount:
        return Amount(documents=len(documents), tokens=total(corpus.lengths, documents))

    counts, whole = {}, sum(stage.tokens for stage in stages)
    for name, division in divisions.items():
        shards, available = corpus.of_source(name), amount(division.train)
        own = [(one.sources[name], one.tokens / whole) for one in stages if name in one.sources]
        used = Amount(
            documents=sum(source.used.documents for source, _ in own),
            tokens=sum(source.used.tokens for source, _ in own),
        )
        left_out = Counter(
            duplicate=division.duplicates,
            near_duplicate=len(division.near_duplicates),
            validation_copy=division.validation_copies,
        )
        counts[name] = SourceCounts(
            shards=sum(len(shard.files) for shard in inputs.shards[name]),
            shards_read=sum(len(read.shard.files) for read in shards),
            files_left_out={why: len(some) for why, some in inputs.left_out.get(name, {}).items()},
            read=Amount(
                documents=sum(shard.documents for shard in shards),
                tokens=sum(shard.tokens for shard in shards),
            ),
            characters=sum(shard.tally.characters for shard in shards),
            skipped=_commonest_first(sum((read.tally.reasons() for read in shards), left_out)),
            changed=_commonest_first(sum((read.tally.changed for read in shards), Counter())),
            available=available,
            used=used,
            validation=amount(division.validation),
            target_share=sum(source.target_share * part for source, part in own),
            epochs=used.tokens / max(available.tokens, 1),
            longest_document=max(
                (int(part.lengths.max(initial=0)) for read in shards for part in read.parts),
                default=0,
            ),
        )
    return counts


def _commonest_first(counts: Counter[str]) -> dict[str, int]:
    """Order the counts in a way that does not depend on how the work was divided."""
    return dict(sorted((+counts).items(), key=lambda item: (-item[1], item[0])))

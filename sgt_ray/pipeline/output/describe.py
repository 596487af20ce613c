"""A finished build's account of itself: the manifest, and the list of rejected rows."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from sgt_ray.blocks import manifest as form
from sgt_ray.cleaning.filters import EXAMPLES
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.output import evidence
from sgt_ray.pipeline.plan.chunks import slices, total
from sgt_ray.pipeline.plan.corpus import Corpus, ReadShard
from sgt_ray.pipeline.plan.divide import Division
from sgt_ray.pipeline.plan.mix import Stream
from sgt_ray.pipeline.plan.shares import natural_shares
from sgt_ray.sources.shard import BadRow, Example, Shard
from sgt_ray.tokenizer import Encoder


def side_files(
    inputs: Inputs, corpus: Corpus, divisions: Sequence[Division], is_shared: bool
) -> dict[str, bytes]:
    """The output's files that are no block, index or manifest."""
    rejects: list[Mapping[str, object]] = []
    dropped: list[Mapping[str, object]] = []
    shown: Counter[tuple[str, str]] = Counter()
    for read in corpus.shards:
        rejects += [_placed(bad, read) for bad in read.tally.bad_rows]
        for example in read.tally.examples:
            shown[read.source, example.reason] += 1
            if shown[read.source, example.reason] <= EXAMPLES:
                placed = _placed(example, read)
                if example.reason == "contaminated":
                    placed["match"] = evidence.item_in(read, example.row, inputs.exams)
                dropped.append(placed)
    files = {form.TOKENIZER: inputs.tokenizer.definition, form.REJECTS: _json_lines(rejects)}
    near = np.concatenate([source.near_duplicates for source in divisions])
    if inputs.recipe.near_duplicates or inputs.recipe.decontaminate:
        files[form.MATCHES] = evidence.matches_file(corpus, near, inputs.exams)
    if not is_shared:  # What a filter drops is not for publishing.
        if len(near):
            dropped += evidence.example_pairs(corpus, near, inputs.cache, Encoder(inputs.tokenizer))
        files[form.DROPPED] = _json_lines(dropped)
    return {name: content for name, content in files.items() if content}


def _placed(row: BadRow | Example, read: ReadShard) -> dict[str, object]:
    shard, number = read.shard.origin(row.row)
    return {"source": read.source, "shard": shard, **row._asdict(), "row": number}


def _json_lines(rows: Sequence[Mapping[str, object]]) -> bytes:
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return "".join(lines).encode(errors="backslashreplace")


def describe(
    inputs: Inputs,
    corpus: Corpus,
    divisions: Sequence[Division],
    streams: Mapping[str, Stream],
    blocks: Sequence[form.Block],
    files: Mapping[str, bytes],
) -> form.Manifest:
    tokenizer, ids = inputs.tokenizer, inputs.ids
    rows = {(read.source, read.shard): read.tally.rows for read in corpus.shards}
    return form.Manifest(
        recipe_id=ids.recipe,
        build_id=ids.build,
        commits=inputs.commits,
        recipe=inputs.recipe.public(),
        tokenizer=form.TokenizerIdentity(
            name=tokenizer.name, sha256=tokenizer.sha256, vocab_size=tokenizer.vocab_size
        ),
        dtype=tokenizer.dtype.name,
        eos_id=tokenizer.eos_id,
        bos_id=tokenizer.document_bos_id,
        block_tokens=inputs.recipe.block_tokens,
        splits={
            split: form.Split(
                tokens=stream.tokens,
                documents=len(stream.documents),
                last_document_cut=stream.last_document_cut,
                blocks=[block for block in blocks if block.name.startswith(f"{split}/")],
            )
            for split, stream in streams.items()
        },
        files={
            name: hashlib.sha256(content).hexdigest()
            for name, content in files.items()
            if name != form.DROPPED
        },
        sources=_source_counts(inputs, corpus, divisions, streams["train"]),
        exams=evidence.exam_counts(corpus, inputs.exams),
        inputs=[
            entry
            for name, shards in inputs.shards.items()
            for shard in shards
            for entry in _inputs(name, shard, rows.get((name, shard)))
        ],
    )


def _inputs(source: str, shard: Shard, rows: int | None) -> list[form.Input]:
    """Users know their files, and not how those were bundled."""
    rows = 1 if rows and shard.bundled else rows
    return [
        form.Input(source=source, shard=file.name, size=file.size, version=shard.version, rows=rows)
        for file in shard.files
    ]


def _source_counts(
    inputs: Inputs, corpus: Corpus, divisions: Sequence[Division], train: Stream
) -> dict[str, form.SourceCounts]:
    def amount(documents: np.ndarray) -> form.Amount:
        return form.Amount(documents=len(documents), tokens=total(corpus.lengths, documents))

    available = [amount(source.train) for source in divisions]
    shares = inputs.recipe.shares or natural_shares([pool.tokens for pool in available])
    documents, tokens = _used(corpus.source_bounds, train)
    counts = {}
    for i, name in enumerate(inputs.shards):
        first, last = corpus.source_bounds[i : i + 2]
        shards = corpus.of_source(name)
        used = form.Amount(documents=int(documents[i]), tokens=int(tokens[i]))
        left_out = Counter(
            duplicate=divisions[i].duplicates,
            near_duplicate=len(divisions[i].near_duplicates),
            validation_copy=divisions[i].validation_copies,
        )
        counts[name] = form.SourceCounts(
            shards=sum(len(shard.files) for shard in inputs.shards[name]),
            shards_read=sum(len(read.shard.files) for read in shards),
            read=form.Amount(documents=last - first, tokens=sum(shard.tokens for shard in shards)),
            characters=sum(shard.tally.characters for shard in shards),
            skipped=+sum((shard.tally.reasons() for shard in shards), left_out),
            changed=sum((shard.tally.changed for shard in shards), Counter()),
            available=available[i],
            used=used,
            validation=amount(divisions[i].validation),
            target_share=float(shares[i]),
            epochs=used.tokens / max(available[i].tokens, 1),
            longest_document=int(corpus.lengths[first:last].max()),
        )
    return counts


def _used(source_bounds: Sequence[int], train: Stream) -> np.ndarray:
    """Each source's documents and tokens in a stream."""
    used = np.zeros((2, len(source_bounds) - 1), np.int64)
    for some in slices(len(train.documents)):
        sources = np.searchsorted(source_bounds, train.documents[some], "right") - 1
        lengths = np.diff(train.ends[some], prepend=train.ends[some.start - 1] if some.start else 0)
        used[0] += np.bincount(sources, minlength=used.shape[1])
        used[1] += np.bincount(sources, lengths, minlength=used.shape[1]).astype(np.int64)
    return used

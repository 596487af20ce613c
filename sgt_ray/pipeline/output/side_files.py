"""An output's files that are no block, index or manifest: its tokenizer, and what was left out."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from sgt_ray.blocks import manifest as form
from sgt_ray.cleaning.filters import EXAMPLES
from sgt_ray.pipeline.inputs import Inputs
from sgt_ray.pipeline.output import evidence
from sgt_ray.pipeline.plan.corpus import Corpus, ReadShard
from sgt_ray.pipeline.plan.divide import Division
from sgt_ray.sources.shard import WITHHELD, BadRow, Example
from sgt_ray.tokenizer import Encoder


def side_files(
    inputs: Inputs, corpus: Corpus, divisions: Mapping[str, Division], is_shared: bool
) -> dict[str, bytes]:
    """Their contents by name. One that would be empty is left out."""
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
    near = np.concatenate([source.near_duplicates for source in divisions.values()])
    if inputs.recipe.near_duplicates or inputs.recipe.decontaminate:
        files[form.MATCHES] = evidence.matches_file(corpus, near, inputs.exams)
    if not is_shared:  # What a filter drops is not for publishing.
        if len(near):
            dropped += evidence.example_pairs(corpus, near, inputs.cache, Encoder(inputs.tokenizer))
        files[form.DROPPED] = _json_lines(dropped)
    return {name: content for name, content in files.items() if content}


def _placed(row: BadRow | Example, read: ReadShard) -> dict[str, object]:
    shard, number = read.shard.origin(row.row)
    placed = {"source": read.source, "shard": shard, **row._asdict(), "row": number}
    return {
        key: value for key, value in placed.items() if key != "text" or row.reason not in WITHHELD
    }


def _json_lines(rows: Sequence[Mapping[str, object]]) -> bytes:
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return "".join(lines).encode(errors="backslashreplace")

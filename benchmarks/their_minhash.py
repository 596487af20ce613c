"""datatrove's MinHash at its defaults, on each folder of a corpus. Prints what it would drop.

usage: their_minhash.py CORPUS WORK
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader


def dropped(folder: Path, work: Path) -> list[tuple[str, int]]:
    """With a task for each shard, a task's number and a document's tell the shard and the row."""
    shards, language = sorted(folder.glob("*.jsonl.gz")), "ja" if folder.name == "ja" else "en"
    signing = minhash.MinhashDedupSignature(f"{work}/1", language=language)
    for number, (steps, tasks) in enumerate(
        [
            ([JsonlReader(str(folder)), signing], len(shards)),
            ([minhash.MinhashDedupBuckets(f"{work}/1", f"{work}/2")], signing.config.num_buckets),
            ([minhash.MinhashDedupCluster(f"{work}/2", f"{work}/3")], 1),
        ]
    ):
        logs = f"{work}/logs/{number}"
        LocalPipelineExecutor(steps, tasks=tasks, workers=os.cpu_count(), logging_dir=logs).run()
    return [
        (str(shards[int(file.stem)]), document + 1)
        for file in work.glob("3/*.remove")
        for document in np.fromfile(file, "<u4").tolist()
    ]


if __name__ == "__main__":
    corpus, work = map(Path, sys.argv[1:])
    folders = sorted(corpus.iterdir())
    print(json.dumps([one for folder in folders for one in dropped(folder, work / folder.name)]))

"""Times `sgt build` beside its peers: whole processes, in turn, each with a cold token cache."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from measure import SGT, Run, measure, write_recipe
from peers import PEERS, gpt2_file, shards_of

from sgt_ray import terminal

OURS, WARM, EARLIER = "sgt build", "sgt build, new seed, warm cache", "the earlier sgt build"


def repeat_corpus(corpus: Path, times: int, target: Path) -> Path:
    """Several copies of each shard. A build would read links only once."""
    for shard in shards_of(corpus):
        folder = target / shard.parent.relative_to(corpus)
        folder.mkdir(parents=True, exist_ok=True)
        for copy in range(times):
            shutil.copy(shard, folder / f"{copy}-{shard.name}")
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of *.jsonl.gz, or of such folders")
    parser.add_argument("--times", type=int, default=1, help="copy each shard N times")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cpus", type=int, default=os.cpu_count())
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--datatrove-python", default=sys.executable, help="one that has datatrove")
    parser.add_argument(
        "--earlier", type=Path, help="a checkout of an earlier version, to time too"
    )
    options = parser.parse_args()
    for name in ("tokenizer.json", "merges.txt", "vocab.json"):
        gpt2_file(name)

    runs: dict[str, list[Run]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        corpus = repeat_corpus(options.corpus, options.times, Path(root, "corpus"))
        for _ in range(options.runs):
            with tempfile.TemporaryDirectory(dir=root) as work:
                recipe = write_recipe(corpus, Path(work))
                build = [*SGT, "build", recipe, "--json", "--cpus", options.cpus]
                runs[OURS].append(measure(build))
                shutil.rmtree(Path(work, "out"))
                runs[WARM].append(measure([*build, "--set", "seed=1"]))
            if options.earlier:
                with tempfile.TemporaryDirectory(dir=root) as work:
                    build = [*SGT, "build", write_recipe(corpus, Path(work)), "--json"]
                    there = [
                        "env",
                        "-C",
                        options.earlier,
                        f"PYTHONPATH={options.earlier.resolve()}",
                    ]
                    runs[EARLIER].append(measure([*there, *build, "--cpus", options.cpus]))
            for peer in options.peers:
                python = options.datatrove_python if peer == "datatrove" else sys.executable
                with tempfile.TemporaryDirectory(dir=root) as work:
                    script = Path(__file__).with_name("peers.py")
                    runs[peer].append(measure([python, script, peer, corpus, work, options.cpus]))
    report(runs)


def report(runs: dict[str, list[Run]]) -> None:
    def tokens(name: str, run: Run) -> int:
        if name in PEERS:
            return int(run.stdout.split()[-1])
        return json.loads(run.stdout)["splits"]["train"]["tokens"]

    seconds = {name: median(run.seconds for run in some) for name, some in runs.items()}
    rows = [
        [
            name,
            f"{seconds[name]:.1f}",
            f"{min(run.seconds for run in some):.1f}-{max(run.seconds for run in some):.1f}",
            f"{seconds[name] / seconds[OURS]:.2f}",
            f"{max(run.peak_bytes for run in some) / 2**20:,.0f}",
            f"{tokens(name, some[0]):,}",
        ]
        for name, some in runs.items()
    ]
    print(terminal.table(["", "median s", "range", "x our time", "peak MiB", "tokens"], rows))
    for name in (OURS, WARM):
        steps = [json.loads(run.stdout)["seconds"] for run in runs[name]]
        times = {step: median(run[step] for run in steps) for step in steps[0]}
        times["other"] = seconds[name] - sum(times.values())
        print(f"{name}:", ", ".join(f"{step} {time:.1f} s" for step, time in times.items()))
    if len({tokens(name, run) for name, some in runs.items() for run in some}) > 1:
        sys.exit("The programs counted different tokens.")


if __name__ == "__main__":
    main()

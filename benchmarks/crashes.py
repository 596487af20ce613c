"""Kills cold builds at random moments, resumes each, and compares it with an undisturbed build."""

import argparse
import hashlib
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import SGT, measure, write_recipe

# The limits suit a corpus of about 15M tokens.
ROUTES: dict[str, dict[str, object]] = {
    "direct": {},
    "spills": {"shuffle_in_memory": False, "scratch_limit": "20MB"},
    "merged": {"shuffle_in_memory": False, "scratch_limit": "6MB"},
}


def checksums(output: Path) -> dict[Path, str]:
    files = (path for path in output.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def start(build: list[str], until: str) -> subprocess.Popen:
    """Returns once it has printed a line that starts so."""
    driver = subprocess.Popen(build, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if until and not any(line.startswith(until) for line in driver.stderr or ()):
        sys.exit(f"The build never came to {until}.")
    return driver


def duration(build: list[str], since: str) -> float:
    driver, started = start(build, since), time.monotonic()
    driver.communicate()
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--route", choices=ROUTES, default="direct")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, different = random.Random(options.seed), 0

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        settings = {"block_tokens": "500k", "validation_tokens": "1M", **ROUTES[options.route]}
        build = [*SGT, "build", str(write_recipe(options.corpus, work, **settings))]

        def clear() -> None:
            for name in ("out", "cache"):
                shutil.rmtree(work / name, ignore_errors=True)

        # The shuffle is a small share of the time, so most kills are timed from its start.
        clocks = {"": options.kills // 4, "scatter": options.kills - options.kills // 4}
        for since, kills in clocks.items():
            clear()
            seconds, expected = duration(build, since), checksums(work / "out")
            for kill in range(kills):
                clear()
                driver, moment = start(build, since), seconds * (kill + rng.random()) / kills
                time.sleep(moment)
                driver.kill()
                driver.communicate()
                reused = measure(build).stdout.splitlines()[-2]
                same = checksums(work / "out") == expected and not any(work.glob("cache/scratch/*"))
                different += not same
                verdict = "identical" if same else "DIFFERENT"
                print(f"{moment:4.1f} s from {since or 'start'}: {verdict}. {reused}", flush=True)
    print(f"{options.route}: {options.kills - different} of {options.kills} identical")
    sys.exit(different > 0)


if __name__ == "__main__":
    main()

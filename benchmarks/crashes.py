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


def checksums(output: Path) -> dict[Path, str]:
    files = (path for path in output.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, different = random.Random(options.seed), 0

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        settings = {"block_tokens": "1M", "validation_tokens": "1M", "scratch_limit": "80MB"}
        build = [*SGT, "build", str(write_recipe(options.corpus, work, **settings))]
        seconds = measure(build).seconds
        expected = checksums(work / "out")
        for kill in range(options.kills):
            shutil.rmtree(work / "out")
            shutil.rmtree(work / "cache")
            # One random moment in each equal stretch of the run, so that every step is hit.
            moment = seconds * (kill + rng.random()) / options.kills
            driver = subprocess.Popen(build, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            time.sleep(moment)
            driver.kill()
            driver.wait()
            reused = measure(build).stdout.splitlines()[-2]
            same = checksums(work / "out") == expected and not any(work.glob("cache/scratch/*"))
            different += not same
            verdict = "identical" if same else "DIFFERENT"
            print(f"killed at {moment:4.1f} s: {verdict}. {reused}", flush=True)
    print(f"{options.kills - different} of {options.kills} identical")
    sys.exit(different > 0)


if __name__ == "__main__":
    main()

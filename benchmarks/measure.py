"""Timing a command as a whole process, and what the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SGT = [sys.executable, "-m", "sgt_ray"]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    """The most private memory that any one of its processes held, sampled twice a second."""
    stdout: str


def measure(command: Sequence[object]) -> Run:
    os.sync()  # So that it does not pay for an earlier run's writes.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started, peak = time.monotonic(), 0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    memory = member.memory_info()
                    peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.5)
        seconds = time.monotonic() - started
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{stderr.read()[-3000:]}")
        return Run(seconds, peak, stdout.read())


def write_recipe(corpus: Path, work: Path, **settings: object) -> Path:
    """A recipe with a source for each of the corpus's folders, or one for a flat corpus."""
    folders = sorted(path for path in corpus.iterdir() if path.is_dir()) or [corpus]
    sources = {folder.name: {"path": str(folder.resolve())} for folder in folders}
    recipe = work / "recipe.yaml"
    recipe.write_text(
        json.dumps({"output": "out", "cache": "cache", "sources": sources} | settings)
    )
    return recipe

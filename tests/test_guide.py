"""The guide's commands, at a small size. They download three packages of Debian's.

Its `sgt` commands run in this process, without Ray. scripts/run_guide.py runs them as they are.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sgt_ray import Blocks
from tests.helpers import ROOT, succeed


def train_here(config, connection):
    from sgt_ray.training import train
    from sgt_ray.training.checkpoints.checkpoint import Checkpoint
    from sgt_ray.training.stopping import Outcome

    train(config)
    return Checkpoint.open(config.output), Outcome([])


@pytest.mark.skipif(not shutil.which("apt-get"), reason="The guide gets its text with apt-get.")
@pytest.mark.process
def test_the_guide_goes_from_web_pages_to_a_chat(tmp_path, monkeypatch, inline):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr("sgt_ray.training.ray_job.train_on_ray", train_here)
    for block in runpy.run_path(str(ROOT / "scripts/run_guide.py"))["commands"](
        ROOT / "docs/guide.md", is_small=True
    ):
        for piece in filter(str.strip, re.split(r"(?m)^(sgt .*)\n", block)):
            if piece.startswith("sgt "):
                succeed(*shlex.split(piece)[1:])
            else:
                subprocess.run(["bash", "-euo", "pipefail", "-c", piece], check=True)
    manifest = Blocks(tmp_path / "out/blocks").manifest
    assert [stage.name for stage in manifest.stages] == ["main", "anneal"]
    assert manifest.tokenizer.vocab_size == 2000 and manifest.exams[0].items == 3
    assert "| anneal | how&#95;to | ja |" in (tmp_path / "model/README.md").read_text()

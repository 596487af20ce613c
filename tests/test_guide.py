"""The guide's commands, at a small size. They download three packages of Debian's."""

import shutil
import subprocess
import sys

import pytest

from sgt_ray import Blocks
from tests.helpers import ROOT


@pytest.mark.skipif(not shutil.which("apt-get"), reason="The guide gets its text with apt-get.")
@pytest.mark.ray
def test_the_guide_goes_from_web_pages_to_a_chat(tmp_path):
    command = [sys.executable, ROOT / "scripts/run_guide.py", "--small", tmp_path]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0 and "Traceback" not in run.stdout, run.stdout[-5000:]
    manifest = Blocks(tmp_path / "out/blocks").manifest
    assert [stage.name for stage in manifest.stages] == ["main", "anneal"]
    assert manifest.tokenizer.vocab_size == 2000 and manifest.exams[0].items == 3
    assert "| anneal | how&#95;to | ja |" in (tmp_path / "model/README.md").read_text()

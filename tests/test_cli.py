import os
import subprocess
import sys
import tomllib
from contextlib import suppress

import psutil
import pytest

from sgt_ray import verify
from sgt_ray.cluster import LOOPBACK
from tests.helpers import ROOT, SGT, sgt


@pytest.mark.ray
def test_the_demo_runs_quietly_on_a_private_ray_that_stays_on_loopback(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in {*LOOPBACK, "RAY_AUTH_TOKEN"}}
    demo = psutil.Popen(
        [*SGT, "demo", tmp_path], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    addresses, homes = set(), set()
    while demo.poll() is None:
        with suppress(psutil.Error):
            for child in demo.children(recursive=True):
                addresses |= {connection.laddr.ip for connection in child.net_connections("tcp")}
                if child.name() == "gcs_server":
                    homes.add(child.environ().get("HOME"))
        with suppress(psutil.TimeoutExpired):
            demo.wait(0.5)
    stdout, stderr = (stream.decode() for stream in demo.communicate())

    assert demo.returncode == 0, stderr
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert homes and os.environ["HOME"] not in homes
    assert {line.split()[0] for line in stderr.splitlines()} == {"tokenize", "scatter", "assemble"}
    assert stdout.split()[:4] == ["source", "documents", "tokens", "target"]
    assert f"Output: {tmp_path}/blocks" in stdout and "Try next" in stdout
    assert verify(tmp_path / "blocks", sample=100).faults == []


@pytest.mark.process
def test_a_mistake_gives_a_message_and_no_traceback(project):
    project.add("a", 1)
    result = sgt("build", project.recipe(), "--set", "sead=1")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"error: {project.path}: unknown key 'sead'. Did you mean 'seed'?\n"


@pytest.mark.process
def test_help_and_recipes_load_nothing_heavy():
    program = "import sys, sgt_ray.cli, sgt_ray.recipe; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "typer" in modules and not {"ray", "torch", "pyarrow", "numpy"} & set(modules)


@pytest.mark.process
def test_the_version_and_completion():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert sgt("--version").stdout == f"sgt-ray {declared}\n"
    asking = {"_SGT_COMPLETE": "complete_bash", "COMP_WORDS": "sgt build --ov", "COMP_CWORD": "2"}
    assert subprocess.check_output(SGT, env=os.environ | asking).split() == [b"--overwrite"]

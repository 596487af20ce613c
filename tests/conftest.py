import os
import pickle
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import settings

from sgt_ray.cluster import LOOPBACK
from tests.helpers import Project, wait_for

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep every Ray, and every S3 client, that a test starts on this machine."""
    home = tempfile.TemporaryDirectory(prefix="sgt-ray-home-")
    config.add_cleanup(home.cleanup)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        LOOPBACK,
        HOME=home.name,
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        AWS_EC2_METADATA_DISABLED="true",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_XET="1",
    )


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def inline(monkeypatch):
    """Runs the stages' jobs in this process, last first, and keeps their names by stage."""
    from sgt_ray import storage
    from sgt_ray.pipeline.stages import Stages

    ran = {"tokenize": [], "scatter": [], "assemble": []}

    def run(self, name, work, rows, actors=False):
        work = pickle.loads(pickle.dumps(work))
        for job in reversed([job for row in rows for job in row]):
            ran[name].append(job.name)
            yield job, pickle.loads(pickle.dumps(storage.retrying(work)(job)))

    monkeypatch.setattr(Stages, "connect", lambda self: None)
    monkeypatch.setattr(Stages, "run", run)
    return ran


@pytest.fixture
def no_waiting(monkeypatch):
    """Retries do not sleep. The pauses that they asked for are kept."""
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    return pauses


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def head():
    """A real Ray head on loopback, which the tests share."""
    port, dashboard = free_port(), free_port()
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "head.log")
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
        command += ["--num-cpus=2", f"--port={port}", f"--dashboard-port={dashboard}"]
        command += [f"--temp-dir={folder}", f"--dashboard-agent-listen-port={free_port()}"]
        command += [f"--ray-client-server-port={free_port()}"]
        with log.open("w") as stream:
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(command, stdout=stream, stderr=stream, env=environment)
        try:
            wait_for(lambda: "--block" in log.read_text(), process)
            yield SimpleNamespace(
                address=f"127.0.0.1:{port}", jobs=f"http://127.0.0.1:{dashboard}", pid=process.pid
            )
        finally:
            # Asked politely, a head drains for 30 seconds.
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()

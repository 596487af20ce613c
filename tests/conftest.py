import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import settings

from sgt_ray import storage
from sgt_ray.blocks.cached import fetches
from sgt_ray.cluster import LOOPBACK
from sgt_ray.storage import retry, s3, servers
from sgt_ray.tokenizer import fetch_tokenizer
from tests import shortcuts
from tests.helpers import Project, abridged, run_inline, wait_for
from tests.hub import TOKEN, Hub
from tests.s3 import Store

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
shortcuts.take()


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "head" in item.fixturenames:
            item.add_marker("head")
        if item.get_closest_marker("head") or item.get_closest_marker("ray"):
            item.add_marker("process")


STARTED = []
"""What the current test has started: Ray, and other processes of Python."""


def note_process(event, arguments):
    program = str(arguments[0]) if event == "subprocess.Popen" else ""
    if program.endswith("gcs_server"):
        STARTED.append("ray")
    elif event == "os.fork" or program.startswith(sys.prefix):
        STARTED.append("process")


sys.addaudithook(note_process)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The Makefile chooses tests by their marks, so a missing one is a failure."""
    STARTED.clear()
    result = yield
    for mark in STARTED:
        assert item.get_closest_marker(mark), f"This test needs @pytest.mark.{mark}."
    return result


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def small_gpt2(tmp_path_factory):
    """The path of GPT-2's tokenizer, abridged."""
    path = tmp_path_factory.mktemp("gpt2") / "tokenizer.json"
    path.write_bytes(abridged(fetch_tokenizer("gpt2").definition))
    return str(path)


@pytest.fixture
def inline(monkeypatch):
    return run_inline(monkeypatch)


@pytest.fixture
def no_waiting(monkeypatch):
    """Retries do not sleep, and know nothing of other tests. Their pauses are kept."""
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    clock = SimpleNamespace(monotonic=lambda: sum(pauses))
    monkeypatch.setattr("tenacity.time", clock)
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "_quiet_until", 0)
    monkeypatch.setattr(servers, "_answered", set())
    monkeypatch.delenv("SGT_ANSWERED_SERVERS", raising=False)
    return pauses


def finish_fetching():
    """A loader's thread must not go on once the stand-in's address has left the environment."""
    fetches(os.getpid()).join()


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


@pytest.fixture
def hub(monkeypatch, no_waiting):
    """The Hub's stand-in, with its owner logged in."""
    server = Hub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    client_clock = SimpleNamespace(
        sleep=no_waiting.append, time=time.time, monotonic=time.monotonic
    )
    monkeypatch.setattr("huggingface_hub.utils._http.time", client_clock)
    yield server
    finish_fetching()
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(scope="session")
def s3_resource(s3_server):
    import boto3

    return boto3.Session("dummy", "dummysecret", region_name="us-east-1").resource(
        "s3", endpoint_url=s3_server
    )


@pytest.fixture
def bucket(s3_server, s3_resource, monkeypatch):
    """An empty bucket on a real S3-protocol server, as a boto3 resource."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummysecret")
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    yield s3_resource.create_bucket(Bucket=f"b{secrets.token_hex(4)}")
    finish_fetching()


@pytest.fixture
def store(bucket, s3_server, monkeypatch, no_waiting):
    """A store with quirks, through which the product reaches `bucket`, at `store.root`."""
    with Store(s3_server) as server:
        server.root = f"s3://{bucket.name}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
        finish_fetching()


@pytest.fixture
def become_worker(monkeypatch, no_waiting):
    """Forget all but what a driver of these URLs hands to a worker's new process."""

    def become(*urls):
        environment = storage.worker_environment(urls)
        s3._connect.cache_clear()
        monkeypatch.setattr(servers, "_answered", set())
        monkeypatch.delenv("SGT_RETRY_SECONDS", raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return become

"""The real llama.cpp, as a server on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest
import requests

from tests.conftest import free_port
from tests.helpers import ROOT, wait_for

SERVER = shutil.which("llama-server", path=f"{ROOT}/.venv/llama.cpp/bin:{os.environ['PATH']}")
needs_llama_cpp = pytest.mark.skipif(not SERVER, reason="`make test` installs it with micromamba")


@contextmanager
def serving(folder):
    """Gives a function that posts a request. All its arithmetic is in fp32."""
    url, web = f"http://127.0.0.1:{(port := free_port())}", requests.Session()
    web.trust_env = False
    options = f"--port {port} --host 127.0.0.1 --offline -t 1 -np 1 -fa off -ctk f32 -ctv f32"
    command = [SERVER, "-m", folder / "model.gguf", *options.split(), "--no-warmup", "-fit", "off"]
    process = subprocess.Popen(command)

    def is_ready():
        with suppress(requests.ConnectionError):
            return web.get(f"{url}/health").ok

    def post(route, **body):
        response = web.post(f"{url}/{route}", json=body)
        assert response.ok, response.text
        return response.json()

    try:
        wait_for(is_ready, process, 0.02)
        yield post
    finally:
        process.kill()
        process.wait()

"""The one place that starts or joins Ray."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from sgt_ray.errors import SgtError

LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this binds Ray to loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
# Three Python processes, of 1 s of CPU each, that serve the dashboard and the relaying of logs.
_ONLY_FOR_WATCHING = ("start_api_server", "start_log_monitor", "start_monitor")
_QUIET = {"RAY_BACKEND_LOG_LEVEL": "fatal"}


@dataclass(frozen=True)
class Connection:
    """Which Ray to use. An existing `ray.init()` comes first, then the address, then a new one."""

    address: str | None = None
    cpus: int | None = None
    dashboard: bool = False
    verbose: bool = False

    @contextmanager
    def open(self, note: Callable[[str], None]) -> Iterator[bool]:
        """Gives whether this is a private Ray, and so on this machine alone."""
        ray = sys.modules.get("ray")
        address = self.address or os.environ.get("RAY_ADDRESS", "local")
        if ray and ray.is_initialized():
            yield False
            return
        is_private = address == "local"
        with (
            mock.patch.dict(os.environ, {} if self.verbose else _QUIET),
            self._private(note) if is_private else self._joined(address),
            # Even without log_to_driver, Ray prints each worker's death to stdout.
            mock.patch("ray._private.worker._worker_logs_enabled", self.verbose),
        ):
            yield is_private

    @contextmanager
    def silenced(self, library: str) -> Iterator[None]:
        """Ray's libraries set up loggers of their own on import."""
        logger = logging.getLogger(library)
        level = logger.level
        logger.setLevel(level if self.verbose else logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(level)

    def _init(self, **options: Any) -> str | None:
        import ray

        level = logging.INFO if self.verbose else logging.CRITICAL
        with nullcontext() if self.verbose else _native_stderr_closed():
            context = ray.init(logging_level=level, log_to_driver=self.verbose, **options)
        return context.dashboard_url

    @contextmanager
    def _joined(self, address: str) -> Iterator[None]:
        import ray

        if "://" in address:
            raise SgtError(
                f"Cannot join Ray at {address}. On a node of the cluster use `--address auto` or "
                "HOST:6379. From elsewhere use `ray job submit`. To run on this machine, whatever "
                "RAY_ADDRESS says, use `--address local`."
            )
        try:
            self._init(address=address)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise SgtError(f"Cannot join Ray at {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()

    @contextmanager
    def _private(self, note: Callable[[str], None]) -> Iterator[None]:
        """A Ray of our own, which listens on loopback and contacts nothing."""
        token = secrets.token_hex(32)
        with ExitStack() as stack:
            stack.callback(_reload_auth)
            stack.enter_context(mock.patch.dict(os.environ, LOOPBACK, RAY_AUTH_TOKEN=token))
            home = stack.enter_context(_offline_home())
            import ray

            # Ray reads these two on import, which may have happened before.
            for constant in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
                stack.enter_context(mock.patch(f"ray._private.ray_constants.{constant}", False))
            _reload_auth()
            stack.callback(ray.shutdown)
            unused = () if self.dashboard or self.verbose else _ONLY_FOR_WATCHING
            with mock.patch.dict(os.environ, HOME=home), ExitStack() as starting:
                for method in unused:
                    starting.enter_context(
                        mock.patch(f"ray._private.node.Node.{method}", create=True)
                    )
                url = self._init(
                    address="local", num_cpus=self.cpus, include_dashboard=self.dashboard
                )
            if self.dashboard:
                note(f"Dashboard, while this runs: http://{url}\nIts token: {token}")
            yield


def real_home(is_private: bool) -> dict[str, str]:
    """For a private Ray's workers, which inherit its stand-in home.

    A runtime environment could set it, but would make Ray discard the workers it has started.
    """
    return {"HOME": os.path.expanduser("~")} if is_private else {}


def refuse_job_folder(**settings: str) -> None:
    """`ray job submit` runs a job in a copy of its working folder, which Ray later deletes."""
    for setting, path in settings.items():
        if "/runtime_resources/working_dir_files/" in path:
            raise SgtError(
                f"`{setting}` would land in the job's temporary working folder, {path}, and be "
                f"lost with it. Pass --set {setting}=s3://..., or a path that all nodes share."
            )


@contextmanager
def _native_stderr_closed() -> Iterator[None]:
    """Ray's C++ core announces itself on stderr, whatever the log level."""
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _reload_auth() -> None:
    """Make Ray read the auth mode and token from the environment again."""
    core = import_module("ray._raylet")
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _offline_home() -> Iterator[str]:
    """A home for a Ray head. Unless this file is in it, the head asks cloud metadata addresses."""
    with tempfile.TemporaryDirectory(prefix="sgt-ray-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield home

"""What the child process needs to know in order to connect."""

from typing import NamedTuple


class Options(NamedTuple):
    """Options tell the child process which Ray to join, or how to start a private one."""

    address: str
    """The cluster's address, or `local` for a private Ray."""
    cpus: int | None
    dashboard: bool
    verbose: bool
    runtime_environments: bool
    """Whether any worker has a runtime environment. If none has, a private Ray starts sooner."""

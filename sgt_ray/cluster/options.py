"""What the child process needs to know in order to connect."""

from typing import NamedTuple


class Options(NamedTuple):
    address: str
    """`local` for a private Ray."""
    cpus: int | None
    dashboard: bool
    verbose: bool
    runtime_environments: bool
    """Whether any worker will have one. Without them, a private Ray starts a second sooner."""

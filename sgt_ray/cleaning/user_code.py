"""The user's functions: carrying them to the workers, and saying how they failed."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from sgt_ray.errors import SgtError

Modules = dict[str, ModuleType]
"""Those that are loaded, by place, so that functions of one file share what it sets up."""


class Failed(Exception):
    """What a user's function did wrong, in words that follow its name."""


@dataclass(frozen=True)
class UserFunction:
    name: str
    """`module:name` or `/path/file.py:name`."""
    code: bytes
    """The source of its module."""

    @classmethod
    def read(cls, name: str) -> Self:
        if (where := name.rpartition(":")[0]).endswith(".py"):
            return cls(name, Path(where).read_bytes())
        try:
            spec = find_spec(where)
        except (Exception, SystemExit) as error:
            raise _unloadable(name, error) from None
        path = spec.origin if spec and spec.has_location else None
        return cls(name, Path(path).read_bytes() if path else b"")

    def load(self, modules: Modules) -> Callable[[Any], Any]:
        where, _, name = self.name.rpartition(":")
        try:
            if where not in modules:
                modules[where] = self._run(where) if where.endswith(".py") else import_module(where)
            function = getattr(modules[where], name)
        except (Exception, SystemExit) as error:
            raise _unloadable(self.name, error) from None
        return guarded(function)

    def _run(self, path: str) -> ModuleType:
        """The file itself may not be on this node."""
        module = sys.modules["sgt_filter"] = ModuleType("sgt_filter")
        module.__file__ = path
        exec(compile(self.code, path, "exec"), vars(module))
        return module


def guarded(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The same function, but it raises nothing other than `Failed`."""

    def call(argument: Any) -> Any:
        try:
            return function(argument)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Also sys.exit, and the panics of libraries in Rust.
            raise Failed(_describe(error)) from None

    return call


def failure(place: str, what: str, failed: Failed, duty: str) -> SgtError:
    return SgtError(
        f"{place}: {what} {failed}. Mend it so that it returns {duty}, then run the same "
        "command. The work on sources that do not use its file is kept."
    )


def _unloadable(name: str, error: BaseException) -> SgtError:
    return SgtError(f"Cannot load the filter {name}: it {_describe(error)}.")


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({'' if error.code is None else repr(error.code)})"
    return f"raised {error!r}"

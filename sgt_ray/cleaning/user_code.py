"""The user's functions: carrying them to the workers, and saying how they failed."""

import os
import sys
from collections.abc import Callable, Generator
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from sgt_ray.cleaning.user_files import FileWatch
from sgt_ray.errors import SgtError


@dataclass
class Modules:
    """These are the user's modules in one process. Functions of one file share its state."""

    loaded: dict[str, ModuleType] = field(default_factory=dict)
    """By place."""
    watch: FileWatch | None = None
    """Where it matters which files they read."""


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

    @property
    def place(self) -> str:
        return self.name.rpartition(":")[0]

    @property
    def home(self) -> str:
        """The folder of its file. Empty for a module that is imported by name."""
        return os.path.dirname(self.place)

    def load(self, modules: Modules) -> Callable[[Any], Any]:
        place, watch = self.place, modules.watch or nullcontext()
        try:
            if modules.watch and self.home and place not in modules.loaded:
                modules.watch.homes.add(self.home)
                modules.watch.expect(place, self.code)
            with watch:
                if place not in modules.loaded:
                    modules.loaded[place] = self._run(place) if self.home else import_module(place)
                function = getattr(modules.loaded[place], self.name.rpartition(":")[2])
            if modules.watch and not self.home and self.code:
                modules.watch.expect(str(modules.loaded[place].__file__), self.code)
        except (Exception, SystemExit) as error:
            raise _unloadable(self.name, error) from None

        def watched(argument: Any) -> Any:
            with watch:
                result = function(argument)
                return list(result) if isinstance(result, Generator) else result

        return guarded(watched)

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

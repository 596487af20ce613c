"""The user's own files that a filter's function reads or imports, which decide its answers too.

Python tells an audit hook of every file that it opens. What a compiled library opens by itself is
not seen, but for SQLite's databases.
"""

import glob
import hashlib
import os
import re
import site
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any

_BESIDE_THE_CODE = "CODE:"
"""Stands for the folder of the function's file, which a submitted job moves each time."""
_MATCHES_OF = "GLOB:"
_OF_THE_SYSTEM = ("/usr", "/etc", "/proc", "/sys", "/dev", "/lib", "/run", "/bin", "/var/lib")
_LISTINGS = {"os.listdir": "*", "os.walk": "**"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT

_running = threading.local()


class FileWatch:
    """In this context, it notes each file that the thread reads, and whose code asked for it.

    It forgets nothing, since a function may keep in memory what it read for an earlier shard.
    """

    def __init__(self) -> None:
        self.homes: set[str] = set()
        """The folders of the functions' files."""
        self._digests: dict[str, str] = {}
        self._readers: dict[str, set[str]] = defaultdict(set)
        """For each file, the source files of the code that was running when it was read."""
        self._written: set[str] = set()

    def __enter__(self) -> None:
        _install_hook()
        _running.watch = self

    def __exit__(self, *details: object) -> None:
        _running.watch = None

    def record(self, code: Mapping[str, bytes], home: str) -> dict[str, str]:
        """The digests of all that some source files, given with their `code`, went by.

        `changed_files` can find them again by their names, given the same `home`.
        """
        imported = self._imported_by(code)
        for file in imported:
            self._note(file, {file})
        callers = {*code, *imported}
        return {
            _movable(name, home): self._digests[name]
            for name in sorted(self._digests)
            if self._readers[name] & callers
            and name not in code
            and os.path.abspath(name) not in self._written
        }

    def _imported_by(self, code: Mapping[str, bytes]) -> set[str]:
        """The user's modules that it names, and those that they name.

        Importing opens nothing where another function has loaded the module already.
        """
        modules = (getattr(module, "__dict__", {}) for module in [*sys.modules.values()])
        files = (own.get("__file__") for own in modules if own.get("__name__") != "__main__")
        left = {file for file in files if isinstance(file, str) and self._is_the_users(file)}
        texts, found = [*code.values(), *map(os.fsencode, code)], set[str]()
        while texts:
            words = set(re.findall(rb"\w+", texts.pop()))
            named = {file for file in left if _module_name(file) in words and os.path.isfile(file)}
            found, left = found | named, left - named
            texts += [Path(file).read_bytes() for file in named]
        return found

    def hear(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event == "os.rename":
            self._written.add(os.path.abspath(os.fsdecode(arguments[1])))
            return
        if not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path, callers = (
            os.fsdecode(arguments[0]),
            (f.f_code.co_filename for f, _ in walk_stack(frame)),
        )
        if event == "open" and arguments[2] & _WRITING:
            self._written.add(os.path.abspath(path))
        elif event in ("open", "sqlite3.connect"):
            self._note(re.sub(r"__pycache__/(\w+)\.[^/]*pyc$", r"\1.py", path), callers)
        elif frame.f_code.co_filename.startswith("<frozen importlib"):
            return  # Looking for a module lists folders too.
        elif event == "glob.glob":
            self._note(path, callers, _MATCHES_OF)
        else:
            pattern = _LISTINGS.get(event) or arguments[1]
            self._note(os.path.join(glob.escape(path), str(pattern)), callers, _MATCHES_OF)

    def _note(self, path: str, callers: Iterable[str], kind: str = "") -> None:
        if path and self._is_the_users(os.path.abspath(path)):
            self._readers[kind + path].update(callers)
            if kind + path not in self._digests:
                self._digests[kind + path] = _digest(kind + path)

    def _is_the_users(self, path: str) -> bool:
        if not os.path.isabs(path) or path.startswith(_installed()) or path in self._written:
            return False
        own = tuple(f"{folder}/" for folder in (*self.homes, os.getcwd()))
        return path.startswith(own) or not path.startswith(tuple(f"{d}/" for d in _OF_THE_SYSTEM))


def changed_files(record: Mapping[str, str], home: str, known: dict[str, str]) -> list[str]:
    """Those that no longer hold what was recorded. `known` keeps digests from call to call."""
    changed = []
    for name, digest in record.items():
        path = name.replace(_BESIDE_THE_CODE, f"{home}/", 1)
        if path not in known:
            known[path] = _digest(path)
        changed += [path.removeprefix(_MATCHES_OF)] if known[path] != digest else []
    return changed


def _digest(path: str) -> str:
    """Empty for a file that is not there, which a function may also go by."""
    if path.startswith(_MATCHES_OF):
        found = glob.glob(path.removeprefix(_MATCHES_OF), recursive=True)
        names = sorted(os.path.basename(name) for name in found if "__pycache__" not in name)
        return hashlib.sha256(ascii(names).encode()).hexdigest()
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _module_name(file: str) -> bytes:
    name = os.path.basename(file.removesuffix("/__init__.py"))
    return os.fsencode(name.partition(".")[0])


def _movable(name: str, home: str) -> str:
    """A submitted job's working folder moves each time, and the files in it too."""
    if home and f"{home}/" in name:
        return name.replace(f"{home}/", _BESIDE_THE_CODE, 1)
    return name.removeprefix(f"{os.getcwd()}/")


@cache
def _installed() -> tuple[str, ...]:
    """Where Python, packages and what they download lie."""
    folders = [os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__))]
    folders += [*site.getsitepackages(), site.getusersitepackages(), os.path.expanduser("~/.cache")]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    folders += filter(None, map(os.environ.get, ("HF_HOME", "XDG_CACHE_HOME")))
    return tuple(f"{folder}/" for folder in folders)


_EVENTS = {"open", "sqlite3.connect", "os.rename", "glob.glob", "pathlib.Path.glob", *_LISTINGS}


@cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not (watch := getattr(_running, "watch", None)):
            return
        _running.watch = None  # Taking a digest opens the file again.
        try:
            watch.hear(event, arguments, sys._getframe(1))
        finally:
            _running.watch = watch

    sys.addaudithook(hook)

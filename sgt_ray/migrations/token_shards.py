"""A cache's token shards. Those of 0.1.0 do not say which files a user's function read."""

import ast

_READ_NO_FILES = {
    *("__future__", "collections", "dataclasses", "functools", "html", "itertools", "math"),
    *("re", "regex", "statistics", "string", "textwrap", "typing", "unicodedata"),
}
_CAN_READ = {"open", "__import__", "exec", "eval", "__builtins__"}


def may_read_files(code: bytes) -> bool:
    """False only for a module whose text shows that its answers depend on nothing else."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            modules = {alias.name for alias in node.names}
        else:
            modules = {node.module or ""} if isinstance(node, ast.ImportFrom) else set()
        if {name.partition(".")[0] for name in modules} - _READ_NO_FILES:
            return True
        if isinstance(node, ast.Name) and node.id in _CAN_READ:
            return True
    return not code

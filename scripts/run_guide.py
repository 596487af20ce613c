"""Run the commands of a page of the manual as they are written, with the `sgt` of this Python."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

GUIDE = Path(__file__).parent.parent / "docs/guide.md"
# What --small writes in place of each size. It also thins the data once that is downloaded.
_SMALLER = {
    "tokens: 900k": "tokens: 10k",
    "tokens: 120k": "tokens: 3k",
    "validation_tokens: 40k": "validation_tokens: 3k",
    # So few tokens are only a handful of pages.
    "block_tokens: 250k": "block_tokens: 250k\nallow: [missed_shares, uneven_validation]",
    "--vocab-size 8K": "--vocab-size 2K",
    "hidden_size: 128": "hidden_size: 32",
    "steps: 200": "steps: 2",
    "--trials 12": "--trials 5",
    "steps: 600": "steps: 5",
}
_THINNING = "find data -type f ! -name '[a-d]*' ! -name '*0100.html' -delete\n"


def commands(page: Path, is_small: bool) -> list[str]:
    """Each `sh` block. Installing, and what is only for a cluster, stand in other blocks."""
    text = page.read_text("utf-8")
    for size, smaller in _SMALLER.items() if is_small else ():
        if text.count(size) != 1:
            sys.exit(f"{page} must say {size!r} once, for --small to lower it.")
        text = text.replace(size, smaller)
    first, *others = re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [first + _THINNING * is_small, *others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty or new one to work in")
    parser.add_argument("--small", action="store_true", help="with less data and fewer steps")
    parser.add_argument("--page", type=Path, default=GUIDE, help="by default docs/guide.md")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for block in commands(options.page, options.small):
        print("".join(f"$ {line}\n" for line in block.splitlines()), end="", flush=True)
        shell = ["bash", "-euo", "pipefail", "-c", block]
        if status := subprocess.call(shell, cwd=options.folder, env=os.environ | path):
            sys.exit(status)


if __name__ == "__main__":
    main()

"""Bytes to text, for the formats that have an `encoding`."""

import codecs
import re
from collections.abc import Iterator

from sgt_ray.errors import SgtError

_FENCE = re.compile(r"\s*(`{3,}|~{3,}) ?\w*\s*")


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def has_plain_lines(encoding: str) -> bool:
    """Whether each line can be found and decoded alone, so that an invalid byte spoils no other."""
    is_stateful = codecs.lookup(encoding).name.startswith(("iso2022", "hz", "utf-7"))
    return is_utf8(encoding) or ("\n".encode(encoding) == b"\n" and not is_stateful)


def has_invalid_bytes(text: str) -> bool:
    """Whether decoding met a byte that it could not read.

    Python's `surrogateescape` leaves each as a lone surrogate, which no valid text holds.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def has_foreign_bom(head: bytes, encoding: str) -> bool:
    """Whether a file starts with UTF-8's BOM, though another encoding is set.

    UTF-8 often decodes as cp932 or cp1252 without an error, to nonsense.
    """
    return head.startswith(codecs.BOM_UTF8) and not is_utf8(encoding)


def wrong_encoding(name: str, encoding: str, evidence: str) -> SgtError:
    return SgtError(
        f"{name}: not {encoding} text ({evidence}). "
        "Give the right `encoding:`, such as cp932 or utf-16."
    )


def refuse_other_than_text(head: bytes, name: str, encoding: str) -> None:
    """Name the faults of a whole file, which would otherwise pass for a bad first row."""
    if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")):
        raise SgtError(
            f"{name}: holds compressed data where text should be. "
            "Its name must end in .gz, .zst, .bz2 or .xz, and it must be compressed only once."
        )
    if head.startswith(b"WARC/"):
        raise SgtError(f"{name} is a crawl's archive. Set `format: warc`.")
    if has_foreign_bom(head, encoding):
        raise wrong_encoding(name, encoding, "it starts with UTF-8's BOM")
    if head[:4].count(0) in (1, 2, 3):
        raise wrong_encoding(name, encoding, "line 1: zero bytes, as in UTF-16")


def without_fence(lines: Iterator[str]) -> Iterator[str]:
    """Blank out the Markdown fence that a table copied from a chat may have around it."""
    for line in lines:
        if _FENCE.fullmatch(line):
            yield "\n"
            break
        yield line
        if line.strip():
            yield from lines
            return
    held: list[str] = []  # What may be the closing fence, and the blank lines after it.
    for line in lines:
        if line.strip():
            yield from held
            held = []
        if held or _FENCE.fullmatch(line):
            held.append(line)
        else:
            yield line

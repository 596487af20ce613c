"""A JSON array, an item at a time, so that it reads like JSON Lines."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator

from sgt_ray.errors import SgtError

_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_SPACE = re.compile(r"[\s\ufeff]*")
_decode = json.JSONDecoder().raw_decode


def is_array(head: bytes) -> bool:
    return bool(_START.match(head))


def items(chunks: Iterable[bytes], name: str, limit: int) -> Iterator[bytes]:
    """Yield the JSON of each item.

    After a fault nobody can tell where the next starts, so a fault is an error.
    """
    texts = codecs.iterdecode(chunks, "utf-8", "surrogateescape")
    text, at, number, expected = "", 0, 0, "["

    def read_on() -> bool:
        """Double what is at hand, so that a long item is not parsed again and again."""
        nonlocal text, at
        pieces, size = [text[at:]], 0
        for piece in texts:
            pieces.append(piece)
            if (size := size + len(piece)) >= len(pieces[0]):
                break
        if size:
            text, at = "".join(pieces), 0
        return bool(size)

    def fault(cause: str) -> SgtError:
        return SgtError(f"{name}: item {number + 1} of its JSON array: {cause}. Mend the file.")

    while True:
        at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        if at == len(text):
            if read_on():
                continue
            if expected:
                raise fault("the file ends too early")
            return
        if expected == "item":
            try:
                end = _decode(text, at)[1]
            except (ValueError, RecursionError) as error:
                if len(text) - at > limit:
                    raise fault("invalid JSON, or longer than `max_line_bytes`") from None
                if read_on():
                    continue
                raise fault(f"invalid JSON ({getattr(error, 'msg', error)})") from None
            if end == len(text) and read_on():  # A number may go on.
                continue
            yield text[at:end].encode(errors="surrogateescape")
            at, number, expected = end, number + 1, ",]"
        elif text[at] in expected:
            at, expected = at + 1, "" if text[at] == "]" else "item"
        elif expected:
            raise fault("a comma is missing before it")
        else:
            raise fault("more follows the array's end. JSON Lines has an object on each line")

"""Folding text to what no reformatting changes: its letters and digits, in one case and width."""

import html
import json
import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

PIECE = 13
"""Texts are compared in pieces of so many bytes: a few English words, or four kana and a ?."""

# The symbols that carry meaning in a question or in code. Rules, quotes and Markdown do not.
_SYMBOLS = "?+/<>()[]{}^%&"
_DROPPED, _BETWEEN_TEXTS, _SEVERAL = 0, 1, 0x110000
_IDEOGRAPHS = range(0x20000, 0x40000)
_ENTITY = re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});")
_MOST_ESCAPINGS = 3  # As in &amp;amp;quot;
_JSON_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
_INLINE_TAG = re.compile(
    r"""(?i)</?(?:a|b|br|code|div|em|i|li|p|span|strong|su[bp]|u)"""
    r"""(?: [\w-]+=["'][^<>]{0,300})? ?/?>"""
)
_ODD = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)


@cache
def _table() -> tuple[np.ndarray, re.Pattern[str]]:
    """What each character becomes, and a pattern for those that become several, as ß does."""
    table, several = np.zeros(0x110000, "<u4"), []
    table[_IDEOGRAPHS.start : _IDEOGRAPHS.stop] = _IDEOGRAPHS
    for letter in filter(str.isprintable, map(chr, range(_IDEOGRAPHS.start))):
        if len(folded := _folded(letter)) > 1:
            several.append(letter)
        table[ord(letter)] = _SEVERAL if folded[1:] else ord(folded or "\0")
    return table, re.compile(f"[{''.join(several)}]")


def _folded(letter: str) -> str:
    """Marks go, since half-width ｶﾞ is two characters where ガ is one."""
    if unicodedata.decomposition(letter):
        letter = unicodedata.normalize("NFKD", letter)
    letter = letter.upper().casefold()
    return "".join([one for one in letter if one.isalnum() or one in _SYMBOLS])


def _mapped(text: str) -> np.ndarray:
    return _table()[0].take(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4"))


def unescaped(text: str) -> str:
    """Undo what a web page or JSON does to a text: entities, inline tags and escaped letters."""
    for _ in range(_MOST_ESCAPINGS if "&" in text else 0):
        text, count = _ENTITY.subn(lambda entity: html.unescape(entity[0]), text)
        if not count:
            break
    if "\\" in text:
        text = _JSON_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
        text = _ESCAPED_SPACE.sub(" ", text)
    return _INLINE_TAG.sub("", text) if "<" in text else text


def fold(texts: Sequence[str]) -> list[bytes]:
    if not texts:
        return []
    texts = [unicodedata.normalize("NFC", text) for text in texts]  # Hangul may come in parts.
    if (points := _mapped(" ".join(texts) + " ")).max() == _SEVERAL:
        texts = [_table()[1].sub(lambda letter: _folded(letter[0]), text) for text in texts]
        points = _mapped(" ".join(texts) + " ")
    points[np.cumsum([len(text) + 1 for text in texts]) - 1] = _BETWEEN_TEXTS
    content = str(points.compress(points != _DROPPED).data, "utf-32-le").encode()
    return content.split(bytes([_BETWEEN_TEXTS]))[:-1]


def place_in(text: str, folded_place: int) -> int:
    """About where in a text a byte of its folded form comes from."""
    widths = np.searchsorted([1, 0x80, 0x800, 0x10000], _mapped(text), "right")
    return int(np.cumsum(widths).searchsorted(folded_place, "right"))


def piece_hashes(content: bytes) -> np.ndarray:
    """One for the piece that starts at each byte, but for the last few."""
    if len(content) < PIECE:
        return np.empty(0, np.uint64)
    halves = np.ndarray(len(content) - 7, "<u8", content, strides=(1,)).copy()
    hashes = halves[: 8 - PIECE] * _ODD[0]
    hashes ^= hashes >> 32
    hashes += halves[PIECE - 8 :]
    hashes *= _ODD[1]
    return hashes

"""The prose of a Japanese text, found line by line with regular expressions."""

import re
import zlib
from typing import NamedTuple

_FENCE = re.compile(r"\s*+```++[^`]*$")
_TABLE_ROW = re.compile(r"\s*+(?:[|│┃].*[|│┃]\s*+$|[^\t]++\t++[^\t]++\t++[^\t])")
_JAPANESE = re.compile("[ぁ-ヿ㐀-鿿]")
_HIRAGANA = re.compile("[ぁ-ゖ]")
_CODE = re.compile(
    r"""^(?:\t|\ \ |[$#%>]\ |[\w-]+:\ |\W*$)  # Indented, after a prompt, a field, or only signs.
      | [=_{}<>\\$] | \w[(\[] | \w/\w | (?:^|\ )--?\w | [;:]\s*$""",
    re.VERBOSE,
)
_WORD = re.compile(r"[0-9A-Za-z]++(?:[!-/:-@\[-`{-~]++[0-9A-Za-z]++)*+")
_PRIVATE_USE, _STAND_INS = 0xF0000, 0xFFFE


class Prose(NamedTuple):
    """This is what is judged of a text, and the share of the text that it stands for."""

    text: str
    share: float


def prose_of(text: str) -> Prose:
    """Each word in ASCII becomes one character, which is not Japanese.

    Outside a line of Japanese it keeps its space. So an English paragraph or menu counts about as
    much as its translation would.
    """
    lines, size = [], -1
    for line in _unfenced(text.split("\n")) if "```" in text else text.split("\n"):
        if _TABLE_ROW.match(line):
            continue
        if _HIRAGANA.search(line):
            lines.append(_WORD.sub(_stand_in, line).replace(" ", ""))
        elif _JAPANESE.search(line) or not line.strip() or not _CODE.search(line):
            lines.append(_WORD.sub(_stand_in, line).replace(". ", ".\n"))
        else:
            continue
        size += len(line) + 1
    return Prose("\n".join(lines), max(size, 0) / max(len(text), 1))


def _unfenced(lines: list[str]) -> list[str]:
    """A fence that is never closed is none."""
    fences = [number for number, line in enumerate(lines) if _FENCE.match(line)]
    edges = [-1, *fences[: len(fences) // 2 * 2], len(lines)]
    outside = zip(edges[::2], edges[1::2], strict=True)
    return [line for before, after in outside for line in lines[before + 1 : after]]


def _stand_in(word: re.Match[str]) -> str:
    """The same for the same word, so that repeats still show."""
    return chr(_PRIVATE_USE + zlib.crc32(word[0].encode()) % _STAND_INS)

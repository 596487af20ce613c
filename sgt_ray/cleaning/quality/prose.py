"""The prose of a Japanese text, apart from its code, its tables and its foreign terms."""

import re
import zlib

_FENCE = re.compile(r"\s*(```|~~~)[^`~]*$")
_TABLE_ROW = re.compile(r"\s*[|│┃].*[|│┃]\s*$|\s*[^\t]++\t++[^\t]++\t++[^\t]")
_JAPANESE = re.compile("[ぁ-ヿ㐀-鿿]")
_HIRAGANA = re.compile("[ぁ-ゖ]")
_CODE = re.compile(
    r"""^(?:\t|\ \ |[$#%>]\ |[\w-]+:\ |\W*$)  # Indented, after a prompt, a field, or only signs.
      | [=_{}<>\\$] | \w[(\[] | \w/\w | (?:^|\ )--?\w | [;:]\s*$""",
    re.VERBOSE,
)
_WORD = re.compile(r"[0-9A-Za-z]++(?:[!-/:-@\[-`{-~]++[0-9A-Za-z]++)*+")
_PRIVATE_USE, _STAND_INS = 0xF0000, 0xFFFE


def prose_of(text: str) -> str:
    """Each word in ASCII becomes one character, which is not Japanese.

    Outside a line of Japanese it keeps its space. So an English paragraph or menu counts about as
    much as its translation would.
    """
    lines, is_fenced = [], False
    for line in text.split("\n"):
        if _FENCE.match(line):
            is_fenced = not is_fenced
        elif is_fenced or _TABLE_ROW.match(line):
            continue
        elif _HIRAGANA.search(line):
            lines.append(_WORD.sub(_stand_in, line).replace(" ", ""))
        elif _JAPANESE.search(line) or not line.strip() or not _CODE.search(line):
            lines.append(_WORD.sub(_stand_in, line).replace(". ", ".\n"))
    return "\n".join(lines)


def _stand_in(word: re.Match[str]) -> str:
    """The same for the same word, so that repeats still show."""
    return chr(_PRIVATE_USE + zlib.crc32(word[0].encode()) % _STAND_INS)

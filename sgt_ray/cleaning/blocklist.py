"""`blocklist`: finding any of many words in a text."""

import re
import unicodedata
from collections.abc import Sequence

from ahocorasick_rs import BytesAhoCorasick

from sgt_ray import storage
from sgt_ray.errors import SgtError, without_secrets

# Thai, Lao, Myanmar, Khmer, Hangul (where endings join the word), kana and Han.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)


class Blocklist:
    def __init__(self, words: Sequence[str]) -> None:
        self._words, self._matcher = words, BytesAhoCorasick([word.encode() for word in words])

    def is_in(self, text: str) -> bool:
        content = text.lower().encode(errors="replace")
        for number, start, end in self._matcher.find_matches_as_indexes(content, overlapping=True):
            word = self._words[number]
            before = content[max(start - 4, 0) : start].decode(errors="ignore")[-1:]
            after = content[end : end + 4].decode(errors="ignore")[:1]
            if not (_are_one_word(before, word[0]) or _are_one_word(word[-1], after)):
                return True
        return False


def _are_one_word(left: str, right: str) -> bool:
    """So that "ass" is not found in "class", while 広告 is found in 動画広告費."""
    return left.isalnum() and right.isalnum() and not _UNSPACED.search(left + right)


def read_words(url: str) -> tuple[str, ...]:
    try:
        text = storage.read(url).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SgtError(f"The blocklist {without_secrets(url)} is not UTF-8 text. Save it as UTF-8.")
    words = {line.strip() for line in text.splitlines()} - {""}
    if not words:
        raise SgtError(
            f"The blocklist {without_secrets(url)} is empty. It takes one word on each line."
        )
    words |= {unicodedata.normalize("NFKC", word) for word in words}
    # Adding the other widths of each word is far cheaper than normalising every text.
    other_width = {
        unicodedata.normalize("NFKC", chr(code)): chr(code)
        for code in (*range(0xFF01, 0xFF5F), *range(0xFF61, 0xFFA0))
    }
    words |= {
        "".join(other_width.get(letter, letter) for letter in unicodedata.normalize("NFD", word))
        for word in words
    }
    return tuple(sorted({word.lower() for word in words}))

"""E-mail addresses in any script, and telling them from code and from the names of files."""

import re
from functools import cache
from typing import Any

import regex
from publicsuffixlist import PublicSuffixList

from sgt_ray.cleaning.scripts import IN_A_SPACED_WORD, IN_A_WORD, UNSPACED

# An address ends where its script does, or it would have no edge in 連絡はtaro@example.jpまで.
_PATTERN = r"""
    (?P<name>
        (?: (?<![{letter}_.%+]) (?<![{letter}_.%+]-) | (?<=\.\.\.) )
        [{letter}_] (?: (?!\.\.\.) [{letter}_.%+'\-] ){0,63}
      | \p{Han}{1,10} | \p{Hangul}{1,10} | [\p{Katakana}ー]{1,10} | \p{Hiragana}{1,10}
    ) @
    (?P<host> (?: (?: {letter} [{letter}\-]{0,62} | {unspaced}{1,20} ) \. ){1,8} )
    (?P<top>
        [a-z]{2,24} (?=E<gt>)  # As Perl's manuals write the closing bracket.
      | (?i: xn--[a-z0-9\-]{2,59} | [a-z]{2,24} ) (?! \.? [\p{Latin}0-9_] )
      | [{letter}--[\p{Latin}\p{N}]]{2,24}+
      | \p{Han}{2} | \p{Hangul}{2}
    )"""
EMAIL = regex.compile(
    _PATTERN.replace("{letter}", IN_A_SPACED_WORD).replace(
        "{unspaced}", f"[{IN_A_WORD}&&{UNSPACED}]"
    ),
    regex.VERBOSE | regex.V1,
)

_RESERVED = {"example", "internal", "invalid", "local", "localdomain", "localhost", "test"}
"""These serve private networks and examples, so the public list lacks them."""
_OF_A_TENSOR = {"at", "data", "ge", "gt", "lt", "mm", "mv", "ne", "to"}
"""Top-level domains that are also members of an array, where `@` is a product of matrices."""
_GENERIC = {"com", "edu", "gov", "mil", "net", "org"}
_SCALE_OR_VERSION = re.compile(r"(\d(\.\d+)?x|v?\d+\.\d+(\.[\w-]+)*)\.")
_ARGUMENTS = re.compile(r"""[(\[]([-a-z0-9_'":.*)]|$)""")
_EXPRESSION = re.compile(r"(\s[-+*/]?=|\breturn|\S\s[+*]|\w\()\s*\(*$")


@cache
def _suffixes() -> PublicSuffixList:
    return PublicSuffixList(accept_unknown=False, only_icann=True)


def is_email(match: Any) -> bool:
    name, host, top = match["name"], match["host"], match["top"].lower()
    before = match.string[max(match.start() - 12, 0) : match.start()]
    after = match.string[match.end() : match.end() + 2]
    is_marked = before.endswith("mailto:") or (before.endswith("<") and after.startswith(">"))
    if not (is_marked or top in _RESERVED or _suffixes().publicsuffix(host + top)):
        return False
    if _SCALE_OR_VERSION.fullmatch(host) or (name == "git" and after.startswith(":")):
        return False  # icon@2x.ai, package@1.2.zip and git@host.com:repo
    return not _is_code(name, host, match["top"], before, after)


def _is_code(name: str, host: str, top: str, before: str, after: str) -> bool:
    """A product such as x@w.to(device), or a decorator after an escaped line break."""
    if host.startswith("self.") or (before.endswith("\\") and name in ("n", "t")) or top == "mT":
        return True
    if top not in _OF_A_TENSOR and (len(top) == 2 or top.lower() in _GENERIC):
        return False
    if _ARGUMENTS.match(after):
        return True
    are_letters = len(name) <= 2 and len(host) <= 3
    return top in _OF_A_TENSOR and bool(are_letters or _EXPRESSION.search(before))

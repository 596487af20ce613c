"""`mask_pii`: e-mail addresses, phone numbers and public IP addresses give way to placeholders.

The patterns know only ASCII letters, or they would find no edge in 連絡はtaro@example.jpまで.
Python's `re` is too slow to try on every text, so RE2 first picks the likely lines.
"""

import ipaddress
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from sgt_ray.cleaning.arrays import as_strings

# Full-width forms, and the dashes that Japanese writers put in numbers. Lengths stay the same.
_DASHES = "‐‑‒–—―−ーｰ"
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_NARROW |= {ord(dash): ord("-") for dash in _DASHES} | {0x3000: 0x20, 0xA0: 0x20}
_WIDE = re.compile(f"[！-～\u3000\xa0]+|(?<=[0-9０-９])[{_DASHES}](?=[0-9０-９])")

_EMAIL = r"""
    (?:(?<![\w.%+]) (?<![\w.%+]-) | (?<=\.\.\.)) (?P<name>\w(?:(?!\.\.\.)[\w.%+'-]){0,63}) @
    (?P<domain>(?:[a-z0-9][a-z0-9-]{0,62}\.){1,8}) (?P<top>[a-z]{2,24}) (?!\w|\.\w)
"""
_PHONE = r"""
    (?<![\d+]) (?<!\d[-.:]) (?:
        (?<![\w)\]]) (?P<international>\+[1-9]\d{0,2} (?:[ .-]?\(\d{1,4}\))?
            (?:(?!(?<=\d{3}[ -]\d{4})\ \d\d?\b) [ .-]?\d){6,13})
      | (?<!\w) (?:1[ .-])? (?=\(?[2-9]) (?:
            \(\d{3}\)\ ?\d{3}[ .-] | \d{3}-\d{3}- | \d{3}\.\d{3}\. | (?P<spaced>\d{3}\ \d{3}\ )
        ) \d{4}
      | (?P<national>
            (?:\(0[1-9]\d{0,3}\)\ ?-?\d{1,4}[ -]? | 0[1-9]\d{0,3}\(\d{1,4}\)\ ?
              | 0[1-9]\d{0,3}(?:-\d{1,4}-|\.\d{2,4}\.) | (?<!\d\ )0[1-9]\d{0,3}\ \d{2,4}\ ) \d{3,4}
          | (?P<bare>0[1-9]\d{8,9}))
    ) (?!(?!fax|tel)\w|[-.:]\d)
"""
_IP = r"""
    (?<!\w) (?<!\w\.) (?P<v4>\d{1,3}(?:\.\d{1,3}){3}) (?!\w|\.\w)
  | (?<![\w:]) [23][0-9a-f]{3}:[0-9a-f]{1,4} (?:::?[0-9a-f]{1,4}){1,6} (?![\w]|:\w)
"""

_FILE_TYPES = {"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "html", "json", "service"}
_PHONE_LABEL = re.compile(r"(tel|phone|fax|call|電話|携帯|番号|連絡先?|☎)\W{0,5}$", re.I | re.A)
_COMMON_ENDINGS = {"com", "org", "net", "edu", "gov", "mil", "biz", "info", "email", "dev", "xyz"}
_VERSION_LABEL = re.compile(
    r"(\b(v|ver|release|build|rev|sections?|chapter)|versions?|バージョン|第|§)[\s.:=(\"'はが]{0,4}$"
    r"|(?<!\bip)(?<!addr)(?<!host)(?<!client)(?<!tcp)(?<!udp)([=<>~]=|(?<=[a-z])[-/])$",
    re.I | re.A,
)
_PORT = re.compile(r":\d{2,5}\b| port\b")
_NETWORK_WORD = re.compile(r"\bip|addr|host|server|dns|\bping|ssh|://|アドレス|サーバ", re.I | re.A)


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 30, 0) : match.start()]


def _after(match: re.Match[str]) -> str:
    return match.string[match.end() : match.end() + 8]


def _is_email(match: re.Match[str]) -> bool:
    """Not logo@2x.png, git@host.com:repo, or a product of matrices such as q@k.transpose()."""
    name, top, after = match["name"], match["top"].lower(), _after(match)[:1]
    if top in _FILE_TYPES or match["domain"] == "self." or (name == "git" and after == ":"):
        return False
    if top in _COMMON_ENDINGS or (len(top) == 2 and match["top"] != "mT"):
        return True
    return len(name) > 2 and after not in ("(", "[")


def _is_phone(match: re.Match[str]) -> bool:
    digits, is_labelled = sum(map(str.isdigit, match[0])), _PHONE_LABEL.search(_before(match))
    if match["international"]:  # Not +1234567.89, +1000000000 or +2147483647.
        least = 11 if match[0][1:].isdigit() else 10
        return least <= digits <= 15 and match[0].count(".") != 1 and match[0][-5:] != "00000"
    if not match["national"]:
        return bool(is_labelled or not match["spaced"])
    if digits not in (10, 11) or is_labelled:
        return digits in (10, 11)
    is_mobile = digits == 11 and re.match("0[5789]0", match[0])
    return not re.search(r"\w$", _before(match), re.A) and bool(is_mobile or not match["bare"])


def _is_public_address(match: re.Match[str]) -> bool:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return False
    if not address.is_global or address.is_multicast:
        return False
    if not match["v4"]:
        return True
    parts, before = address.packed, _before(match)
    if _VERSION_LABEL.search(before) or parts[3] == 0:
        return False
    # 2.6.32.5 and 1.8.0.202 are likelier versions or sections, unless the text speaks of networks.
    is_low = (max(parts) < 40 or (parts[0] < 10 and parts[1] < 20)) and len(set(parts)) > 1
    return not is_low or bool(_NETWORK_WORD.search(before) or _PORT.match(_after(match)))


class _Kind(NamedTuple):
    placeholder: str
    hint: str
    """For RE2. Every text that holds a match has this, in either width."""
    pattern: re.Pattern[str]
    confirms: Callable[[re.Match[str]], bool]


def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.VERBOSE | re.ASCII | re.IGNORECASE)


_DIGIT, _DOT = "[0-9０-９]", "[.．]"
_LETTER, _GAP = "[0-9A-Za-z０-９Ａ-Ｚａ-ｚ]", f"[-－.．()（） \u3000\xa0{_DASHES}]"
_KINDS = (
    _Kind("[EMAIL]", f"[@＠]{_LETTER}[^\\s.．]*{_DOT}{_LETTER}", _compiled(_EMAIL), _is_email),
    _Kind(
        "[IP]",
        f"{_DIGIT}({_DOT}{_DIGIT}+){{3}}|[23２３]{_LETTER}{{3}}[:：]{_LETTER}{{1,4}}[:：]",
        _compiled(_IP),
        _is_public_address,
    ),
    _Kind("[PHONE]", f"({_DIGIT}{_GAP}{{0,3}}){{10}}", _compiled(_PHONE), _is_phone),
)


def masked(texts: Sequence[str]) -> list[str]:
    result, strings = list(texts), as_strings(texts)
    for kind in _KINDS:
        for place in np.flatnonzero(pc.match_substring_regex(strings, kind.hint)).tolist():
            result[place] = _mask(result[place], kind)
    return result


def _mask(text: str, kind: _Kind) -> str:
    """Only the lines that have the hint are searched."""
    lines = text.split("\n")
    for number in np.flatnonzero(pc.match_substring_regex(as_strings(lines), kind.hint)).tolist():
        lines[number] = _mask_line(lines[number], kind)
    return "\n".join(lines)


def _mask_line(line: str, kind: _Kind) -> str:
    narrow = _WIDE.sub(lambda wide: wide[0].translate(_NARROW), line)
    pieces, done = [], 0
    for match in filter(kind.confirms, kind.pattern.finditer(narrow)):
        pieces += [line[done : match.start()], kind.placeholder]
        done = match.end()
    return "".join([*pieces, line[done:]])

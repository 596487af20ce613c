"""`language`: a text's main language, by CLD2, which has its model inside."""

import difflib
import re
from collections.abc import Collection
from importlib.util import find_spec

from sgt_ray.errors import SgtError

_STRETCH = 1000
# CLD2 keeps two codes that ISO 639 has since replaced.
_CURRENT_CODES = {"iw": "he", "jw": "jv"}
_USUAL_MISTAKES = {"jp": "ja", "cn": "zh", "kr": "ko", "nb": "no", "fil": "tl"}
_NONCHARACTERS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_REFUSED = re.compile(f"[\0-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NONCHARACTERS}]")


def can_detect() -> bool:
    """Whether pycld2 is there. A plain install leaves it out where it would have to be compiled."""
    return find_spec("pycld2") is not None


def language_of(text: str) -> str:
    """A text's language, as a code such as `ja` or `zh-hant`. `un` if there is nothing to go by."""
    import pycld2

    if len(text) > 3 * _STRETCH:  # A page's head and foot are often in another language.
        middles = (len(text) * sixths // 6 for sixths in (1, 3, 5))
        text = "\n".join(text[at - _STRETCH // 2 : at + _STRETCH // 2] for at in middles)
    try:
        found = pycld2.detect(text, isPlainText=True, bestEffort=True)[2]
    except (pycld2.error, UnicodeError):
        found = pycld2.detect(_REFUSED.sub(" ", text), isPlainText=True, bestEffort=True)[2]
    return _current(found[0][1])


def other_than(languages: Collection[str], text: str) -> str | None:
    """The text's language, unless it is one of these. `zh` takes in `zh-hant`."""
    found = language_of(text)
    return None if found in languages or found.partition("-")[0] in languages else found


def refuse_unknown(languages: Collection[str]) -> None:
    if not languages:
        return
    if not can_detect():
        raise SgtError(
            "filters.language needs pycld2, which has no wheel for platforms such as Arm Linux "
            'and Python 3.14. With a C++ compiler, run in a clone: pip install ".[language]"'
        )
    import pycld2

    detected = set(pycld2.DETECTED_LANGUAGES)
    by_name = {name.lower(): _current(code) for name, code in pycld2.LANGUAGES if name in detected}
    known = sorted(set(by_name.values()))
    if unknown := set(languages).difference(known):
        code = next(iter(unknown))
        meant = _USUAL_MISTAKES | by_name | {own: own for own in known}
        nearest = difflib.get_close_matches(re.split("[-_]", code)[0], meant, 1, 0.8)
        advice = f"Did you mean {meant[nearest[0]]!r}?" if nearest else f"Codes: {' '.join(known)}"
        raise SgtError(f"filters.language: {code!r} is no language that can be detected. {advice}")


def _current(code: str) -> str:
    return _CURRENT_CODES.get(code, code).lower()

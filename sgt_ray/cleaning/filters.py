"""A source's filters: which documents to drop, and why."""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import xxhash
from ahocorasick_rs import BytesAhoCorasick

from sgt_ray import storage
from sgt_ray.errors import SgtError, redact
from sgt_ray.recipe import Decides, Filters, deciding
from sgt_ray.sources.shard import Example, Part, Tally

EXAMPLES = 3
_EXAMPLE_CHARACTERS = 300
_SENTENCE_ENDS = tuple(".!?。．｡！？…؟।")
_AFTER_THE_END = " \t\r\xa0\u3000\"')]”’»」』）】》"
# Thai, Lao, Myanmar, Khmer, Hangul (where endings join the word), kana and Han.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)


@dataclass(frozen=True)
class Cleaner:
    """Filters with the content of their files, which the driver hands to the workers."""

    settings: Filters
    words: tuple[str, ...] = ()
    code: bytes = b""
    """The source of the module that holds the user's function."""

    @classmethod
    def load(cls, settings: Filters) -> Self:
        words = _read_words(settings.blocklist) if settings.blocklist else ()
        code = b""
        if settings.function:
            module = settings.function.rpartition(":")[0]
            path = module if module.endswith(".py") else _load(settings.function, b"")[0].__file__
            code = Path(path).read_bytes() if path else b""
            _load(settings.function, code)
        return cls(settings, words, code)

    @cached_property
    def placeless(self) -> dict[str, Any]:
        """The settings that are in use, with nothing about where their files lie."""
        settings = deciding(self.settings, Decides.TOKENS)
        if "blocklist" in settings:
            settings["blocklist"] = True
        if "function" in settings:
            settings["function"] = re.sub(r"(?s).*\.py:", ".py:", settings["function"])
        return settings

    @property
    def with_file_names(self) -> dict[str, Any]:
        """The same, with the files' names but not their folders."""
        files = self.settings.model_dump(include={"blocklist", "function"}, exclude_none=True)
        return self.placeless | {key: redact(url).rpartition("/")[2] for key, url in files.items()}

    @cached_property
    def digest(self) -> str:
        """Covers the settings and their files' content. Empty if there is nothing to do."""
        return self._digest(self.placeless) if self.placeless else ""

    def as_released(self, places: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """The settings and digest as the first release spelled them, with files at `places`."""
        settings = deciding(self.settings, Decides.TOKENS)
        if "blocklist" in settings:
            settings["blocklist"] = places.get("blocklist") or redact(settings["blocklist"])
        if "function" in settings and (earlier := places.get("function")):
            (file, _, _), name = earlier.rpartition(":"), settings["function"].rpartition(":")[2]
            if file.endswith(".py") and ".py:" in settings["function"]:
                settings["function"] = f"{file}:{name}"
        return settings, self._digest(settings)

    def _digest(self, settings: Mapping[str, Any]) -> str:
        rules = {key: value for key, value in settings.items() if key != "blocklist"}
        return xxhash.xxh3_128_hexdigest(repr((rules, self.words, self.code)).encode())

    def built_in(self) -> "Cleaner":
        """The same without the user's function."""
        return Cleaner(self.settings.model_copy(update={"function": None}), self.words)

    def clean(
        self, documents: Iterable[tuple[int, str]], part: Part, tally: Tally
    ) -> Iterator[tuple[int, str]]:
        for row, text in documents:
            reason = self._built_in_reason(text)
            if not reason and self.settings.function and not self._keeps(text, part.place(row)):
                reason = "function"
            if not reason:
                yield row, text
                continue
            tally.skipped[reason] += 1
            if tally.skipped[reason] <= EXAMPLES:
                tally.examples.append(Example(row, reason, text[:_EXAMPLE_CHARACTERS]))

    def _built_in_reason(self, text: str) -> str | None:
        settings = self.settings
        if len(text) < settings.min_characters:
            return "too_short"
        if len(text) > (settings.max_characters or len(text)):
            return "too_long"
        if settings.min_sentence_share and sentence_share(text) < settings.min_sentence_share:
            return "few_sentences"
        return "blocklist" if self.words and self._is_blocked(text) else None

    @cached_property
    def _matcher(self) -> BytesAhoCorasick:
        return BytesAhoCorasick([word.encode() for word in self.words])

    def _is_blocked(self, text: str) -> bool:
        content = text.lower().encode(errors="replace")
        for number, start, end in self._matcher.find_matches_as_indexes(content, overlapping=True):
            word = self.words[number]
            before = content[max(start - 4, 0) : start].decode(errors="ignore")[-1:]
            after = content[end : end + 4].decode(errors="ignore")[:1]
            if not (_are_one_word(before, word[0]) or _are_one_word(word[-1], after)):
                return True
        return False

    @cached_property
    def _function(self) -> Callable[[str], object]:
        return _load(str(self.settings.function), self.code)[1]

    def _keeps(self, text: str, place: str) -> bool:
        name, function = self.settings.function, self._function
        try:
            verdict = function(text)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Also sys.exit, and the panics of libraries in Rust.
            raise SgtError(
                f"{place}: the filter {name} {_describe(error)}. Finished work is kept. Mend the "
                "filter so that it returns True or False, then run the same command."
            ) from None
        if verdict not in (True, False):
            raise SgtError(f"{place}: the filter {name} gave {verdict!r:.60}, not True or False.")
        return bool(verdict)


def sentence_share(text: str) -> float:
    """The share of a text's characters that are in lines that end as sentences do."""
    lines = text.split("\n")
    ending = [line for line in lines if line.rstrip(_AFTER_THE_END).endswith(_SENTENCE_ENDS)]
    return sum(map(len, ending)) / max(len(text) - len(lines) + 1, 1)


def _are_one_word(left: str, right: str) -> bool:
    """So that "ass" is not found in "class", while 広告 is found in 動画広告費."""
    return left.isalnum() and right.isalnum() and not _UNSPACED.search(left + right)


def _read_words(url: str) -> tuple[str, ...]:
    try:
        text = storage.read(url).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SgtError(f"The blocklist {redact(url)} is not UTF-8 text. Save it as UTF-8.")
    words = {line.strip() for line in text.splitlines()} - {""}
    if not words:
        raise SgtError(f"The blocklist {redact(url)} is empty. It takes one word on each line.")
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


def _load(function: str, code: bytes) -> tuple[ModuleType, Callable[[str], object]]:
    where, _, name = function.rpartition(":")
    try:
        if where.endswith(".py"):  # The file itself may not be on this node.
            module = sys.modules["sgt_filter"] = ModuleType("sgt_filter")
            module.__file__ = where
            exec(compile(code, where, "exec"), vars(module))
        else:
            module = import_module(where)
        return module, getattr(module, name)
    except (Exception, SystemExit) as error:
        raise SgtError(f"Cannot load the filter {function}: it {_describe(error)}.") from None


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({'' if error.code is None else repr(error.code)})"
    return f"raised {error!r}"

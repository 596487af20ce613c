"""A source's filters with all that they need: what identifies them, and applying them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import xxhash

from sgt_ray.cleaning import language, pii
from sgt_ray.cleaning.blocklist import read_words
from sgt_ray.cleaning.classifier import GPU_PRECISION, Classifier
from sgt_ray.cleaning.rules import CHANGING, Drop, Rule, rules_of
from sgt_ray.cleaning.user_code import Modules, UserFunction
from sgt_ray.errors import without_secrets
from sgt_ray.recipe import Decides, Filters, deciding
from sgt_ray.sources import batches
from sgt_ray.sources.shard import Example, Part, Tally

EXAMPLES = 3
_EXAMPLE_CHARACTERS = 300


@dataclass(frozen=True)
class Cleaner:
    """Filters with the content of their files, which the driver hands to the workers."""

    settings: Filters
    words: tuple[str, ...] = ()
    functions: Mapping[str, UserFunction] = field(default_factory=dict)
    """By the key that names them."""
    classifier: Classifier | None = None
    modules: Modules | None = field(default=None, compare=False)
    """Those that it shares with other sources' cleaners in this process."""

    @classmethod
    def load(cls, settings: Filters) -> Self:
        """Finds now what would otherwise fail on every worker."""
        language.refuse_unknown(settings.language or ())
        words = read_words(settings.blocklist) if settings.blocklist else ()
        functions = {key: UserFunction.read(name) for key, name in settings.functions.items()}
        score, modules = settings.score, Modules()
        for key, function in functions.items():
            if key != "score" or not (score and score.gpus):  # The driver may have no GPU.
                function.load(modules)
        classifier = Classifier.find(score.model, score.label) if score and score.model else None
        return cls(settings, words, functions, classifier)

    @property
    def gpus(self) -> int:
        return self.settings.score.gpus if self.settings.score else 0

    @property
    def changes_text(self) -> bool:
        return any(getattr(self.settings, key) for key in CHANGING)

    @property
    def home(self) -> str:
        """The folder from which the names of its functions' files start."""
        return next(filter(None, (function.home for function in self.functions.values())), "")

    def files_read(self) -> dict[str, str]:
        """The digest of each of the user's files that its functions have read or imported."""
        if not (self.functions and self.modules and self.modules.watch):
            return {}
        loaded = self.modules.loaded
        code = {
            getattr(loaded[function.place], "__file__", None) or "": function.code
            for function in self.functions.values()
            if function.place in loaded
        }
        return self.modules.watch.record(code, self.home)

    @cached_property
    def placeless(self) -> dict[str, Any]:
        """The settings that are in use, with nothing about where their files lie."""

        def unplaced(key: str, place: str) -> object:
            if key == "blocklist" or (key == "model" and os.path.isabs(place)):
                return True
            return re.sub(r"(?s).*\.py:", ".py:", place)

        return self._with_places(unplaced)

    @property
    def with_file_names(self) -> dict[str, Any]:
        """The same, with the files' names but not their folders."""
        return self._with_places(lambda key, place: without_secrets(place).rpartition("/")[2])

    def _with_places(self, spell: Callable[[str, str], object]) -> dict[str, Any]:
        settings = deciding(self.settings, Decides.TOKENS)
        for group in (settings, settings.get("score", {})):
            for key in group.keys() & {"blocklist", "transform", "function", "model"}:
                group[key] = spell(key, group[key])
        if self.classifier and self.gpus:
            settings["score"]["precision"] = GPU_PRECISION
        return settings

    @cached_property
    def digest(self) -> str:
        """Covers the settings and their files' content. Empty if there is nothing to do."""
        return self._digest(self.placeless) if self.placeless else ""

    def as_released(self, places: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """The settings and digest as the first release spelled them, with files at `places`."""
        settings = deciding(self.settings, Decides.TOKENS)
        if "blocklist" in settings:
            settings["blocklist"] = places.get("blocklist") or without_secrets(
                settings["blocklist"]
            )
        if "function" in settings and (earlier := places.get("function")):
            file, name = earlier.rpartition(":")[0], settings["function"].rpartition(":")[2]
            if file.endswith(".py") and ".py:" in settings["function"]:
                settings["function"] = f"{file}:{name}"
        return settings, self._digest(settings)

    def _digest(self, settings: Mapping[str, Any]) -> str:
        rules = {key: value for key, value in settings.items() if key != "blocklist"}
        code = {key: function.code for key, function in self.functions.items()}
        covered = (rules, self.words, code.pop("function", b""), *code.values())
        model = (self.classifier.version,) if self.classifier else ()
        return xxhash.xxh3_128_hexdigest(repr(covered + model).encode())

    def only(self, *keys: str) -> "Cleaner":
        settings = Filters.model_construct(**{key: getattr(self.settings, key) for key in keys})
        return replace(self, settings=settings, words=self.words if settings.blocklist else ())

    def without(self, *keys: str) -> "Cleaner":
        return self.only(*(key for key in Filters.model_fields if key not in keys))

    def on_cpus(self) -> "Cleaner":
        score = self.settings.score and self.settings.score.model_copy(update={"gpus": 0})
        return replace(self, settings=self.settings.model_copy(update={"score": score}))

    def built_in(self) -> "Cleaner":
        """Without what may hang, crash or take long, which only workers should run."""
        return self.without("transform", "function", "score")

    @cached_property
    def _rules(self) -> list[tuple[str, Rule]]:
        modules = self.modules or Modules()
        return list(rules_of(self.settings, self.words, self.functions, self.classifier, modules))

    def clean(
        self,
        documents: Iterable[tuple[int, str]],
        part: Part,
        tally: Tally,
        originals: dict[int, str] | None = None,
    ) -> Iterator[tuple[int, str]]:
        """The documents that stay, as they are to be tokenized.

        `originals` gets the text that each had before, by its row, where that was another.
        """
        for rows, texts in batches(documents):
            dropped, before = [], dict(zip(rows, texts, strict=True))
            for name, rule in self._rules:
                outcomes = rule(texts, lambda i: part.place(rows[i]))  # noqa: B023
                judged = list(zip(rows, texts, outcomes, strict=True))
                dropped += [(row, old, new) for row, old, new in judged if isinstance(new, Drop)]
                kept = [(row, old, new) for row, old, new in judged if not isinstance(new, Drop)]
                if name in CHANGING and (changed := sum(old != new for _, old, new in kept)):
                    tally.changed[name] += changed
                rows, texts = [row for row, _, _ in kept], [text for _, _, text in kept]
            for row, text, drop in sorted(dropped):
                self._count(row, text, drop.reason, tally)
            for row, text in zip(rows, texts, strict=True):
                if originals is not None and text != before[row]:
                    originals[row] = before[row]
                yield row, text

    def _count(self, row: int, text: str, reason: str, tally: Tally) -> None:
        tally.skipped[reason] += 1
        if tally.skipped[reason] <= EXAMPLES:
            start = text[: 2 * _EXAMPLE_CHARACTERS]
            if self.settings.mask_pii:
                [start] = pii.masked([start], self.settings.pii_kinds)
            tally.examples.append(Example.of(row, reason, start[:_EXAMPLE_CHARACTERS]))

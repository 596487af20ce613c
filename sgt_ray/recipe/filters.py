"""A source's `filters`, in the order in which they apply."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from sgt_ray.config import Count, Location, Settings, as_list, locate
from sgt_ray.recipe.conditions import Condition, read_conditions
from sgt_ray.recipe.decides import ForNeither, ForTokens
from sgt_ray.recipe.quality import Quality, WrittenQuality, read_quality


def _locate_function(function: str, info: ValidationInfo) -> str:
    module, _, name = function.rpartition(":" if ":" in function else ".")
    if not module or not name.isidentifier():
        raise ValueError("write it as module:name or file.py:name")
    is_file = module.endswith(".py")
    path = locate(module if is_file else module.replace(".", "/") + ".py", info)
    return f"{path if is_file or os.path.isfile(path) else module}:{name}"


def _locate_model(model: str, info: ValidationInfo) -> str:
    if "://" in (path := locate(model, info)):
        raise ValueError("must be a Hub id, or a folder")
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?", model)
    return model if is_hub_id and not os.path.isdir(path) else path


Function = Annotated[str, AfterValidator(_locate_function)]
"""`module:name` or `file.py:name`."""
Languages = Annotated[
    list[str],
    BeforeValidator(as_list, str | list[str]),
    AfterValidator(lambda codes: sorted({code.lower() for code in codes})),
    Field(min_length=1),
]
_PiiKind = Literal["email", "ip", "phone"]
PII_KINDS: tuple[str, ...] = get_args(_PiiKind)


def _read_kinds(written: Any) -> Any:
    """There is one spelling for each choice, since ids cover it."""
    with suppress(ValidationError):
        return TypeAdapter(bool).validate_python(written)
    kinds = sorted(set(map(str, written if isinstance(written, list | tuple) else [written])))
    if set(kinds) - set(PII_KINDS):
        raise ValueError(f"must be true, or a list from {', '.join(PII_KINDS)}, not {written!r}")
    return kinds if 0 < len(kinds) < len(PII_KINDS) else bool(kinds)


PiiKinds = Annotated[
    bool | list[_PiiKind], BeforeValidator(_read_kinds, bool | _PiiKind | list[_PiiKind])
]


class Score(Settings):
    """Keeps the documents that a classifier, or a function, gives a score within these limits."""

    model: ForTokens[Annotated[str, AfterValidator(_locate_model)] | None] = None
    """A Hub id or a folder that transformers loads as a sequence classifier."""
    label: ForTokens[str | None] = None
    """For a model with several labels: the one whose probability is the score."""
    function: ForTokens[Function | None] = None
    """It takes a list of texts, and returns a number for each."""
    min: ForTokens[float | None] = None
    """The lowest score that stays. Give this, `max` or `top`."""
    max: ForTokens[float | None] = None
    """The highest score that stays."""
    top: ForTokens[float | None] = Field(default=None, gt=0, le=1)
    """For `sgt curate`: the share of the documents that stays, from the highest score down."""
    batch_size: ForNeither[int] = Field(default=16, gt=0)
    """Texts in each call."""
    gpus: ForNeither[int] = Field(default=0, ge=0)
    """How many GPUs to score on. Each gets an actor of its own, and runs `model` in bf16."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.model is None) == (self.function is None):
            raise ValueError("give either `model` or `function`")
        if self.label and not self.model:
            raise ValueError("`label` goes with `model`")
        if self.top and (self.min is not None or self.max is not None):
            raise ValueError("give `top` or limits, and not both")
        if self.min is None and self.max is None and not self.top:
            raise ValueError("give `min`, `max` or both, or `top`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max, so no document could pass")
        return self


class Filters(Settings):
    """Which of a source's documents to drop or change, before they are tokenized."""

    where: ForTokens[
        Annotated[dict[str, Condition] | None, BeforeValidator(read_conditions, dict | None)]
    ] = None
    """Conditions on the row's other columns."""
    url_blocklist: ForTokens[Location | None] = None
    """A file with a domain on each line. It covers their subdomains."""
    transform: ForTokens[Function | None] = None
    """It takes the text, and returns another, or None to drop it."""
    mask_pii: ForTokens[PiiKinds] = False
    """Replace e-mail addresses, phone numbers and public IP addresses, or the kinds listed."""
    repeated_lines: ForTokens[int | None] = Field(default=None, gt=0)
    """For `sgt curate`: remove the lines that more than so many documents have."""
    min_characters: ForTokens[Count] = 0
    """Drop shorter texts."""
    max_characters: ForTokens[Count | None] = Field(default=None, gt=0)
    """Drop longer texts."""
    min_sentence_share: ForTokens[float] = Field(default=0, ge=0, le=1)
    """The least share of the text in lines that end as sentences do."""
    blocklist: ForTokens[Location | None] = None
    """A file with a word or phrase on each line."""
    language: ForTokens[Languages | None] = None
    """Drop a text whose main language is another."""
    quality: ForTokens[
        Annotated[Quality | None, BeforeValidator(read_quality, WrittenQuality | None)]
    ] = None
    """The rules for `en`, `ja` or `code`, with any changes."""
    function: ForTokens[Function | None] = None
    """It takes the text, and returns True to keep it."""
    score: ForTokens[Score | None] = None
    """Keep what a classifier scores within limits."""

    @property
    def pii_kinds(self) -> Sequence[str]:
        return PII_KINDS if self.mask_pii is True else self.mask_pii or ()

    @property
    def only_for_curate(self) -> list[str]:
        """The keys in use that judge a document by all the others."""
        keys = {"repeated_lines": self.repeated_lines, "score.top": self.score and self.score.top}
        return [key for key, value in keys.items() if value]

    @property
    def functions(self) -> dict[str, str]:
        """The user's functions, by the key that names them."""
        scorer = self.score.function if self.score else None
        named = {"transform": self.transform, "function": self.function, "score": scorer}
        return {key: function for key, function in named.items() if function}

"""The recipe: which sources go into a build, in what shares, and where it is written."""

from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from sgt_ray.allow import ForBuilds
from sgt_ray.config import Count, Location, Settings, Size, TokenizerName, as_list
from sgt_ray.errors import without_secrets
from sgt_ray.recipe.decides import ForBlocks, ForNeither, ForTokens
from sgt_ray.recipe.exams import Exam, as_exams
from sgt_ray.recipe.source import MinShards, Source
from sgt_ray.recipe.stage import Stage


def _similarity(written: object) -> object:
    return {"true": 0.8, "false": None}.get(str(written).lower(), written)


def _bos(written: object) -> object:
    return {"true": None, "false": False}.get(str(written).lower(), written)


_Token = Annotated[str, Field(min_length=1)]
Bos = Annotated[_Token | Literal[False] | None, BeforeValidator(_bos, _Token | bool | None)]
_Share = Annotated[float, Field(ge=0.5, le=1)] | None
Similarity = Annotated[_Share, BeforeValidator(_similarity, _Share | bool)]
Exams = Annotated[list[Exam], BeforeValidator(as_exams, str | Exam | list[str | Exam] | None)]
Allowed = Annotated[list[ForBuilds], BeforeValidator(as_list, ForBuilds | list[ForBuilds])]


class Recipe(Settings):
    """Everything that decides a build's bytes, and where they go."""

    output: ForNeither[Location]
    """Where the blocks go: a folder, or an s3:// or hf://datasets/ URL."""
    cache: ForNeither[Location] = Field(default="", validate_default=True)
    """Token shards and scratch. By default `sgt-cache` beside the output."""
    tokenizer: ForTokens[TokenizerName] = "gpt2"
    """A Hub id or the path of a tokenizer.json."""
    eos_token: ForTokens[str | None] = None
    """The EOS, a special token that ends every document. By default the tokenizer's end of text."""
    bos_token: ForTokens[Bos] = None
    """A special token to put before every document, or false. By default the tokenizer's own."""
    seed: ForBlocks[int] = Field(default=0, ge=0)
    """Decides the order."""
    block_tokens: ForBlocks[Count] = Field(default=100_000_000, gt=0, le=2**31 - 1)
    """The tokens in each file of the output."""
    total_tokens: ForBlocks[Count | None] = Field(default=None, gt=0)
    """Training tokens, BOS and EOS included."""
    stages: ForBlocks[list[Stage]] = []  # noqa: RUF012
    """In place of `total_tokens`: stretches of the training split, each with its own mixture."""
    min_shards: ForBlocks[MinShards] = None
    """How many shards of each source to draw on at least, or `all`. By default 8."""
    validation_tokens: ForBlocks[Count] = 0
    """The size of the val split."""
    validation_from: ForBlocks[Location | None] = None
    """In place of `validation_tokens`: an output whose val split becomes this one's."""
    dedup: ForBlocks[bool] = False
    """Drop documents whose tokens equal an earlier one's."""
    near_duplicates: ForBlocks[Similarity] = None
    """The similarity from which a document is a copy. It implies `dedup`."""
    decontaminate: ForTokens[Exams] = []  # noqa: RUF012
    """Exams whose questions are to be kept out of the data."""
    on_bad_row: ForNeither[Literal["error", "skip"]] = "error"
    """Whether a malformed row stops the build, or is left out and listed."""
    max_bad_row_share: ForNeither[float] = Field(default=0.9, ge=0, le=1)
    """With `skip`, a large shard that has a greater share of bad rows stops the build."""
    max_line_bytes: ForNeither[Size] = Field(default=256_000_000, gt=0)
    """A longer line, CSV cell or text file stops the build."""
    scratch_limit: ForNeither[Size] = Field(default=64_000_000_000, gt=0)
    """The most that the shuffle's runs may take in the cache at one time."""
    shuffle_in_memory: ForNeither[bool] = True
    """Whether blocks come straight from the cache where one machine's memory can hold it."""
    allow: ForNeither[Allowed] = []  # noqa: RUF012
    """The refusals to overrule, by name."""
    sources: ForBlocks[dict[str, Source]] = Field(min_length=1)
    """The sources, by name."""

    @field_validator("output", "validation_from")
    @classmethod
    def _holds_blocks(cls, output: str | None) -> str | None:
        if output and output.startswith("http"):
            raise ValueError("must be a folder, or an s3:// or hf://datasets/ URL")
        return output

    @field_validator("cache", mode="before")
    @classmethod
    def _default_cache(cls, cache: object, info: ValidationInfo) -> object:
        if str(cache).startswith(("hf://", "http://", "https://")):
            raise ValueError("must be a folder or an s3:// URL")
        parent = info.data.get("output", "").rpartition("/")[0]
        has_room_beside = not parent.startswith("hf:") and parent != "s3:/"
        return cache or (f"{parent}/sgt-cache" if has_room_beside else "sgt-cache")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stages:
            self._check_stages()
        else:
            self._check_weights()
        if self.validation_from and self.validation_tokens:
            raise ValueError("give `validation_from` or `validation_tokens`, and not both")
        if self.validation_from == self.output:
            raise ValueError("`validation_from` must be another output than this recipe's own")
        if self.validation_from and "validation_from" in self.sources:
            raise ValueError("sources.validation_from: that name is kept for the val split")
        if self.cache == self.output or f"{self.output}/".startswith(self.cache_folders):
            raise ValueError("output must not be the cache, nor in its tokens, builds or scratch")
        return self

    def _check_weights(self) -> None:
        for name in (name for name, source in self.sources.items() if source.weight == 0):
            raise ValueError(
                f"sources.{name}.weight: input should be greater than 0, without `stages`"
            )
        unweighted = [name for name, source in self.sources.items() if source.weight is None]
        if 0 < len(unweighted) < len(self.sources):
            raise ValueError(
                f"give a weight to every source or to none. Without one: {', '.join(unweighted)}"
            )
        for name in unweighted if self.total_tokens is None else ():
            if self.sources[name].max_epochs != 1:
                raise ValueError(
                    f"sources.{name}.max_epochs needs weights or total_tokens: "
                    "without them every document is used once"
                )

    def _check_stages(self) -> None:
        if self.total_tokens:
            raise ValueError("give `stages` or `total_tokens`, and not both")
        names = [stage.name for stage in self.stages]
        for stage in self.stages:
            if names.count(stage.name) > 1:
                raise ValueError(f"stages: two are named {stage.name!r}")
            for name in (name for name in stage.weights or () if name not in self.sources):
                raise ValueError(
                    f"stages.{stage.name}.weights: there is no source {name!r}, only "
                    f"{', '.join(self.sources)}"
                )
            if not self.sources_in(stage):
                raise ValueError(f"stages.{stage.name} needs `weights`: each source's own is 0")

    def sources_in(self, stage: Stage | None) -> list[str]:
        """Those that give tokens to a stage, or to a recipe without stages, in their own order."""
        if weights := self._weights(stage):
            return list(weights)
        return [name for name, source in self.sources.items() if source.weight is None]

    def shares_in(self, stage: Stage | None) -> list[Fraction] | None:
        """For each of those, its share of the tokens. None where the sources' sizes decide."""
        if len(self.sources_in(stage)) == 1 and self.training_tokens:
            return [Fraction(1)]
        weights = self._weights(stage).values()
        return [weight / sum(weights) for weight in weights] or None

    def _weights(self, stage: Stage | None) -> dict[str, Fraction]:
        own = {name: source.weight for name, source in self.sources.items()}
        given = (stage and stage.weights) or own
        return {name: Fraction(str(given[name])) for name in self.sources if given.get(name)}

    @property
    def shares(self) -> list[Fraction] | None:
        """Each source's share of the tokens, over all stages, or None where sizes decide."""
        if not self.stages:
            return self.shares_in(None)
        tokens = dict.fromkeys(self.sources, Fraction())
        for stage in self.stages:
            if not (shares := self.shares_in(stage)):
                return None
            for name, share in zip(self.sources_in(stage), shares, strict=True):
                tokens[name] += stage.tokens * share
        return [amount / sum(tokens.values()) for amount in tokens.values()]

    @property
    def training_tokens(self) -> int | None:
        """None where the sources' sizes decide."""
        return sum(stage.tokens for stage in self.stages) or self.total_tokens

    @property
    def idle_sources(self) -> list[str]:
        """Those that no stage uses."""
        used = {name for stage in self.stages for name in self.sources_in(stage)}
        return [name for name in self.sources if self.stages and name not in used]

    @property
    def drops_copies(self) -> bool:
        return self.dedup or bool(self.near_duplicates)

    @property
    def cache_folders(self) -> tuple[str, ...]:
        """All that a build writes in the cache starts with one of these."""
        return tuple(f"{self.cache}/{name}/" for name in ("tokens", "text", "builds", "scratch"))

    @property
    def unshareable(self) -> list[str]:
        return [name for name, source in self.sources.items() if source.redistribute is False]

    def public(self) -> dict[str, Any]:
        """The resolved recipe as plain data, without the secrets that URLs may hold."""
        settings = self.model_dump(mode="json")
        for source in settings["sources"].values():
            source["path"] = [without_secrets(path) for path in source["path"]]
            for key in ("blocklist", "url_blocklist"):
                if source["filters"] and source["filters"][key]:
                    source["filters"][key] = without_secrets(source["filters"][key])
        for exam in settings["decontaminate"]:
            exam["path"] = without_secrets(exam["path"])
        return settings

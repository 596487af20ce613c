"""An entry of `sources`."""

from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from sgt_ray.config import Columns, Encoding, Location, Settings, as_list
from sgt_ray.recipe.decides import ForBlocks, ForNeither, ForTokens
from sgt_ray.recipe.filters import Filters

Format = Literal["jsonl", "parquet", "arrow", "csv", "text", "tokens", "warc", "html"]
MinShards = PositiveInt | Literal["all"] | None


class Source(Settings):
    """One corpus: a set of shards that has one share of the output."""

    path: ForTokens[
        Annotated[list[Location], BeforeValidator(as_list, str | list[str]), Field(min_length=1)]
    ]
    """Files, folders, globs or URLs."""
    weight: ForBlocks[float | None] = Field(default=None, ge=0)
    """The share of tokens, relative to the other sources' weights. 0 needs `stages`."""
    max_epochs: ForBlocks[float] = Field(default=1, gt=0, le=10_000)
    """How often the source may be repeated to fill its share."""
    min_shards: ForBlocks[MinShards] = None
    """In place of the recipe's `min_shards`."""
    text_field: ForTokens[str] = "text"
    """The field or column that holds the text. Dots reach into objects."""
    format: ForTokens[Format | None] = None
    """Taken from the file names unless given."""
    encoding: ForTokens[Encoding] = "utf-8"
    """Of the files, such as cp932."""
    dtype: ForTokens[Literal["uint16", "uint32"] | None] = None
    """For token files that have no header."""
    quotes: ForTokens[bool | None] = None
    """For CSV and TSV. False where quotes are only text, and enclose no cell."""
    columns: ForTokens[Columns | None] = None
    """For a CSV or TSV that has no header: the names of its columns."""
    extractor: ForTokens[Literal["resiliparse", "trafilatura"]] = "resiliparse"
    """For web pages: what takes the main text out of them."""
    original_field: ForTokens[str | None] = None
    """For curated text: the column with a hash of each text as it was before the filters."""
    filters: ForTokens[Filters | None] = None
    """Rules that drop or change documents."""
    language: ForNeither[str | None] = None
    """A label for `sgt plan`, the report and the cards. It filters nothing."""
    license: ForNeither[str | None] = None
    """A label for the report and the cards."""
    redistribute: ForNeither[bool | None] = None
    """False keeps the output out of public repos. A private or gated repo is false by default."""

    @model_validator(mode="after")
    def _fits_format(self) -> Self:
        if self.dtype and self.format not in (None, "tokens"):
            raise ValueError(f"`dtype` is for token files, and the format is {self.format}")
        for key in ("where", "url_blocklist") if self.has_a_file_each else ():
            if getattr(self.filters, key, None):
                raise ValueError(
                    f"`filters.{key}` needs columns, and {self.format} files have none"
                )
        if self.format == "text" and self.extractor != "resiliparse":
            raise ValueError("`extractor` goes with `format: html`")
        filters = self.filters or Filters()
        is_code = "code" in (self.language, (filters.quality or {}).get("preset"))
        if filters.repeated_lines and is_code:
            raise ValueError("`filters.repeated_lines` would ruin code, whose lines repeat")
        return self

    @property
    def has_a_file_each(self) -> bool:
        """Whether each document is a file."""
        return self.format in ("text", "html")

    @property
    def epoch_limit(self) -> Fraction:
        return Fraction(str(self.max_epochs))

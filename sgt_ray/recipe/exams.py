"""The keys of an entry of the recipe's `decontaminate`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from sgt_ray.config import Columns, Encoding, Location, Settings, as_list
from sgt_ray.recipe.decides import ForTokens
from sgt_ray.recipe.source import Source


class Exam(Settings):
    """An exam holds questions that a model will be tested on, and so must not be trained on."""

    path: ForTokens[Location] = Field(examples=["exams/code.jsonl.gz"])
    """A file, folder, glob or URL, of JSON, JSONL, Parquet, Arrow or CSV."""
    fields: ForTokens[Columns | None] = Field(default=None, examples=[["prompt"]])
    """The columns that hold the questions. Each is looked for by itself, as is each string of a
    list, such as a chat's messages. By default the [usual ones](duplicates.md#decontaminate).
    """
    format: ForTokens[Literal["jsonl", "parquet", "arrow", "csv"] | None] = Field(
        default=None, examples=["csv"]
    )
    """The files' format: `jsonl`, `parquet`, `arrow` or `csv`. By default from the files' names."""
    encoding: ForTokens[Encoding] = Field(default="utf-8", examples=["cp932"])
    """The files' text encoding."""
    quotes: ForTokens[bool | None] = Field(default=None, examples=[False])
    """Whether quotes enclose cells in a CSV or TSV. By default as for a source."""
    columns: ForTokens[Columns | None] = Field(
        default=None, examples=[["question", "A", "B", "C", "D", "answer"]]
    )
    """The names of the columns, for a CSV or TSV that has no header."""

    def source(self) -> Source:
        """Describe the exam's files as a source, so that they are listed and read like one."""
        how = self.model_dump(include={"format", "encoding", "quotes", "columns"})
        return Source(path=[self.path], **how)


def as_exams(written: Any) -> Any:
    """Expand the short forms: a bare path stands for an entry, and one entry for a list."""
    entries: Any = [] if written is None else as_list(written)
    return [one if isinstance(one, Mapping | Exam) else {"path": one} for one in entries]

"""An entry of `decontaminate`."""

from collections.abc import Mapping
from typing import Any, Literal

from sgt_ray.config import Columns, Encoding, Location, Settings, as_list
from sgt_ray.recipe.decides import ForTokens
from sgt_ray.recipe.source import Source


class Exam(Settings):
    """Questions that a model will be tested on, and so must not be trained on."""

    path: ForTokens[Location]
    """JSONL, Parquet, Arrow or CSV: a file, folder, glob or URL."""
    fields: ForTokens[Columns | None] = None
    """The columns that hold the questions. By default, the usual ones."""
    format: ForTokens[Literal["jsonl", "parquet", "arrow", "csv"] | None] = None
    """Taken from the file names unless given."""
    encoding: ForTokens[Encoding] = "utf-8"
    """Of the files, such as cp932."""
    quotes: ForTokens[bool | None] = None
    """For CSV and TSV. False where quotes are only text."""
    columns: ForTokens[Columns | None] = None
    """For a CSV or TSV that has no header: the names of its columns."""

    def source(self) -> Source:
        """How to find and read its files."""
        how = self.model_dump(include={"format", "encoding", "quotes", "columns"})
        return Source(path=[self.path], **how)


def as_exams(written: Any) -> Any:
    """A bare path stands for an entry, and one entry for a list."""
    entries: Any = [] if written is None else as_list(written)
    return [one if isinstance(one, Mapping | Exam) else {"path": one} for one in entries]

"""datatrove's pipeline from WARC to Parquet, as FineWeb's begins, with a process for each core."""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter, LanguageFilter
from datatrove.pipeline.readers import WarcReader
from datatrove.pipeline.writers import ParquetWriter

if __name__ == "__main__":
    archives, output, language_model = sys.argv[1:]
    language = LanguageFilter(["en"])
    language.model.MODEL_URL = language_model
    pipeline = [
        WarcReader(archives),
        # `deduplicate` would drop the copies of each page before the filters had to judge them.
        Trafilatura(deduplicate=False),
        language,
        GopherRepetitionFilter(),
        GopherQualityFilter(),
        ParquetWriter(f"{output}/data"),
    ]
    cores = os.cpu_count() or 1
    LocalPipelineExecutor(pipeline, cores, cores, logging_dir=f"{output}/logs").run()

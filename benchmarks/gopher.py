"""datatrove's Gopher filters on a file of texts. Prints the seconds, and each text's verdict.

With `spaces`, it is given our words, which shows how much of any difference is due to its own.
"""

import json
import sys
import time
from pathlib import Path

from datatrove.data import Document
from datatrove.pipeline.filters import gopher_quality_filter, gopher_repetition_filter

if __name__ == "__main__":
    texts = json.loads(Path(sys.argv[1]).read_bytes())
    if sys.argv[2] == "spaces":
        for module in (gopher_quality_filter, gopher_repetition_filter):
            module.split_into_words = lambda text, language: text.split()
    filters = [
        gopher_quality_filter.GopherQualityFilter(),
        gopher_repetition_filter.GopherRepetitionFilter(),
    ]

    def verdict(text: str) -> str | None:
        outcomes = (one.filter(Document(text, "")) for one in filters)
        return next((outcome[1] for outcome in outcomes if outcome is not True), None)

    verdict("Loading its word splitter takes no part in the time.")
    started = time.process_time()
    verdicts = list(map(verdict, texts))
    print(json.dumps([time.process_time() - started, verdicts]))

"""How well pages are extracted, and how fast a crawl is curated, beside datatrove.

PAGES is JSONL, plain or xz, with each page's `url`, its `html` and its labelled main `text`.
"""

import argparse
import gzip
import json
import lzma
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

import pyarrow.dataset
from measure import SGT, Run, measure

from sgt_ray import terminal

_PAGES_IN_AN_ARCHIVE = 750


def write_archives(pages: list[dict[str, str]], times: int, folder: Path) -> None:
    records = []
    for page in pages:
        block = f"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n{page['html']}"
        head = (
            f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: {page['url']}\r\n"
            "WARC-Record-ID: <urn:x>\r\nWARC-Date: 2024-01-01T00:00:00Z\r\n"
            "WARC-Identified-Payload-Type: text/html\r\n"
            "Content-Type: application/http; msgtype=response\r\n"
            f"Content-Length: {len(block.encode())}\r\n\r\n"
        )
        records.append(gzip.compress(f"{head}{block}\r\n\r\n".encode()))
    records *= times
    folder.mkdir()
    for first in range(0, len(records), _PAGES_IN_AN_ARCHIVE):
        content = b"".join(records[first : first + _PAGES_IN_AN_ARCHIVE])
        (folder / f"{first:09}.warc.gz").write_bytes(content)


def curate(archives: Path, work: Path, **keys: object) -> tuple[Run, list[dict]]:
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    recipe = {"output": "blocks", "sources": {"web": {"path": str(archives), **keys}}}
    (work / "recipe.yaml").write_text(json.dumps(recipe))
    run = measure([*SGT, "curate", work / "recipe.yaml", "--to", work / "text"])
    return run, pyarrow.dataset.dataset(work / "text/data").to_table(["url", "text"]).to_pylist()


def f1(pages: list[dict[str, str]], texts: dict[str, str]) -> str:
    """Of the mean precision and the mean recall of the pages' word 4-grams."""

    def ngrams(text: str) -> Counter[tuple[str, ...]]:
        words = re.findall(r"\w+", text)
        return Counter(tuple(words[at : at + 4]) for at in range(max(len(words) - 3, 1)))

    pairs = [(ngrams(page["text"]), ngrams(texts.get(page["url"], ""))) for page in pages]
    precision, recall = (
        fmean((pair[0] & pair[1]).total() / pair[side].total() for pair in pairs) for side in (1, 0)
    )
    both = 2 * precision * recall / (precision + recall)
    return f"F1 {both:.3f}, precision {precision:.3f}, recall {recall:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path)
    parser.add_argument("--times", type=int, nargs="+", default=[100], help="copies of each page")
    parser.add_argument("--datatrove-python", help="it runs on the first of --times")
    parser.add_argument("--language-model", help="fastText's lid.176, for datatrove")
    options = parser.parse_args()
    with (lzma.open if options.pages.suffix == ".xz" else open)(options.pages, "rb") as lines:
        pages = list(map(json.loads, lines))
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_archives(pages, 1, work / "once")
        for extractor in ("resiliparse", "trafilatura"):
            _, rows = curate(work / "once", work / "ours", extractor=extractor)
            print(f"{extractor}: {f1(pages, {row['url']: row['text'] for row in rows})}")
        for times in options.times:
            write_archives(pages, times, archives := work / str(times))
            run, rows = curate(archives, work / "ours", filters={"language": "en", "quality": "en"})
            ours = {row["url"] for row in rows}
            print(
                f"sgt curate, {len(pages) * times:,} pages: {run.seconds:.1f} s, "
                f"{terminal.size(run.peak_bytes)}, keeps {len(rows):,} ({len(ours)} distinct)"
            )
            if options.datatrove_python and times == options.times[0]:
                script = Path(__file__).with_name("their_crawl.py")
                arguments = [archives, work / "theirs", options.language_model]
                other = measure([options.datatrove_python, script, *arguments])
                kept = pyarrow.dataset.dataset(work / "theirs/data").to_table(["metadata"])
                theirs = {row["metadata"]["url"] for row in kept.to_pylist()}
                print(
                    f"datatrove: {other.seconds:.1f} s, {other.seconds / run.seconds:.1f}x as "
                    f"long, keeps {len(kept):,} ({len(theirs)} distinct, "
                    f"{len(theirs & ours)} as we do)"
                )
            shutil.rmtree(archives)


if __name__ == "__main__":
    main()

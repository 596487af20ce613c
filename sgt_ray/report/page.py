"""The report on a build."""

import json
import os
from collections import Counter
from contextlib import suppress

from sgt_ray import storage, terminal
from sgt_ray.blocks.manifest import BORROWED, DROPPED
from sgt_ray.blocks.opened import OpenedBuild
from sgt_ray.blocks.reader import as_url, split_of
from sgt_ray.report import charts
from sgt_ray.report.html import place_of_page, write_page
from sgt_ray.report.matches import read_matches
from sgt_ray.report.show import passage
from sgt_ray.report.survey import survey
from sgt_ray.tokenizer import Encoder

_SAMPLE_TOKENS = 300


def write_report(output: str | os.PathLike[str], to: str | None = None) -> str:
    """Write a build's report, and give its URL: OUTPUT/report.html, unless `to` is another."""
    build = OpenedBuild(as_url(output))
    blocks = split_of(build, "train")
    url = place_of_page(blocks.output, to)
    manifest = blocks.manifest
    surveys = survey(blocks)
    encoder = Encoder(blocks.tokenizer())
    labels = manifest.recipe["sources"]
    languages: Counter[str] = Counter()
    for name, source in manifest.sources.items():
        languages[labels[name]["language"] or "not stated"] += source.used.tokens
    dropped = []
    with suppress(FileNotFoundError):
        dropped = list(map(json.loads, storage.read(f"{blocks.output}/{DROPPED}").splitlines()))

    write_page(
        url,
        "page.html",
        title=f"{terminal.count(len(blocks))} tokens",
        output=blocks.output,
        manifest=manifest,
        train=manifest.splits["train"],
        spans=blocks.stages,
        originals=[*manifest.sources, *([BORROWED] if manifest.validation_from else [])],
        labels=labels,
        languages=languages.most_common(),
        surveys=surveys,
        charts=charts.draw(manifest, surveys),
        dropped=dropped,
        matches=read_matches(build),
        samples=[
            passage(blocks, encoder, document, 0, document.position + _SAMPLE_TOKENS)
            for source in surveys.values()
            for document in source.samples
        ],
    )
    return url

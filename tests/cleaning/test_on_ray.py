"""Every rule at once, on real actors."""

import csv
import os
import subprocess
import sys

import pytest

from sgt_ray import build, verify
from tests.cleaning.test_quality import PROSE, SENTENCES
from tests.helpers import contents, parquet, run_inline

CODE = """
import os, pathlib
here = pathlib.Path(__file__).parent
with open(here / "loads", "a") as loads:
    print(os.getpid(), file=loads)

def strip(text):
    return None if text.startswith("AD") else text.removeprefix("MENU\\n")

def keep(text):
    return "unwanted" not in text

def scores(texts):
    return ["dull" not in text for text in texts]

def on_gpu(texts):
    return [os.environ.get("CUDA_VISIBLE_DEVICES") == "0"] * len(texts)
"""
FILTERS = {
    "transform": "f.py:strip",
    "mask_pii": True,
    "min_characters": 9,
    "max_characters": 9999,
    "min_sentence_share": 0.01,
    "blocklist": "words.txt",
    "language": "en",
    "quality": "en",
    "function": "f.py:keep",
    "score": {"function": "f.py:scores", "min": 1},
}
GOOD = PROSE["en"]
DROPPED = {
    "transform": f"AD {GOOD}",
    "too_short": "Hi.",
    "too_long": GOOD * 40,
    "few_sentences": "Home\nAbout us",
    "blocklist": f"casino {GOOD}",
    "language": SENTENCES["de"],
    "quality:max_repeated_paragraphs": f"{GOOD}\n\n{GOOD}",
    "function": f"unwanted {GOOD}",
    "score": f"dull {GOOD}",
}


def test_a_text_folder_a_csv_and_parquet_build_and_verify(project, head):
    def texts(name):
        return [f"MENU\n{name} {i} me@example.com {GOOD}" for i in range(9)] + [*DROPPED.values()]

    folder = project.folder
    (folder / "f.py").write_text(CODE)
    (folder / "words.txt").write_text("casino")
    (folder / "text").mkdir()
    for number, text in enumerate(texts("text")):
        (folder / f"text/{number}.md").write_text(text)
    with open(folder / "a.csv", "w", encoding="utf-8-sig", newline="") as file:
        rows = [("text", "n"), *((text, 5) for text in texts("csv")), (GOOD, 1)]
        csv.writer(file, delimiter=";").writerows(rows)
    columns = {"text": [*texts("parquet"), GOOD], "n": [5] * 18 + [1]}
    (folder / "a.parquet").write_bytes(parquet(columns))
    selecting = FILTERS | {"where": {"n": {"min": 3}}}
    project.settings["sources"] = {
        "text": {"path": "text", "format": "text", "filters": FILTERS},
        "csv": {"path": "a.csv", "filters": selecting},
        "parquet": {"path": "a.parquet", "filters": selecting},
    }
    project.recipe()
    built = build(project.path, address=head.address, cpus=1)  # One actor gets several sources.
    loads = (folder / "loads").read_text().split()
    workers = set(loads) - {str(os.getpid())}
    assert workers and all(loads.count(pid) == 1 for pid in workers)
    for name, source in built.manifest.sources.items():
        assert source.skipped == dict.fromkeys([*DROPPED, *["where"] * (name != "text")], 1)
    expected = [f"{name} {i} [EMAIL] {GOOD}" for name in built.manifest.sources for i in range(9)]
    assert sorted(project.texts()) == sorted(expected)
    assert verify(project.output, sample=27).faults == []
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(output="undisturbed", cache="other")
    assert contents(project.output) == contents(folder / "undisturbed")


WITH_A_GPU = """
import sys, ray, sgt_ray
ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False)
sgt_ray.build(sys.argv[1])
too_many = ["sources.a.filters.score.gpus=2", "output=other", "cache=other-cache"]
sgt_ray.build(sgt_ray.Recipe.load(sys.argv[1], too_many))
"""


@pytest.mark.ray
def test_only_a_source_that_asks_for_gpus_gets_them(project):
    """Ray hands out a GPU that it is only told of."""
    (project.folder / "f.py").write_text(CODE)
    texts = project.add("a", 6, filters={"score": {"function": "f:on_gpu", "min": 1, "gpus": 1}})
    texts += project.add("b", 6, filters={"score": {"function": "f:on_gpu", "max": 0}})
    command = [sys.executable, "-c", WITH_A_GPU, project.recipe()]
    run = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert "`score.gpus` is 2, and Ray has 1 GPU(s)" in run.stderr
    assert sorted(project.texts()) == sorted(texts)

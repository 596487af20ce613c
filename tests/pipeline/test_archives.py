"""One large gz or zst file on several CPUs, against the same file on one."""

import gzip
import json
import random

import pytest

from sgt_ray import SgtError
from sgt_ray.pipeline.executor import Executor, nodes
from sgt_ray.sources.compression import zstd
from tests.helpers import contents, write_rows

COMPRESS = {"gz": gzip.compress, "zst": zstd.compress}


def lines(count=300, longest=400):
    rng = random.Random(count)
    texts = ("".join(rng.choices("abcdeあい ", k=rng.randrange(longest))) for _ in range(count))
    return [json.dumps({"text": f"{text} a@b.org"}).encode() + b"\n" for text in texts]


@pytest.fixture
def on_cpus(project, inline, monkeypatch):
    monkeypatch.setattr("sgt_ray.pipeline.tokenize.archives._LEAST_BYTES", 100)
    monkeypatch.setattr("sgt_ray.sources.shard._ROWS_IN_A_TURN", 7)
    monkeypatch.setattr("sgt_ray.documents._BATCH_CHARACTERS", 700)
    monkeypatch.setattr("sgt_ray.pipeline.tokenize.segments._SEGMENT_TOKENS", 2000)

    def build(cpus, **settings):
        """Gives all that the output holds, and how many jobs tokenized it."""
        monkeypatch.setattr(Executor, "capacity", lambda self: nodes.Capacity(cpus, 0, False))
        inline["tokenize"].clear()
        built = project.build(output=f"out{cpus}", cache=f"cache{cpus}", **settings)
        files = contents(project.folder / f"out{cpus}", "**/*.[npj][pas][yro]*")
        del files["manifest.json"]
        counts = [source.model_dump_json() for source in built.manifest.sources.values()]
        return (files, counts), len(inline["tokenize"])

    return build


@pytest.mark.parametrize("kind", COMPRESS)
def test_the_output_is_the_same(project, on_cpus, kind):
    rows = lines()
    rows[70:70] = [b"\n", b"{broken\n", *lines(3, 30_000), b'{"text": ""}\n']
    rows[250], rows[280] = b"[]\n", b'{"text": "\xff"}\n'
    members = [COMPRESS[kind](b"".join(rows[first : first + 40])) for first in range(0, 400, 40)]
    write_rows(
        project.folder / "exam.jsonl",
        [{"question": json.loads(row)["text"]} for row in rows[:60:6]],
    )
    project.settings["decontaminate"] = "exam.jsonl"
    filters = {"min_characters": 60, "mask_pii": True}
    filters["max_characters"] = 380 if kind == "gz" else None
    project.add_file(f"all.jsonl.{kind}", b"".join(members), filters=filters)
    settings = {"on_bad_row": "skip", "validation_tokens": 2000, "near_duplicates": True}
    alone, _ = on_cpus(1, **settings)
    assert {"rejects.jsonl", "dropped.jsonl"} < alone[0].keys()
    for cpus in (2, 16):
        assert on_cpus(cpus, **settings) == (alone, cpus)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda rows: gzip.compress(b"".join([*rows[:200], b"{\n", *rows])), "line 201"),
        (lambda rows: gzip.compress(b"".join(rows))[:-20], "truncated"),
    ],
)
def test_a_fault_is_named_as_on_one_cpu_and_at_once(project, inline, on_cpus, spoil, words):
    project.add_file("all.jsonl.gz", spoil(lines()))
    with pytest.raises(SgtError, match=words):
        on_cpus(4)
    assert len(inline["tokenize"]) <= 4 and "join" not in inline


def test_what_was_dropped_is_listed_in_the_same_order(project, on_cpus):
    """One worker meets the short text first, as the rules come before the exams."""
    question = "Which of the rivers in the world is the longest, and where does it reach the sea?"
    write_rows(project.folder / "exam.jsonl", [{"question": question}])
    project.settings["decontaminate"] = "exam.jsonl"
    rows = [json.dumps({"text": text}).encode() + b"\n" for text in (question, "short")]
    content = gzip.compress(b"".join(rows + lines()))
    project.add_file("all.jsonl.gz", content, filters={"min_characters": 6})
    assert on_cpus(2)[0] == on_cpus(1)[0]


def test_a_json_array_is_shared_too(project, on_cpus):
    project.add_file("all.json.gz", gzip.compress(b"[" + b",".join(lines()) + b"]"))
    assert on_cpus(3, on_bad_row="skip") == (on_cpus(1)[0], 3)

import csv
import gzip
import io
import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sgt_ray import SgtError
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training import SFTDataset, train
from sgt_ray.training.objectives import make_objective
from tests.helpers import EOS, byte_tokenizer, in_process, write_rows
from tests.sources.test_columns import arrow

BYTES = Tokenizer("bytes", json.dumps(byte_tokenizer()).encode(), EOS, 257)
IDS = {"bos_id": 1, "eos_id": 2, "pad_id": 0}


def item(prompt, answer, max_length, **options):
    dataset = SFTDataset(
        [{"prompt": prompt, "answer": answer}], BYTES, max_length, allow="lost_rows", **options
    )
    return [tensor.tolist() for tensor in dataset[0]], dataset.counts


def shown(dataset):
    """Each example as text, with | for EOS, and its targets alone."""

    def text(ids):
        return bytes(ord("|") if id == EOS else id for id in ids.tolist()).decode()

    return [(text(ids), text(ids[is_target])) for ids, is_target in dataset.examples]


def test_the_mask_lines_up_with_y():
    assert item([11, 12, 13], [21, 22], 9, **IDS)[0] == [
        [11, 12, 13, 1, 21, 22, 2, 0],
        [12, 13, 1, 21, 22, 2, 0, 0],
        [0, 0, 0, 1, 1, 1, 0, 0],
    ]


@pytest.mark.parametrize("limit", [10, 11])
def test_every_pair_of_lengths_around_the_limit(limit):
    for asked, answered in itertools.product(range(14), range(1, 14)):
        if asked + 1 >= limit:  # The question does not fit, so it has no answer.
            with pytest.raises(SgtError, match="no row with an answer"):
                item([7] * asked, [8] * answered, limit, **IDS)
            continue
        (x, y, mask), counts = item([7] * asked, [8] * answered, limit, **IDS)
        row = [x[0], *y]
        assert len(x) == len(y) == len(mask) == limit - 1 and x[1:] == y[:-1]
        assert mask == [int(token in (8, 2)) for token in y]
        assert row == [*[7] * asked, 1, *[8] * answered, 2, *[0] * limit][:limit]
        assert counts.cut == (asked + answered + 2 > limit)


def test_a_long_answer_fills_the_row_and_caps_are_fixed():
    (_, y, mask), _ = item([7] * 5, [8] * 400, 256, **IDS)
    assert (y, sum(mask)) == ([7] * 4 + [1] + [8] * 250, 250)
    (x, _, mask), counts = item([7] * 5, [8] * 9, 9, prompt_max_len=5, answer_max_len=3, **IDS)
    assert (x, sum(mask), counts.cut) == ([7] * 5 + [1, 8, 8], 3, 1)
    with pytest.raises(SgtError, match=r"no row with an answer.*Raise or remove `prompt_max_len`"):
        item([7] * 5, [8], 99, prompt_max_len=4)


def test_gpt2_where_bos_eos_and_padding_are_one_id():
    x, y, mask = SFTDataset([{"prompt": "<|endoftext|>", "answer": "!"}], "gpt2", 12)[0]
    assert x.tolist() == [27, 91, 437, 1659, 5239, 91, 29, 50256, 0, 50256, 50256]
    assert y[mask.bool()].tolist() == [0, 50256] and mask.tolist() == [0] * 7 + [1, 1, 0, 0]


def test_the_forms_of_a_row(caplog):
    said = zip(["system", "user", "assistant", "user", "assistant", "user"], "sqaQAx", strict=True)
    rows = [
        {"prompt": "q", "completion": "a"},
        {"Prompt ": "{q}", "Response": "a"},
        {"instruction": "q", "input": "i", "output": "a"},
        {"instruction": "q", "input": "", "output": "a"},
        {"messages": [{"role": role, "content": text} for role, text in said]},
        {"prompt": "q", "answer": ""},
    ]
    assert shown(SFTDataset(rows, BYTES, template="<{prompt}<|endoftext|>>")) == [
        ("<q|>a|", "a|"),
        ("<{q}|>a|", "a|"),
        ("<q\n\ni|>a|", "a|"),
        ("<q|>a|", "a|"),
        ("<s\n\nq|>a|<Q|>A|", "a|A|"),
    ]
    assert "6 rows: 0 cut to fit, 1 dropped" in caplog.text
    named = SFTDataset([{"x": "q", "y": "a"}], BYTES, prompt_field="x", answer_field="y")
    assert shown(named) == [("q|a|", "a|")]


ROWS = [{"prompt": 'two\nlines, "quoted"', "answer": "NA"}, {"prompt": "番号", "answer": "007"}]


def as_csv(**dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "answer"], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def as_parquet():
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), content)
    return content.getvalue()


FILES = {
    "a.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "a.json": json.dumps(ROWS, indent=1).encode(),
    "a.csv": as_csv().encode(),
    "excel.CSV": (as_csv() + ",\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "typed.csv": 'prompt, answer\n"two\nlines, ""quoted""", NA\n番号, 007'.encode(),
    "a.tsv": as_csv(delimiter="\t").encode(),
    "a.parquet": as_parquet(),
    "semicolons.csv": as_csv(delimiter=";").encode(),
    "titled.csv": f"Our prompts\n\n{as_csv()}".encode(),
    "joined.csv": as_csv().replace("番号", "prompt,answer\n番号").encode(),
    "fenced.csv": f"```csv\n{as_csv()}```\n".encode(),
    "one_line.json.gz": gzip.compress(json.dumps(ROWS).encode(), mtime=0),
    "a.arrow": arrow(pa.Table.from_pylist(ROWS).to_pydict()),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_serve_sources_too(project, inline, tmp_path, name):
    project.add_file(name, FILES[name], text_field="prompt")
    project.build()
    assert sorted(project.texts()) == [row["prompt"] for row in ROWS]
    expected = [('two\nlines, "quoted"|NA|', "NA|"), ("番号|007|", "007|")]
    assert shown(SFTDataset(tmp_path / name, BYTES)) == expected


def test_a_stray_quote_in_a_tsv_merges_no_rows_and_a_header_can_be_given(tmp_path):
    lines = 'Say "a\t"a\nq\tb\nSay c"\tc"\n'
    (tmp_path / "a.tsv").write_text(f"prompt\tanswer\n{lines}")
    (tmp_path / "bare.tsv").write_text(lines)
    expected = [('Say "a|"a|', '"a|'), ("q|b|", "b|"), ('Say c"|c"|', 'c"|')]
    assert shown(SFTDataset(tmp_path / "a.tsv", BYTES)) == expected
    assert shown(SFTDataset(tmp_path / "bare.tsv", BYTES, columns=["prompt", "answer"])) == expected
    with pytest.raises(SgtError, match="no header, name its `columns`"):
        SFTDataset(tmp_path / "bare.tsv", BYTES)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"q,a\n1,2", r"line 2: expected prompt .* found the columns \['q', 'a'\]"),
        ("a.csv", b"prompt,answer\na,b,c", "line 2: 3 cell.* needs quotes"),
        ("a.csv", b'prompt,answer\na,"b\nc,d', "line 2: invalid CSV"),
        ("a.csv", as_csv().encode("cp932"), r"not utf-8 text \(line 4"),
        ("a.jsonl", b'{"prompt": "a", "answer": "b"}\n{', "line 2: invalid JSON"),
        ("a.jsonl", b'{"prompt": "a", "answer": ["b"]}', "line 1: 'answer' must be text"),
        ("a.jsonl", b'{"messages": ["hello"]}', "must be a list of"),
        ("a.jsonl", b"", "no row with an answer"),
    ],
)
def test_faults_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SgtError, match=message):
        SFTDataset(tmp_path / name, BYTES)


def test_an_epoch_has_each_row_once_and_little_padding(configure, tmp_path):
    rows = [{"prompt": chr(65 + i % 50), "answer": "x" * (1 + i)} for i in range(203)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    config = configure(objective="sft", data=data, model=None, init_from="any", seq_len=256)
    ranks = [make_objective(config, BYTES, rank, 2) for rank in range(2)]
    labels = [rank.batch(step).labels for step in range(26) for rank in ranks]
    targets = [count for batch in labels for count in (batch != -100).sum(1).tolist() if count]
    assert sorted(targets) == list(range(2, 205))
    assert sum(targets) > 0.95 * sum(batch.numel() for batch in labels)


def test_a_tuned_model_answers_stops_and_passes_its_exam(configure, tmp_path, capsys):
    pairs = {"sky?": "blue", "sun?": "gold", "ash?": "grey", "pig?": "pink"}
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": q, "answer": a} for q, a in pairs.items()])
    questions = [
        {"question": q, "choices": [*pairs.values()], "answer": a} for q, a in pairs.items()
    ]
    exam = write_rows(tmp_path / "exam.jsonl", questions)
    untrained, base = configure("untrained", steps=0), configure("base")
    tuning = {"objective": "sft", "model": None, "init_from": "base", "data": data}
    tuned = configure(
        "tuned", steps=150, checkpoint_every=999, sft={"template": "Q {prompt} A "}, **tuning
    )
    for config in (untrained, base, tuned):
        train(config)

    for question, answer in pairs.items():
        sample = in_process(capsys, "generate", tuned.output, "--prompt", question)
        assert (sample["text"], sample["stopped_at_eos"]) == (answer, True)
    passed, failed = (
        in_process(capsys, "eval", config.output, exam) for config in (tuned, untrained)
    )
    assert (passed["accuracy"], passed["chance"]) == (1, 0.25)
    assert failed["accuracy"] <= 0.5 and failed["interval"][0] < 0.25 < failed["interval"][1]

import csv
import datetime
import io
import json

import pyarrow as pa
import pytest

from sgt_ray import SgtError
from tests.helpers import parquet
from tests.sources.test_columns import arrow

pytestmark = pytest.mark.usefixtures("inline")

COLUMNS = {
    "text": list("abcd"),
    "lang": ["ja", "en", "no", None],
    "id": ["007", "7", "x", "y"],
    "stars": [3, 10, None, 0],
    "ok": [True, False, True, None],
    "day": [datetime.date(2020, 1, day) for day in (1, 2, 3, 30)],
}
SCORES = [0.9, 0.5, float("nan"), None]


def table():
    meta = pa.StructArray.from_arrays([pa.array(SCORES, pa.float32())], ["score"])
    return COLUMNS | {"meta": meta, "lang": pa.array(COLUMNS["lang"]).dictionary_encode()}


def as_jsonl():
    columns = COLUMNS | {"meta": [s and {"score": s} for s in SCORES]}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return "\n".join(json.dumps(row, default=str) for row in rows).encode()


def as_csv():
    columns, content = COLUMNS | {"meta.score": SCORES}, io.StringIO()
    csv.writer(content).writerows([columns, *zip(*columns.values(), strict=True)])
    return content.getvalue().replace("True", "TRUE").encode()


FILES = {
    "a.jsonl": as_jsonl(),
    "a.csv": as_csv(),
    "a.parquet": parquet(table()),
    "a.arrow": arrow(table()),
}
CASES = [
    ({"lang": "ja"}, "a"),
    ({"lang": ["no", "en"]}, "bc"),
    ({"lang": {"not": ["ja", None]}}, "bc"),
    ({"id": "007"}, "a"),
    ({"stars": 3.0}, "a"),
    ({"stars": {"min": 3}}, "ab"),
    ({"stars": {"max": 3}, "ok": True}, "a"),
    ({"stars": None}, "c"),
    ({"meta.score": {"min": 0.9}}, "a"),
    ({"meta.score": {"min": 0, "max": 0.9}}, "ab"),
    ({"day": {"min": "2020-01-02", "max": "2020-01-03"}}, "bc"),
]


def select(project, name, content, where, **settings):
    project.add_file(name, content, filters={"where": where})
    skipped = project.build(overwrite=True, **settings).manifest.sources["only"].skipped
    return "".join(sorted(project.texts())), skipped


@pytest.mark.parametrize("name", FILES)
def test_a_condition_selects_the_same_rows_in_every_format(project, name):
    for where, texts in CASES:
        assert select(project, name, FILES[name], where) == (texts, {"where": 4 - len(texts)})


def test_lists_times_and_other_awkward_cells(project):
    times = [datetime.datetime(2020, 1, 31, 23), datetime.datetime(2020, 2, 1)]
    columns = {"text": ["a", "b"], "tags": [["x", "y"], []], "at": times, "raw": [b"x", b"\xff"]}
    columns |= {"marks": pa.array([[0.1, 0.9], [0.2]], pa.list_(pa.float32()))}
    columns |= {"lang": ["nan", None], "stars": ["4", "NA"], "odd": [1.0, float("nan")]}
    for where in (
        *({"tags": "y"}, {"tags": {"not": None}}, {"marks": 0.9}, {"marks": {"min": 0.9}}),
        *({"at": {"max": "2020-01-31"}}, {"at": {"not": "2020-02-01"}}, {"raw": "x"}),
        *({"lang": "nan"}, {"stars": {"min": 3, "not": "NA"}}, {"odd": {"not": None}}),
    ):
        assert select(project, "a.parquet", parquet(columns), where)[0] == "a", where


def test_a_date_with_slashes_is_read_only_with_its_year_first(project):
    content = b"text,at\na,2024/1/9 9:05\nb,2024/01/09 10:00\nc,2024/1/10\nd,2024/10/1"
    where = {"at": {"min": "2024-01-09 09:30", "max": "2024-02-01"}}
    assert select(project, "a.csv", content, where)[0] == "bc"
    with pytest.raises(SgtError, match="'1/2/2024', which is no date"):
        select(project, "a.csv", content + b"\ne,1/2/2024", where)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"meta.scor": 1}, r"no column 'meta.scor' for `where`, in \['text', .*'meta.score'\]"),
        ({"id": {"min": 1}}, r"row \d: for `where`, 'id' holds 'x', which is no number"),
        ({"stars": {"min": "2020-01-01"}}, "'stars' holds '?3'?, which is no date"),
    ],
)
def test_a_column_that_does_not_fit_is_an_error(project, name, where, message):
    with pytest.raises(SgtError, match=f"{name}.*{message}"):
        select(project, name, FILES[name], where)


def test_a_json_row_without_the_column_can_be_listed_as_bad(project):
    content = b'{"text": "a", "n": 1}\n{"text": "b"}'
    result = select(project, "a.jsonl", content, {"n": 1}, on_bad_row="skip")
    assert result == ("a", {"missing_column": 1})


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("n > 3", "write it as"),
        ({"meta": {"score": 3}}, "write meta.NAME"),
        ({"n": {"min": "high"}}, "a number or a date"),
        ({"n": {"min": 3, "max": 2}}, "no row could pass"),
        ({"n": []}, "give a value"),
    ],
)
def test_a_mistake_in_a_condition_is_named(project, where, message):
    with pytest.raises(SgtError, match=f"filters.where: .*{message}"):
        select(project, "a.jsonl", FILES["a.jsonl"], where)

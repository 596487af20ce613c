"""Fine-tuning on several files, and on packed sequences."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray import SgtError
from sgt_ray.training import train
from sgt_ray.training.data.packing import pack
from sgt_ray.training.run.setup import Run
from tests.helpers import LLAMA, write_rows
from tests.training.helpers import SGT_MODEL, assert_same_weights, run


def rows(count, name=""):
    rng = random.Random(name)
    return [{"prompt": f"{name}{n}?", "answer": "x" * rng.randrange(3, 20)} for n in range(count)]


@given(st.lists(st.integers(1, 40), max_size=60))
def test_every_example_is_packed_once_and_whole(lengths):
    groups = pack(lengths, range(len(lengths)), 40)
    assert sorted(number for group in groups for number in group) == list(range(len(lengths)))
    assert all(sum(lengths[number] for number in group) <= 40 for group in groups)


@pytest.mark.parametrize(
    ("shortest", "longest", "size"), [(20, 40, 129), (5, 300, 513), (30, 32, 2049)]
)
def test_short_rows_leave_under_3_percent_of_padding(shortest, longest, size):
    lengths = random.Random(0).choices(range(shortest, longest), k=5000)
    assert sum(lengths) / (size * len(pack(lengths, range(5000), size))) > 0.985


@pytest.fixture
def tune(configure):
    def tune(name="run", base=SGT_MODEL, **changes):
        train(configure("base", model=base, steps=4), quiet=True)
        keys = {"objective": "sft", "model": None, "init_from": "base", "seq_len": 96}
        return configure(name, **keys | {"warmup_steps": 0, "log_every": 1} | changes)

    return tune


@pytest.mark.parametrize("base", [SGT_MODEL, pytest.param(LLAMA, marks=pytest.mark.transformers)])
def test_packed_steps_are_the_unpacked_ones(tune, tmp_path, base):
    keys = {"data": write_rows(tmp_path / "rows.jsonl", rows(30)), "steps": None, "epochs": 3}
    plain = tune("plain", base, global_batch=30, **keys)
    packed = tune("packed", base, global_batch=8, micro_batch=3, sft={"pack": True}, **keys)
    (ours, said), (theirs, _) = run(packed), run(plain)
    assert "30 conversations fill 5 sequences" in said and len(ours) == 3
    for key in ("loss", "gradient_norm"):
        assert [one[key] for one in ours] == pytest.approx([one[key] for one in theirs], rel=1e-4)


def test_a_packed_run_sees_each_row_once_an_epoch_and_resumes(tune, tmp_path):
    keys = {"data": write_rows(tmp_path / "rows.jsonl", rows(60)), "sft": {"pack": True}}
    keys |= {"steps": None, "epochs": 2, "global_batch": 4, "checkpoint_every": 2}
    whole, cut = tune("whole", **keys), tune("cut", **keys)
    prepared = Run.prepare(whole)
    batches = map(prepared.objective.batch, range(prepared.steps))
    text = "".join(chr(id) for batch in batches for id in batch.inputs.flatten().tolist())
    assert text.count("?") == 120 and all(text.count(f"{n}?") == 2 for n in range(10, 60))
    run(whole), run(cut, stop_at=2), run(cut)
    assert_same_weights(whole, cut)


def test_a_list_a_glob_and_a_folder_give_the_rows_of_one_file(tune, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    first, second = rows(9, "a"), rows(9, "b")
    write_rows(folder / "a.jsonl", first)
    lines = ["prompt,answer", *(",".join(row.values()) for row in second)]
    (folder / "b.csv").write_text("\n".join(lines))
    write_rows(folder / "test.jsonl", rows(5, "test"))
    write_rows(folder / "mine.jsonl", rows(5, "held out"))
    one = Run.prepare(tune(data=write_rows(tmp_path / "all.jsonl", first + second)))
    for data in (["rows/b.csv", "rows/a.jsonl", "rows/a.*"], "rows/*", "rows"):
        found = Run.prepare(tune(data=data, validation_data="rows/mine.jsonl"))
        assert found.objective.fingerprint == one.objective.fingerprint
        assert len(found.objective.examples.held_out) == 5
    assert "test.jsonl, named like a test" in " ".join(found.notes)
    (folder / "more.zip").write_text("rows")
    with pytest.raises(SgtError, match=r"more\.zip, may hold rows"):
        Run.prepare(tune(data="rows"))
    with pytest.raises(SgtError, match=r"gone\.jsonl matches no file"):
        Run.prepare(tune(data=["rows/a.jsonl", "gone.jsonl"]))

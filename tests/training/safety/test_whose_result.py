"""A result is that of the config which names it, and says where it falls short."""

import json
import shutil
from pathlib import Path

import pytest

from sgt_ray import Blocks, SgtError
from sgt_ray.training import BlockLoader, load_model
from tests.helpers import contents, in_process, index, succeed
from tests.training.helpers import run

SHORT = {"steps": 6, "checkpoint_every": 2, "validation_tokens": 64}


def last_state(config):
    return json.loads(max(Path(config.output).glob("checkpoints/*/state.json")).read_text())


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 5},
        {"learning_rate": 1e-5},
        {"steps": 4},
        {"warmup_steps": 1},
        {"schedule": "wsd"},
        {"final_learning_rate_share": 0},
        {"weight_decay": 0},
        {"clip": 0.1},
        {"z_loss": 0.1},
        {"document_mask": True},
        {"optimizer": {"betas": [0.5, 0.5]}},
    ],
    ids=str,
)
def test_a_finished_run_refuses_what_would_have_given_other_weights(configure, tmp_path, change):
    run(configure(**SHORT))
    before = contents(tmp_path, "run/checkpoints/*/*")
    with pytest.raises(SgtError, match=f"none is left for these changes: {next(iter(change))} "):
        run(configure(**SHORT | change))
    assert contents(tmp_path, "run/checkpoints/*/*") == before


def test_a_finished_model_is_not_replaced_when_its_optimizer_was_deleted(configure, tmp_path):
    run(configure(**SHORT))
    (tmp_path / "run/checkpoints/step_00000006/optimizer.safetensors").unlink()
    with pytest.raises(SgtError, match="none is left for these changes: weight_decay"):
        run(configure(**SHORT, weight_decay=0))


def test_a_finished_run_takes_other_changes_and_names_them(configure):
    run(configure(**SHORT))
    reports, notes = run(configure(**SHORT | {"micro_batch": 2, "validation_tokens": 99}))
    assert not reports and "done already" in notes and "validation_tokens 64 -> 99" in notes


def test_a_run_is_not_called_done_where_it_was_only_stopped(configure):
    run(configure(**SHORT, schedule="wsd"), stop_at=4)
    with pytest.raises(SgtError, match=r"was to end at 6.*step_00000004"):
        run(configure(**SHORT | {"steps": 4}, schedule="wsd"))


def test_changes_are_recorded(configure):
    keys = SHORT | {"schedule": "wsd"}
    run(configure(**keys), stop_at=4)
    run(configure(**keys, learning_rate=1e-3))
    run(config := configure(**keys | {"steps": 8}, learning_rate=1e-3, allow="custom_code"))
    state = last_state(config)
    assert [tuple(change.values()) for change in state["changes"]] == [
        (4, "learning_rate", 0.005, 0.001),
        (6, "allow", [], ["custom_code"]),
        (6, "steps", 6, 8),
    ]
    assert state["config"]["allow"] == ["custom_code"] and state["workers"] == 1


@pytest.mark.parametrize("base", ["run", pytest.param("folder", marks=pytest.mark.transformers)])
def test_a_finished_run_is_not_that_of_a_base_that_has_changed(configure, request, tmp_path, base):
    def make(seed):
        shutil.rmtree(tmp_path / "published", ignore_errors=True)
        if base == "folder":
            return request.getfixturevalue("publish")(seed)
        return run(configure("published", steps=0, seed=seed))

    make(0)
    run(config := configure(**SHORT, model=None, init_from="published"))
    make(0)
    assert "done already" in run(config)[1]
    make(1)
    with pytest.raises(SgtError, match="now holds other weights"):
        run(config)
    shutil.rmtree(tmp_path / "published")
    assert "done already" in run(config)[1]


@pytest.fixture(params=["crashed", "extended", "damaged"])
def unfinished(request, configure, tmp_path):
    """An output whose newest sound checkpoint is step 4 of 6."""
    keys = SHORT | {"schedule": "wsd", "warmup_steps": 1}
    if request.param == "extended":
        run(configure("base", **keys | {"steps": 2}))
    run(configure("base", **keys), stop_at=None if request.param == "damaged" else 4)
    (tmp_path / "base/checkpoints/step_00000006/model.safetensors").unlink(missing_ok=True)
    return str(tmp_path / "base")


@pytest.mark.transformers
def test_an_unfinished_run_stands_for_no_checkpoint(configure, unfinished, tmp_path):
    keys = SHORT | {"schedule": "wsd", "warmup_steps": 1, "model": None}
    for use in (
        lambda at: succeed("export", at, "--format", "transformers", "--to", tmp_path / "hf"),
        lambda at: run(configure("tuned", **keys, init_from=at)),
        lambda at: run(configure("branch", **keys, branch_from=at)),
        load_model,
    ):
        with pytest.raises(SgtError, match=r"unfinished.*step 4 of 6") as refusal:
            use(unfinished)
        use(str(refusal.value).split()[-1])


def test_eval_and_generate_say_that_a_run_is_unfinished(unfinished, blocks, tmp_path, capsys):
    (exam := tmp_path / "exam.csv").write_text("question,A,B,answer\nWhich?,x,y,B\n")
    for name, *rest in (["eval", blocks], ["eval", exam], ["generate", "--max-tokens", 2]):
        result = in_process(capsys, name, unfinished, *rest)
        assert (result["step"], result["planned_steps"]) == (4, 6)
        assert result["remarks"] == ["The run is unfinished. This is from step 4 of 6."]
        succeed(name, unfinished, *rest)
        assert capsys.readouterr().out.endswith(f"\n{result['remarks'][0]}\n")
        assert not in_process(capsys, name, result["checkpoint"], *rest)["remarks"]


def served_rows(output, steps):
    loader, blocks = BlockLoader(output, 32, 8), Blocks(output)
    starts = [start for step in range(steps) for start in loader.positions(step)]
    found = (one for start in starts for one in blocks.between(start, start + 33))
    return {(Path(one.shard).name, one.source, one.row) for one in found}


@pytest.mark.parametrize("has_moved", [False, True])
def test_val_documents_that_a_base_was_trained_on(staged, capsys, has_moved):
    run(staged.config("first", steps=5))
    run(staged.config("second", steps=0, model=None, init_from="first"))
    shutil.rmtree(staged.folder / "first")
    if has_moved:
        shutil.copytree(staged.folder / "a", staged.folder / "copy")
        staged.settings["sources"]["a"]["path"] = "copy"
    staged.build(output="own", seed=1, validation_tokens=6000, total_tokens=3000)
    val, served = index(staged.folder / "own", "val"), served_rows(staged.output, 5)
    unseen = [d for d in val if (Path(d["shard"]).name, d["source"], d["row"]) not in served]
    count = f"trained on {len(val) - len(unseen)} of the {len(val)} documents"

    keys = {"model": None, "init_from": "second", "steps": 1, "data": str(staged.folder / "own")}
    with pytest.raises(SgtError, match=rf"{count}.*validation_from: {staged.output}`"):
        run(staged.config("third", **keys))
    run(staged.config("third", **keys, allow="seen_validation"))
    result = in_process(capsys, "eval", staged.folder / "second", staged.folder / "own")
    assert result["tokens"] == sum(d["length"] for d in unseen) - 1
    assert count in result["remarks"][0]

    staged.build(output="lent", seed=1, validation_tokens=0, validation_from="out")
    lent = staged.config("fourth", **keys | {"data": str(staged.folder / "lent")})
    assert "Nothing shows" not in run(lent)[1]
    shutil.rmtree(staged.output)
    assert "Nothing shows" in run(staged.config("fifth", **keys))[1]

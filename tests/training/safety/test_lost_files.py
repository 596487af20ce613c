"""A run and an export delete or replace only what our own records list."""

import json

import pytest

from sgt_ray import SgtError, storage
from tests.helpers import contents, succeed
from tests.training.helpers import run


def put(folder, names):
    files = {f"{folder}/{name}": f"their {name}".encode() for name in names}
    for url, content in files.items():
        storage.write(url, content)
    return files


def assert_untouched(files):
    assert {url: storage.read(url) for url in files} == files


def steps_kept(config):
    names = storage.walk(f"{config.output}/checkpoints")
    return sorted(int(name[5:13]) for name in names if name.endswith("/optimizer.safetensors"))


def test_another_trainers_files_stay(configure, output):
    names = ["step_5/model.pt", "step_6/model.safetensors", "step_6/state.json"]
    theirs = put(f"{output}/checkpoints", [*names, "step_00000001/rank0.pt", "step_00000004/a.pt"])
    theirs |= put(output, [".partial/notes.txt"])
    before = storage.walk(f"{output}/checkpoints/step_5")
    reports, _ = run(configure(output=output, steps=8, checkpoint_every=2, keep_checkpoints=1))
    assert reports[0]["step"] == 1 and storage.walk(f"{output}/checkpoints/step_5") == before
    assert_untouched(theirs)


@pytest.mark.parametrize("name", ["model.safetensors", "state.json"])
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_file_in_the_way_is_refused_before_any_step(configure, output, name, has_begun):
    config = configure(output=output, steps=6, checkpoint_every=2)
    if has_begun:
        run(config, stop_at=2)
    theirs = put(f"{output}/checkpoints/step_00000006", [name])
    before = storage.walk(f"{output}/checkpoints")
    with pytest.raises(SgtError, match=f"step_00000006/{name} is in the way"):
        run(config)
    assert storage.walk(f"{output}/checkpoints") == before
    assert_untouched(theirs)


def test_what_a_user_put_in_a_checkpoint_outlasts_it(configure, output):
    config = configure(output=output, steps=8, checkpoint_every=2, keep_checkpoints=2)
    run(config, stop_at=4)
    names = ["scores.json", "hf/model.safetensors", "model-00001-of-00002.safetensors"]
    pruned = put(f"{output}/checkpoints/step_00000002", names)
    replaced = put(f"{output}/checkpoints/step_00000004", names[:2])
    storage.remove([f"{output}/checkpoints/step_00000004/tokenizer.json"])
    run(config)
    assert_untouched(pruned | replaced)
    assert steps_kept(config) == [6, 8] and "damaged" not in run(config)[1]
    assert storage.walk(f"{output}/checkpoints/step_00000002").keys() == set(names)


def test_weights_of_the_same_size_are_not_taken_for_ours(configure, output):
    keys = {"output": output, "schedule": "wsd", "checkpoint_every": 2, "keep_checkpoints": 1}
    run(configure(**keys, steps=4))
    weights = storage.read(f"{output}/checkpoints/step_00000004/model.safetensors")
    theirs = {f"{output}/checkpoints/step_0000000{n}/model.safetensors": weights for n in (2, 9)}
    for url, content in theirs.items():
        storage.write(url, content)
    run(configure(**keys, steps=8))
    with pytest.raises(SgtError, match="in the way"):
        run(configure(**keys, steps=12))
    assert_untouched(theirs)


def test_extending_does_not_replace_final_weights_that_lack_their_optimizer(configure, output):
    keys = {"output": output, "schedule": "wsd", "checkpoint_every": 2}
    run(configure(**keys, steps=6, decay_from=4))
    storage.remove([f"{output}/checkpoints/step_00000006/optimizer.safetensors"])
    with pytest.raises(SgtError, match=r"would replace its weights.*`steps: 6`"):
        run(configure(**keys, steps=10, decay_from=8))


def test_a_linked_checkpoint_is_not_pruned(configure, tmp_path):
    run(first := configure("first", steps=8, checkpoint_every=2), stop_at=2)
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    name = "checkpoints/step_00000002"
    (tmp_path / "run" / name).symlink_to(tmp_path / "first" / name)
    assert run(configure(steps=8, keep_checkpoints=1))[0][0]["step"] == 3
    assert run(first)[0][0]["step"] == 3


def test_every_end_of_a_run_is_kept(configure, output):
    keys = {"output": output, "schedule": "wsd", "checkpoint_every": 2, "keep_checkpoints": 1}
    run(configure(**keys, steps=5))
    run(configure(**keys, steps=9, decay_from=6))
    run(config := configure(**keys, steps=14, decay_from=6, allow="learning_rate_jump"))
    assert steps_kept(config) == [5, 6, 9, 14]


def test_checkpoints_that_all_lack_their_state_are_no_first_upload(configure, output):
    run(config := configure(output=output, steps=4, checkpoint_every=2))
    storage.remove([f"{output}/checkpoints/step_0000000{step}/state.json" for step in (2, 4)])
    with pytest.raises(SgtError, match="no sound checkpoint"):
        run(config)


@pytest.mark.transformers
class TestExport:
    @pytest.fixture
    def export(self, configure):
        run(config := configure("base", steps=0))
        return lambda to: succeed(
            "export", config.output, "--format", "transformers", "--to", to, "--overwrite"
        )

    @pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors.index.json"])
    def test_a_folder_that_holds_no_export_is_left_alone(self, export, output, name):
        theirs = put(output, [name, "model-best-2025.safetensors"])
        with pytest.raises(SgtError, match="left alone") as refusal:
            export(output)
        assert "--overwrite" not in str(refusal.value) and len(storage.walk(output)) == 2
        assert_untouched(theirs)

    def test_only_the_export_is_replaced_and_not_after_an_edit(self, export, output):
        theirs = put(output, ["model-best-2025.safetensors", "notes.md"])
        export(output)
        export(output)
        assert json.loads(storage.read(f"{output}/config.json"))["model_type"] == "gpt_neox"
        theirs |= put(output, ["README.md"])
        with pytest.raises(SgtError, match=r"README\.md is in the way"):
            export(output)
        assert_untouched(theirs)

    def test_a_published_model_is_no_export(self, export, published):
        before = contents(published, "*")
        with pytest.raises(SgtError, match="left alone"):
            export(published)
        assert contents(published, "*") == before

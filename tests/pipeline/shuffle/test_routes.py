"""Every route gives the same bytes, within its limits on scratch and on reading."""

import re
from collections import Counter
from contextlib import nullcontext

import pytest

from sgt_ray import Recipe, SgtError, storage, verify
from sgt_ray.forecast.estimate import estimate
from sgt_ray.pipeline.executor import Executor
from sgt_ray.pipeline.shuffle.assemble import Assemble
from sgt_ray.pipeline.shuffle.route import Load, choose_route
from sgt_ray.progress import Progress
from sgt_ray.storage import local
from tests.helpers import contents, flip, texts_of

pytestmark = pytest.mark.usefixtures("inline")

ROUTES = {
    "direct": {},
    "spills": {"shuffle_in_memory": False},
    "spills in two waves": {"shuffle_in_memory": False, "scratch_limit": "300kB"},
    "merged": {"shuffle_in_memory": False, "scratch_limit": "50kB"},
}


@pytest.fixture
def mixed(project, monkeypatch):
    """About 400 kB of output in 40 blocks: repeats, a split, and documents of several blocks."""
    monkeypatch.setattr("sgt_ray.documents._BATCH_CHARACTERS", 1000)
    monkeypatch.setattr("sgt_ray.pipeline.tokenize.segments._SEGMENT_TOKENS", 2000)
    monkeypatch.setattr("sgt_ray.pipeline.shuffle.route._MIN_SPILL_BYTES", 12_000)
    monkeypatch.setattr("sgt_ray.pipeline.shuffle.jobs._MIN_BATCH", 100)
    monkeypatch.setattr("sgt_ray.pipeline.plan.chunks.CHUNK", 13)
    project.add("a", [*texts_of("a", 340, 700), "", "long " * 2500], shards=5, weight=5)
    project.add("b", texts_of("b", 40, 300), weight=1, max_epochs=9)
    project.settings |= {"total_tokens": 190_000, "validation_tokens": 4000}
    return project


def size_of_files(folder, pattern):
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_gives_the_same_bytes_and_mends_any_blocks(mixed, inline, route):
    mixed.build(output="reference")
    assert verify(mixed.folder / "reference", sample=10**6).faults == []
    mixed.build(**ROUTES[route])
    assert bool(inline["merge"]) == (route == "merged")
    expected = contents(mixed.folder / "reference")
    assert contents(mixed.output) == expected

    for block in sorted(mixed.output.glob("*/*.npy"))[::2]:
        block.unlink()
    for shard in mixed.folder.glob("cache/tokens/*.tokens"):
        flip(shard, 99)
    assert mixed.build(**ROUTES[route]).shards_tokenized >= 2
    assert contents(mixed.output) == expected
    assert not [*mixed.folder.glob("cache/scratch/*"), *mixed.output.glob(".sgt-scratch")]


def count_reads(monkeypatch):
    read, read_into, from_shard = Counter(), local.read_into, local.map_file

    def counting(path, offset, buffer):
        read[path] += len(buffer)
        return read_into(path, offset, buffer)

    def mapping(path):
        read["mapped"] += 1
        return from_shard(path)

    monkeypatch.setattr(local, "read_into", counting)
    monkeypatch.setattr("sgt_ray.pipeline.shuffle.spills.map_file", mapping)
    return read


@pytest.mark.parametrize("limit", [11, 200, 1000])
def test_a_token_is_read_three_times_at_most_and_scratch_keeps_its_limit(mixed, monkeypatch, limit):
    read, peaks, run = count_reads(monkeypatch), [], Executor.run

    def watching(*arguments, **options):
        for result in run(*arguments, **options):
            patterns = "cache/scratch/**/spill_*", "out/.sgt-scratch/**/spill_*", "out/*/*.npy"
            peaks.append([size_of_files(mixed.folder, pattern) for pattern in patterns])
            yield result

    monkeypatch.setattr(Executor, "run", watching)
    mixed.build(shuffle_in_memory=False, scratch_limit=limit * 1000 + 3000)
    output = size_of_files(mixed.output, "*/*.npy")
    assert "mapped" not in read and 1.5 * output < read.total() < 3 * output * 1.1  # With notes.
    assert max(scratch for scratch, _, _ in peaks) <= limit * 1000 + 3000
    assert max(waiting + blocks for _, waiting, blocks in peaks) < 1.2 * output


def test_the_direct_route_writes_no_tokens_to_scratch(mixed, monkeypatch):
    read = count_reads(monkeypatch)
    mixed.build()
    scratch = sum(size for path, size in read.items() if "/scratch/" in path)
    assert read["mapped"] and 0 < scratch < size_of_files(mixed.output, "*/*.npy") / 5


@pytest.mark.parametrize(("route", "pattern"), [("direct", "tokens/*"), ("merged", "**/spill_*")])
def test_files_that_vanish_between_steps_are_named(mixed, monkeypatch, route, pattern):
    assemble = Assemble.__call__

    def after_a_loss(self, job):
        storage.remove([str(path) for path in (mixed.folder / "cache").glob(pattern)])
        return assemble(self, job)

    monkeypatch.setattr(Assemble, "__call__", after_a_loss)
    with pytest.raises(SgtError, match=r"/cache/.* was removed or damaged while the build ran"):
        mixed.build(**ROUTES[route])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_token_shard_that_changes_after_its_check_is_checked_again(
    mixed, monkeypatch, is_damaged
):
    assemble = Assemble.__call__

    def after_a_change(self, job):
        monkeypatch.setattr(Assemble, "__call__", assemble)
        for path in mixed.folder.glob("cache/tokens/*.tokens"):
            storage.write(str(path), path.read_bytes())  # As another build of this cache does.
            if is_damaged:
                flip(path, 99)
        return assemble(self, job)

    monkeypatch.setattr(Assemble, "__call__", after_a_change)
    with pytest.raises(SgtError, match="damaged while") if is_damaged else nullcontext():
        assert verify(mixed.build().output).ok


def test_repeats_make_scatter_jobs_smaller(mixed, inline, monkeypatch):
    sources = {"a": {"path": "b", "max_epochs": 99}}
    mixed.build(sources=sources, output="whole")
    assert len(inline["scatter"]) <= 2
    monkeypatch.setattr("sgt_ray.pipeline.shuffle.jobs._MAX_JOB_PLACES", 100)
    mixed.build(sources=sources)
    assert len(inline["scatter"]) >= 5 and contents(mixed.output) == contents(
        mixed.folder / "whole"
    )


def test_what_a_killed_build_left_in_the_output_goes(mixed):
    storage.write(f"{mixed.output}/.sgt-scratch/0/0/spill_00000", b"left")
    mixed.build()
    assert not (mixed.output / ".sgt-scratch").exists()


def test_merging_in_a_bucket(mixed, inline, bucket):
    mixed.settings |= {"total_tokens": 40_000, "validation_tokens": 0, "allow": "missed_shares"}
    mixed.build()
    places = {"output": f"s3://{bucket.name}/out", "cache": f"s3://{bucket.name}/cache"}
    mixed.build(scratch_limit="30kB", **places)
    stored = {o.key: o.get()["Body"].read() for o in bucket.objects.all()}
    assert inline["merge"] and not [key for key in stored if "scratch" in key]
    assert all(stored[f"out/{name}"] == content for name, content in contents(mixed.output).items())


def test_plan_states_the_cost_for_a_hub_output_and_a_limit_that_avoids_it(mixed, hub, monkeypatch):
    def warnings(**settings):
        recipe = Recipe.load(mixed.recipe(output="hf://datasets/o/blocks", **settings))
        return [text for text in estimate(recipe, None, Progress()).warnings if "shuffle" in text]

    [warning] = warnings(scratch_limit="50kB")
    times, limit = re.search(r"each token (\d+) times.*`scratch_limit: (\w+)`", warning).groups()
    assert warnings(scratch_limit=limit) == []
    read = count_reads(monkeypatch)
    mixed.build(output="hf://datasets/o/blocks", **ROUTES["merged"])
    output = sum(map(len, hub.repos["o/blocks"].files.values()))
    assert 3 < read.total() / output <= int(times)


@pytest.mark.parametrize("limit", [16e9, 64e9, 500e9, 1500e9, 9000e9])
def test_a_trillion_tokens_take_under_ten_million_requests(limit):
    load = Load(2 * 10**12, 2 * 10**12, 2 * 10**8, 10**9)
    route = choose_route(load, int(limit), 0, output_has_room=True)
    assert route.reads(load) == 3 and route.requests(load) < 10**7

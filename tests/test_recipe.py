import pytest

from sgt_ray import Recipe, SgtError, Source
from sgt_ray.config import parse_count

CLEAN = "output: out\nsources:\n  日本語:\n    path: data\n    language: no\n"


def load(tmp_path, text, *overrides):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Recipe.load(path, overrides)


@pytest.mark.parametrize(
    ("written", "count"),
    [("100M", 10**8), ("1.5B", 15 * 10**8), ("100_000_000", 10**8), ("1e8", 10**8), (1e8, 10**8)],
)
def test_counts(written, count):
    assert parse_count(written) == count


def test_paths_start_at_the_recipe_and_scalars_stay_text(tmp_path):
    recipe = load(tmp_path, CLEAN + "scratch_limit: 1GiB\n")
    assert recipe.output == f"{tmp_path}/out"
    assert recipe.cache == f"{tmp_path}/sgt-cache"
    assert recipe.sources == {"日本語": Source(path=tmp_path / "data", language="no")}
    assert (recipe.tokenizer, recipe.block_tokens, recipe.scratch_limit) == ("gpt2", 10**8, 2**30)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n# comment\n" + CLEAN.rstrip(),
    ],
)
def test_the_ways_that_editors_save(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


def test_an_override_leaves_other_users_of_an_anchor_alone(tmp_path):
    text = "output: o\nsources:\n  a: &same {path: x, weight: 1}\n  b: *same\n"
    recipe = load(tmp_path, text, "sources.b.weight=3", "total_tokens=2k")
    assert [float(share) for share in recipe.shares] == [0.25, 0.75]
    assert recipe.total_tokens == 2000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "blok_tokens: 5", "unknown key 'blok_tokens'. Did you mean 'block_tokens'"),
        (CLEAN + "    wieght: 5", "sources.日本語: unknown key 'wieght'. Did you mean 'weight'"),
        (CLEAN + "  日本語:\n    path: b", "line 6: invalid YAML: '日本語' stands twice"),
        (CLEAN + "    weight: 1\n  b: {path: b}", "every source or to none. Without one: b"),
        (CLEAN + "    weight: 0", "weight: input should be greater than 0"),
        (CLEAN + "    weight: nan", "weight: input should be a finite number"),
        (CLEAN + "    max_epochs: 2", "max_epochs needs weights or total_tokens"),
        (CLEAN + "    encoding: klingon", "'klingon' is no encoding"),
        (CLEAN + "total_tokens: lots", "total_tokens: cannot read 'lots'"),
        (CLEAN + "total_tokens: 1.5", "not a whole number"),
        (CLEAN + "eos_token: [SEP]", "eos_token: must be text. Put it in quotes"),
        (CLEAN + "cache: gs://bucket", "gs:// is not supported"),
        (CLEAN.replace("    path", "\tpath"), "line 4: .* not tabs"),
        (CLEAN.encode("cp932"), "not UTF-8"),
        ("sources: {a: {path: x}}", "output: is required"),
        ("output: o\nsources: {a: data}", "sources.a: needs indented"),
        ("", "expected YAML"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(SgtError, match=message):
        load(tmp_path, text)


def test_null_removes_a_key_that_is_there(tmp_path):
    text = CLEAN + "  other: {path: b}\n"
    assert list(load(tmp_path, text, "sources.other=null").sources) == ["日本語"]
    with pytest.raises(SgtError, match=r"no such key to remove.*'other'"):
        load(tmp_path, text, "sources.ohter=null")

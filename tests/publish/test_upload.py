import hashlib

import pytest

from sgt_ray import SgtError
from sgt_ray.blocks.manifest import Manifest
from sgt_ray.publish.upload import publish
from tests.helpers import contents, token_files

pytestmark = pytest.mark.usefixtures("inline")


def test_publishing_resumes_and_ends_with_the_manifest(project, hub):
    project.add("a", 300, license="<b>MIT</b> | [x](y)", language="ja")
    project.build()
    hub.faults = {"put": [None] * 4 + [500] * 999}
    with pytest.raises(SgtError):
        publish(project.output, "o/blocks")
    hub.faults = {"commit": ["lands"]}
    assert publish(project.output, "o/blocks").blocks_skipped == 2
    repo = hub.repos["o/blocks"]
    assert repo.private and token_files(repo.files) == contents(project.output, "*/*.npy")
    assert is_whole(repo.files)
    assert repo.files.keys() - repo.history[-2].keys() == {"manifest.json"}
    card = repo.files["README.md"].decode()
    assert "| a | ja |" in card and "MIT" in card and "<b>" not in card and "[x]" not in card
    assert "Blocks('hf://datasets/o/blocks'" in card

    commits = len(repo.history)
    assert publish(project.output, "o/blocks").blocks_uploaded == 0
    assert len(repo.history) == commits
    project.build(output="other", seed=1)
    with pytest.raises(SgtError, match="another recipe"):
        publish(project.folder / "other", "o/blocks")


def is_whole(files):
    manifest = Manifest.model_validate_json(files["manifest.json"])
    stored = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return manifest.checksums.items() <= stored.items()


@pytest.mark.parametrize(
    ("command", "faults"),
    [("publish", [502] * 6), ("build", ["lands"]), ("publish", [422])],
    ids=["beyond the client's own retries", "after its effect", "refused"],
)
def test_whichever_request_fails_a_run_ends_complete_or_says_so(project, hub, command, faults):
    """Each run replaces another build, so that it also has files to delete."""
    hub.page_size = 1000
    project.add("a", 20)
    project.build(output="hf://datasets/o/earlier", block_tokens=800)
    project.build()
    earlier = hub.repos["o/earlier"].files

    def run(name):
        if command == "publish":
            publish(project.output, name, overwrite=True)
        else:
            project.build(output=f"hf://datasets/{name}", overwrite=True)

    sound = hub.add("o/sound", earlier, private=True)
    hub.requests.clear()
    run("o/sound")
    assert token_files(sound.files) == contents(project.output, "*/*.npy")

    for route, number in [(r, n) for r, count in hub.requests.items() for n in range(count)]:
        name = f"o/{route}-{number}"
        repo = hub.add(name, earlier, private=True)
        hub.lfs, hub.faults = {}, {route: [None] * number + faults}
        try:
            run(name)
        except SgtError:
            assert faults == [422], name
            run(name)
        assert len(hub.faults[route]) < len(faults), name
        assert repo.files.keys() == sound.files.keys(), name
        assert token_files(repo.files) == token_files(sound.files), name
        assert repo.files.keys() - repo.history[-2].keys() == {"manifest.json"}, name
        assert all(is_whole(files) for files in repo.history if "manifest.json" in files), name


def test_what_may_not_be_shared_stays_out_of_public_repos(project, hub):
    project.add("free", 10)
    project.add("papers", 10, redistribute=False)
    project.build()
    public = hub.add("o/public", {})
    for attempt in [
        lambda: publish(project.output, "o/new", public=True),
        lambda: publish(project.output, "o/public"),
        lambda: project.build(output="hf://datasets/o/public/blocks"),
    ]:
        with pytest.raises(SgtError, match=r"false`: papers.*--set sources.papers=null"):
            attempt()
    assert "o/new" not in hub.repos and not public.files

    project.build(output="free-only", sources={"free": {"path": "free"}})
    with pytest.raises(SgtError, match="Pass --public"):
        publish(project.folder / "free-only", "o/public")
    assert publish(project.folder / "free-only", "o/new", public=True).public


def test_neither_does_it_get_there_in_a_borrowed_val_split(project, hub):
    project.add("papers", 50, redistribute=False, license="per paper")
    project.build(output="lender", validation_tokens=200)
    project.settings["sources"].clear()
    project.add("free", 10)
    project.build(output="between", validation_from="lender")
    project.build(validation_from="between")
    public = hub.add("o/public", {})
    for attempt in [
        lambda: publish(project.output, "o/new", public=True),
        lambda: project.build(output="hf://datasets/o/public/blocks", validation_from="between"),
    ]:
        with pytest.raises(SgtError, match=r"`validation_from` brings .* false`: papers"):
            attempt()
    assert "o/new" not in hub.repos and not public.files
    publish(project.output, "o/private")
    assert b"papers (licence: per paper)" in hub.repos["o/private"].files["README.md"]

import pytest

from sgt_ray import SgtError
from sgt_ray.publish.upload import publish
from tests.helpers import contents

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
    assert repo.private and contents(project.output, "**/*.*").items() <= repo.files.items()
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

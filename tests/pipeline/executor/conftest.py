import pytest

from tests.helpers import contents, run_inline


@pytest.fixture
def clean(project):
    """The blocks of an undisturbed build without Ray. Each step has many jobs."""
    for name in "ab":
        project.add(name, 2000, shards=12)
    project.settings.update(block_tokens=12_000, validation_tokens=2000)
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(output="clean", cache="clean-cache")
    project.recipe()
    return contents(project.folder / "clean")

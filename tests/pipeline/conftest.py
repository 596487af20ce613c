import pytest


@pytest.fixture
def built(project, inline):
    project.add("a", 150, shards=3)
    project.add("b", 100)
    project.build()
    for names in inline.values():
        names.clear()
    return project

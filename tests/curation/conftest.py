import gzip
import json

import pyarrow.parquet as pq
import pytest

from sgt_ray import curate


@pytest.fixture
def project(project):
    """A project that can also curate, into its folder `text`, and read the result."""

    def rows(pattern, to):
        found = []
        for path in sorted((project.folder / to).glob(pattern)):
            if path.suffix == ".gz":
                found += map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
            else:
                found += pq.read_table(path).to_pylist()
        return found

    def run(to="text", format="parquet", overwrite=False, **settings):
        recipe = project.recipe(**settings)
        return curate(recipe, project.folder / to, format=format, overwrite=overwrite)

    project.curate, project.text = run, project.folder / "text"
    project.kept = lambda to="text": rows("data/*/*", to)
    project.dropped = lambda to="text": rows("dropped/*", to)
    return project

import gzip

import pytest

from sgt_ray.pipeline.plan.selection import reading_order
from tests.helpers import contents

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize("total", [{"total_tokens": 20_000}, {}])
def test_a_large_source_is_read_only_as_far_as_its_quota(project, inline, total):
    project.add("small", [f"{i:099}" for i in range(100)], weight=1)
    project.add("large", [f"{i:099}" for i in range(1000, 3000)], shards=50, weight=1, min_shards=2)
    large = project.build(**total).manifest.sources["large"]
    assert (large.shards_read, large.used.tokens) == (3, 10_000)
    assert len([name for name in inline["tokenize"] if "/large/" in name]) <= 4

    project.build(output="all", sources={"large": {"path": "large"}})
    project.build(output="all-cached", **total)
    assert contents(project.folder / "all-cached") == contents(project.output)


def test_shards_that_give_no_tokens_do_not_make_it_read_everything(project, inline):
    project.add("a", [f"{i:099}" for i in range(2000)], shards=50, min_shards=1)
    for place in reading_order(50)[:2]:
        (project.folder / f"a/{place:03}.jsonl.gz").write_bytes(gzip.compress(b'{"text": ""}'))
    assert project.build(total_tokens=6000).manifest.sources["a"].shards_read == 4
    assert len(inline["tokenize"]) < 10

"""`near_duplicates` and `decontaminate` together, on real workers."""

import random

import pytest

from sgt_ray import verify
from tests.cleaning.test_exams import LONG
from tests.helpers import appears, contents, jsonl, run_inline, start_build
from tests.pipeline.near_duplicates.test_builds import edited, page


@pytest.mark.ray
def test_a_killed_build_on_two_nodes_gives_the_bytes_of_one_process(project):
    from ray.cluster_utils import Cluster

    def arrays():
        return contents(project.output, "**/*.[np][pa][yr]*")

    rng = random.Random(0)
    pages = [page(rng) for _ in range(150)]
    project.add("a", [*pages, page(rng) + LONG], shards=4, weight=2)
    project.add("b", [edited(rng, text) for text in pages[:40]] + [page(rng) for _ in range(90)])
    project.settings["sources"]["b"]["weight"] = 1
    (project.folder / "exam.jsonl").write_bytes(jsonl([LONG]))
    project.settings |= {"near_duplicates": True, "decontaminate": "exam.jsonl"}
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(validation_tokens=3000)
    expected = arrays()
    assert verify(project.output, sample=9).faults == []
    assert '"near_duplicate": 40' in (manifest := (project.output / "manifest.json").read_text())
    assert '"contaminated": 1' in manifest

    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=node)
    try:
        cluster.add_node(**node)
        project.output = project.folder / "spread"
        project.recipe(validation_tokens=3000, output="spread", cache="second")
        driver = start_build(project, cluster.address)
        appears(project, "second/tokens/*.minhash", driver)
        driver.kill()
        driver.communicate()
        assert not (project.output / "manifest.json").exists()
        driver = start_build(project, cluster.address)
        said = driver.communicate()[1]
        assert driver.returncode == 0, said
    finally:
        cluster.shutdown()
    assert arrays() == expected

"""The files that put sgt-ray on a cluster."""

import json
from importlib import resources

import jsonschema
import pytest
import yaml

from sgt_ray import Recipe
from tests.helpers import ROOT, contents, submit


def test_the_cluster_file_fits_rays_schema_and_is_safe():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    schema = resources.files("ray") / "autoscaler/ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["available_node_types"]["gpu"]["min_workers"] == 0


def test_the_60b_recipe_has_600_blocks_in_the_stated_languages():
    recipe = Recipe.load(ROOT / "recipes/sgt-60b.yaml")
    shares = dict.fromkeys(["ja", "en", "code"], 0)
    for source, share in zip(recipe.sources.values(), recipe.shares, strict=True):
        shares[source.language] += float(share)
    assert shares == pytest.approx({"ja": 0.55, "en": 0.34, "code": 0.11}, abs=0.005)
    assert (len(recipe.sources), recipe.total_tokens / recipe.block_tokens) == (8, 600)
    assert recipe.unshareable == ["arxiv"]


def test_a_submitted_job_gives_the_bytes_of_a_local_build(project, inline, head):
    project.add("a", 200)
    project.build(output="local", cache="local-cache")
    job = submit(head, "jobs/build.py", project.recipe())
    assert job.returncode == 0, job.stdout
    assert contents(project.output) == contents(project.folder / "local")


def test_a_job_fails_if_its_output_would_be_lost(head):
    job = submit(head, "jobs/build.py", "sgt_ray/demo/recipe.yaml")
    assert job.returncode != 0
    assert "`output` would land in the job's temporary working folder" in job.stdout

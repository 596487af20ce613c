"""The files that put sgt-ray on a cluster."""

import inspect
import json
import random
import re
import sys
import tomllib
from importlib import resources
from importlib.metadata import version

import click
import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version

from sgt_ray import Recipe, SgtError
from tests.cleaning.test_exams import LONG
from tests.helpers import ROOT, contents, jsonl, submit, succeed
from tests.pipeline.near_duplicates.test_builds import edited, page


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
    assert (len(recipe.sources), recipe.training_tokens / recipe.block_tokens) == (8, 600)
    assert recipe.unshareable == ["arxiv"]


def test_a_submitted_job_gives_the_bytes_of_a_local_build(project, inline, head):
    pages = [page(random.Random(number)) for number in range(9)]
    project.add("a", [*pages, edited(random.Random(0), pages[0]), LONG])
    (project.folder / "exam.jsonl").write_bytes(jsonl([LONG]))
    project.settings |= {"near_duplicates": True, "decontaminate": "exam.jsonl"}
    built = project.build(output="local", cache="local-cache")
    assert built.manifest.sources["a"].skipped == {"near_duplicate": 1, "contaminated": 1}
    job = submit(head, "jobs/build.py", project.recipe())
    assert job.returncode == 0, job.stdout
    assert contents(project.output) == contents(project.folder / "local")


def test_a_job_fails_if_its_output_would_be_lost(head):
    job = submit(head, "jobs/build.py", "sgt_ray/demo/recipe.yaml")
    assert job.returncode != 0
    assert "`output` would land in the job's temporary working folder" in job.stdout


def test_every_node_type_names_a_current_image():
    types = yaml.safe_load((ROOT / "cluster.yaml").read_text())["available_node_types"]
    images = {name: one["node_config"].get("ImageId", "") for name, one in types.items()}
    assert all(re.fullmatch(r"resolve:ssm:/aws/service/.*24\.04/.*", i) for i in images.values())
    assert [name for name, image in images.items() if "nvidia-driver" in image] == ["score", "gpu"]


def test_jobs_and_clusters_get_the_versions_that_are_tested():
    constraints = (ROOT / "constraints.txt").read_text().split()
    packages = yaml.safe_load((ROOT / "jobs/train.yaml").read_text())["pip"]
    assert [one for one in packages if "==" in one] == constraints
    assert Requirement(constraints[0]).specifier.contains(version("torch"))

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [allowed] = [r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "ray"]
    major, minor, *_ = Version(version("ray")).release
    assert [f"{major}.{minor + step}" in allowed for step in (-1, 0, 1)] == [False, True, False]
    assert re.search(r"ray\[.*\]==([\d.]+)", (ROOT / "cluster.yaml").read_text())[1] in allowed


def extras_for(settings):
    """By what a file says, whatever is installed here."""
    text, is_recipe = json.dumps(settings), "sources" in settings
    filters = [source.get("filters", {}) for source in settings.get("sources", {}).values()]
    needs = {
        "s3": "s3://" in text,
        "train": not is_recipe,
        "wandb": "wandb" in settings,
        "transformers": '"transformers"' in text
        or "chat_template" in text
        or any("model" in one.get("score", {}) for one in filters),
    }
    return {extra for extra, is_needed in needs.items() if is_needed}


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("recipes/*.yaml"), *ROOT.glob("sgt_ray/demo/*.yaml")]),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_every_shipped_file_has_what_it_needs_in_its_jobs_environment(path):
    settings = yaml.safe_load(path.read_text())
    job = "build" if "sources" in settings else "train"
    package = yaml.safe_load((ROOT / f"jobs/{job}.yaml").read_text())["pip"][0]
    installed = set(re.fullmatch(r".*\[(.*)\]", package)[1].split(","))
    offered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extras_for(settings) <= installed <= offered["optional-dependencies"].keys()


def test_a_training_job_has_time_to_save_and_one_node_to_itself():
    from ray.dashboard.modules.job.job_supervisor import JobSupervisor

    [(name, seconds)] = yaml.safe_load((ROOT / "jobs/train.yaml").read_text())["env_vars"].items()
    assert name in inspect.getsource(JobSupervisor) and int(seconds) >= 600
    types = yaml.safe_load((ROOT / "cluster.yaml").read_text())["available_node_types"]
    assert types["gpu"]["max_workers"] == 1


@pytest.mark.parametrize(
    ("machine", "python", "has_wheel"),
    [("x86_64", "3.13", True), ("aarch64", "3.12", False), ("x86_64", "3.14", False)],
)
def test_a_plain_install_compiles_nothing(machine, python, has_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [marker] = [r.marker for r in map(Requirement, project["dependencies"]) if r.name == "pycld2"]
    platform = {"sys_platform": "linux", "platform_machine": machine, "python_version": python}
    assert marker and marker.evaluate(platform) == has_wheel


def test_without_pycld2_only_the_language_filter_is_refused(project, inline, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pycld2", None)
    project.add("a", 20, filters={"language": "ja"})
    with pytest.raises(SgtError, match=r'needs pycld2.*pip install "\.\[language\]"'):
        project.build()
    assert not inline["tokenize"]
    project.add("a", 20, language="ja", filters={"min_characters": 1})
    assert project.build().shards_tokenized == 2
    succeed("init", project.folder / "a", "--to", project.folder / "first.yaml")
    assert "pycld2 is not installed" in (project.folder / "first.yaml").read_text()


def test_one_module_holds_what_is_private_to_ray():
    private = re.compile(r"\bray(\.\w+)*\.(_\w+|experimental)|from ray\S* import _|\bunittest\b")
    files = (ROOT / "sgt_ray").rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["ray_internals.py"]
    assert "unittest" not in (ROOT / "sgt_ray/cluster/ray_internals.py").read_text()


def commands_for_aws():
    return (ROOT / "docs/cluster.md").read_text().partition("## AWS")[2].partition("\n## ")[0]


@pytest.fixture
def aws(s3_server, monkeypatch, tmp_path):
    """What `ray up` does to an account before it starts a node, here to moto's on loopback."""
    import boto3
    from ray.autoscaler._private.aws.config import bootstrap_aws

    monkeypatch.setenv("HOME", str(tmp_path))  # Ray saves a key there.
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    keys = {"endpoint_url": s3_server, "aws_access_key_id": "a", "aws_secret_access_key": "b"}
    ec2 = boto3.client("ec2", "us-west-2", **keys)

    def bootstrap(text):
        config = yaml.safe_load(text)
        config["provider"]["aws_credentials"] = keys
        # Ray would sleep for 30 seconds as it makes the head's role.
        config["available_node_types"]["head"]["node_config"]["IamInstanceProfile"] = {"Name": "h"}
        return bootstrap_aws(config)

    return ec2, bootstrap


def test_ray_opens_no_port_to_the_world_with_or_without_the_users_group(aws, capsys):
    ec2, bootstrap = aws

    def rules():
        groups = ec2.describe_security_groups()["SecurityGroups"]
        return {group["GroupId"]: group["IpPermissions"] for group in groups}

    own = ec2.create_security_group(GroupName="sgt-ray", Description="Has no rule")["GroupId"]
    shipped, before = (ROOT / "cluster.yaml").read_text(), rules()
    with pytest.raises((AssertionError, click.ClickException)):
        bootstrap(shipped)
    assert "Failed to detect a security group" in capsys.readouterr().err
    types = bootstrap(shipped.replace("sg-YOUR-GROUP", own))["available_node_types"]
    assert [one["node_config"]["SecurityGroupIds"] for one in types.values()] == [[own]] * 4
    assert rules() == before and "0.0.0.0/0" not in json.dumps(before)
    assert re.findall(r"--cidr (\S+)", commands_for_aws()) == ["YOUR-IP/32"]


def test_workers_have_a_role_of_their_own_that_reaches_one_bucket():
    types = yaml.safe_load((ROOT / "cluster.yaml").read_text())["available_node_types"]
    workers = types.keys() - {"head"}
    [role] = {types[name]["node_config"]["IamInstanceProfile"]["Name"] for name in workers}
    assert not role.startswith("ray-autoscaler")
    assert f"create-instance-profile --instance-profile-name {role}" in commands_for_aws()
    head, worker = (
        json.loads((ROOT / name).read_text())["Statement"]
        for name in ("cluster-policy.json", "cluster-worker-policy.json")
    )
    passed = [one["Resource"] for one in head if one["Action"] == "iam:PassRole"]
    assert passed == [f"arn:aws:iam::*:role/{role}"]
    for statement in worker:
        assert all(re.fullmatch(r"s3:\w+", action) for action in statement["Action"])
        assert re.fullmatch(r"arn:aws:s3:::YOUR-BUCKET(/\*)?", statement["Resource"])


def test_the_kuberay_example_needs_a_token():
    page = (ROOT / "docs/cluster.md").read_text()
    spec = yaml.safe_load(re.search(r"(?s)```yaml\n(apiVersion.*?)```", page)[1])["spec"]
    assert spec["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert f"rayproject/ray:{spec['rayClusterSpec']['rayVersion']}-" in page

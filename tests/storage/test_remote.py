"""Builds from and to S3, the Hub and plain URLs give the bytes of a local build."""

import json
import logging
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sgt_ray import Blocks, SgtError, storage, verify
from tests.helpers import contents, jsonl, stream, texts_of, token_files
from tests.hub import SIGNATURE, TOKEN

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def shards(project, monkeypatch):
    """Files of each kind, by name. The project's output holds their local build."""
    monkeypatch.setattr("sgt_ray.sources.shard.PART_BYTES", 9000)
    monkeypatch.setattr("sgt_ray.storage.remote.CHUNK_BYTES", 512)
    project.add("a", 200, shards=3)
    (project.folder / "a/plain.jsonl").write_bytes(jsonl(texts_of("plain", 80)))
    table = pa.table({"text": texts_of("parquet", 150)})
    pq.write_table(table, project.folder / "a/rows.parquet", row_group_size=20)
    project.build()
    return contents(project.folder / "a", "*")


def only_blocks(files, prefix=""):
    return {n.removeprefix(prefix): c for n, c in files.items() if "/block_" in n}


def assert_same_as_local(project, output):
    assert np.array_equal(Blocks(output)[:], stream(project.output))
    assert verify(output).faults == []


def test_from_and_to_s3(project, shards, bucket):
    root = f"s3://{bucket.name}"
    for name, content in {**shards, "notes.md": b""}.items():
        bucket.put_object(Key=f"data/a/{name}", Body=content)
    remote = {"sources": {"a": {"path": f"{root}/data/*"}}, "cache": f"{root}/cache"}
    project.build(output=f"{root}/from", **remote)
    assert_same_as_local(project, f"{root}/from")
    assert verify(f"{root}/from", sample=30).faults == []
    assert not [o.key for o in bucket.objects.all() if "scratch" in o.key or "-lock" in o.key]

    bucket.put_object(Key="from/train/block_00001.npy", Body=b"damaged")
    mended = project.build(output=f"{root}/from", **remote)
    assert (mended.shards_tokenized, mended.blocks_written) == (0, 1)

    project.build(output=f"{root}/to")
    stored = {o.key: o.get()["Body"].read() for o in bucket.objects.filter(Prefix="to/")}
    assert only_blocks(stored, "to/") == contents(project.output)
    assert b"dummysecret" not in stored["to/manifest.json"]


def test_a_large_s3_file_appears_whole_or_not_at_all(bucket, monkeypatch):
    monkeypatch.setattr("sgt_ray.storage.s3_upload._PART_BYTES", 5 << 20)
    url, piece = f"s3://{bucket.name}/big", os.urandom(3 << 20)
    with pytest.raises(KeyboardInterrupt), storage.create(url) as file:
        file.write(piece * 2)
        raise KeyboardInterrupt
    assert not list(bucket.objects.all()) and not list(bucket.multipart_uploads.all())
    with storage.create(url) as file:
        for _ in range(5):
            file.write(piece)
    assert bucket.Object("big").get()["Body"].read() == piece * 5
    with pytest.raises(SgtError, match="no such bucket"):
        storage.walk("s3://absent/x")


def test_an_s3_lock_keeps_others_out_until_its_holder_falls_silent(bucket, monkeypatch):
    monkeypatch.setattr("sgt_ray.storage.lease._RENEW_SECONDS", 0.3)
    url = f"s3://{bucket.name}/lock"
    with storage.lock(url) as first, storage.lock(url) as second:
        assert (first, second) == (True, False)
    bucket.put_object(Key="lock", Body=json.dumps({"host": "gone", "pid": 1}))
    with storage.lock(url) as taken_over:
        assert taken_over
    assert not list(bucket.objects.all())


def test_from_the_hub_through_faults_and_at_one_commit(project, shards, hub, no_waiting):
    repo = hub.add(
        "o/data", {f"a/{name}": content for name, content in shards.items()}, private=True
    )
    hub.faults = {
        "info": [500],
        "tree": [429, None, 500],
        "resolve": [429, "drop", 500, "drop"] * 2,
    }
    remote = {"output": "remote", "sources": {"a": {"path": "hf://datasets/o/data/a"}}}
    with pytest.raises(SgtError, match="too small"):
        project.build(total_tokens="1M", **remote)
    assert not any(hub.faults.values()) and 77 in no_waiting

    first = repo.sha
    repo.commit({"a/later.jsonl": jsonl(["later"])})
    assert project.build(**remote).manifest.commits == {"hf://datasets/o/data": first}
    assert_same_as_local(project, project.folder / "remote")
    assert verify(project.folder / "remote", sample=20).faults == []
    shutil.copytree(project.folder / "cache/tokens", project.folder / "new-cache/tokens")
    assert project.build(cache="new-cache", **remote).blocks_written == 0
    assert project.build(overwrite=True, **remote).shards_tokenized == 1
    assert "later" in project.texts(output="remote")


def test_to_the_hub_through_faults(project, shards, hub, caplog, monkeypatch):
    logging.getLogger("huggingface_hub").addHandler(caplog.handler)
    hub.faults = {"create": [429], "batch": [500], "put": [500, 429], "commit": [429, "lands", 500]}
    project.build(output="hf://datasets/o/blocks/v1")
    logging.getLogger("huggingface_hub").removeHandler(caplog.handler)
    repo = hub.repos["o/blocks"]
    assert repo.private and not any(hub.faults.values())
    assert token_files(repo.files, "v1/") == contents(project.output, "*/*.npy")
    assert all(a != b for a, b in zip(repo.history, repo.history[1:], strict=False))
    assert repo.files.keys() - repo.history[-2].keys() == {"v1/manifest.json"}
    assert "/lfs/" in caplog.text and SIGNATURE not in caplog.text
    assert not any(TOKEN.encode() in content for content in repo.files.values())
    assert_same_as_local(project, "hf://datasets/o/blocks/v1")

    project.build(output="hf://datasets/o/blocks/v1", block_tokens="1M", overwrite=True)
    assert len(only_blocks(repo.files)) == 2


def test_a_failed_upload_never_counts_as_done(project, shards, hub):
    hub.faults = {"put": [None] * 6 + [500] * 999}
    with pytest.raises(SgtError, match="That failed") as failure:
        project.build(output="hf://datasets/o/blocks")
    assert SIGNATURE not in str(failure.value)
    assert "manifest.json" not in hub.repos["o/blocks"].files
    hub.faults = {}
    assert project.build(output="hf://datasets/o/blocks").blocks_reused == 3
    assert token_files(hub.repos["o/blocks"].files) == contents(project.output, "*/*.npy")


def test_a_sixth_of_600_blocks_takes_a_sixth_of_a_free_accounts_window(project, hub):
    hub.page_size = 1000
    hub.add("o/data", {f"{i}.jsonl": jsonl(texts_of(str(i), 20)) for i in range(17)})
    sources = {"a": {"path": "hf://datasets/o/data/*.jsonl"}}
    settings = {"block_tokens": 200, "total_tokens": 20_000, "scratch_limit": "20kB"}
    project.build(output="hf://datasets/o/blocks", sources=sources, **settings)
    assert len(only_blocks(hub.repos["o/blocks"].files)) == 200
    api_calls = hub.requests.total() - hub.requests["resolve"] - hub.requests["put"]
    assert api_calls < 1000 / 6
    assert hub.requests["resolve"] < 5000 / 6 and hub.requests["commit"] < 128 / 6


@pytest.mark.parametrize(
    ("path", "token", "message"),
    [
        ("o/private", "", "private or does not exist, and you are not logged in.*hf auth login"),
        ("o/absent", TOKEN, "o/absent does not exist"),
        ("o/gated", "", "is gated. Accept its terms at .*hf auth login"),
        ("o/gated@v9", TOKEN, "no revision 'v9'"),
        ("o/gated/absent", TOKEN, "matches no file"),
    ],
)
def test_a_repo_that_cannot_be_read_says_why(project, hub, monkeypatch, path, token, message):
    hub.add("o/private", {"a.jsonl": jsonl(["a"])}, private=True)
    hub.add("o/gated", {"a.jsonl": jsonl(["a"])}, gated=True)
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(project.folder / "none"))
    with pytest.raises(SgtError, match=message):
        project.build(sources={"a": {"path": f"hf://datasets/{path}"}})


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_from_a_list_of_signed_urls(project, shards, hub, capsys, serves_ranges):
    hub.web, hub.serves_ranges = shards, serves_ranges
    hub.faults = {"web": [None] * len(shards) + ["drop", 500, "drop", 429]}
    urls = [f"{hub.url}/web/{name}?Signature={SIGNATURE}" for name in shards]
    project.add_file("urls.txt", "\r\n".join(["\ufeff# Shards", *urls, ""]).encode())
    project.build(output="remote", sources={"a": {"path": ["urls.txt", urls[0]]}})
    assert_same_as_local(project, project.folder / "remote")
    written = b"".join(contents(project.folder / "remote", "**/*.*").values())
    assert SIGNATURE.encode() not in written and SIGNATURE not in capsys.readouterr().err


def test_urls_that_differ_only_in_their_queries(project, hub):
    hub.web = {"get.jsonl1": jsonl(["one"]), "get.jsonl2": jsonl(["two"])}
    urls = [f"{hub.url}/web/get.jsonl?id={i}&Signature={SIGNATURE}" for i in (1, 2)]
    project.build(sources={"a": {"path": urls}})
    assert sorted(project.texts()) == ["one", "two"] and verify(project.output).ok


@pytest.mark.parametrize(
    ("faults", "message"), [([403], "refuses with 403"), ([None] + ["drop"] * 99, "That failed")]
)
def test_a_url_that_fails_is_an_error_without_its_signature(project, hub, faults, message):
    hub.web, hub.faults, hub.serves_ranges = (
        {"a.jsonl": jsonl(texts_of("a", 99))},
        {"web": faults},
        False,
    )
    with pytest.raises(SgtError, match=f"(?s)web/a.jsonl: .*{message}") as failure:
        project.build(sources={"a": {"path": f"{hub.url}/web/a.jsonl?Signature={SIGNATURE}"}})
    assert SIGNATURE not in str(failure.value)

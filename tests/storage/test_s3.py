"""S3's look-alikes, regions and roles."""

import os
import pickle
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from sgt_ray import SgtError, storage, verify
from sgt_ray.blocks.export import export
from sgt_ray.pipeline.shuffle.spills import write_spill
from sgt_ray.storage import s3
from tests.helpers import ROOT, stream
from tests.s3 import Role, refusal

MIB = 1 << 20


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("sgt_ray.storage.s3_upload._PART_BYTES", 1000)
    monkeypatch.setattr("sgt_ray.storage.s3_upload._MAX_PARTS", 4)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1000)


@pytest.mark.parametrize("may_list", [True, False])
def test_pyarrow_is_sent_to_the_region_of_the_bucket(store, bucket, may_list):
    store.region, store.may_list = "ap-northeast-1", may_list
    url = f"{store.root}/run/ray"
    path, files = storage.for_pyarrow(url, storage.worker_environment([url]))
    with pickle.loads(pickle.dumps(files)).open_output_stream(f"{path}/note") as note:
        note.write(b"hello")
    assert storage.read(f"{url}/note") == b"hello"


@pytest.mark.process
def test_pyarrow_in_another_process_sends_no_new_checksums(store, monkeypatch):
    store.only_md5 = True
    url = f"{store.root}/run/ray"
    pickled = pickle.dumps(storage.for_pyarrow(url, storage.worker_environment([url])))
    monkeypatch.delenv("AWS_REQUEST_CHECKSUM_CALCULATION", raising=False)
    script = (
        "import pickle, sys; path, files = pickle.load(sys.stdin.buffer); files.create_dir(path)\n"
        "with files.open_output_stream(path + '/note') as stream: stream.write(b'hello')"
    )
    subprocess.run([sys.executable, "-c", script], input=pickled, check=True, cwd=ROOT)
    assert storage.read(f"{url}/note") == b"hello"


def test_parts_are_equal_whatever_the_writes(store, bucket):
    pieces = [np.full(size * MIB // 2, size, "<u2") for size in (17, 0, 9, 9, 1)]
    with storage.create(f"{store.root}/big") as file:
        for piece in pieces:
            file.write(piece)
    assert bucket.Object("big").get()["Body"].read() == b"".join(pieces)


@pytest.mark.parametrize("size", [0, 1000, 1001, 2000, 4000])
def test_a_file_may_end_anywhere_in_its_parts(store, small_parts, size):
    storage.write(f"{store.root}/file", content := os.urandom(size))
    assert storage.read(f"{store.root}/file") == content


def test_a_file_past_the_last_part_needs_its_size_known(store, bucket, small_parts, tmp_path):
    content = os.urandom(4001)
    with (
        pytest.raises(SgtError, match=r"/big is over 4,000 bytes"),
        storage.create(f"{store.root}/big") as file,
    ):
        file.write(content)
    assert not list(bucket.objects.all()) and not list(bucket.multipart_uploads.all())
    (tmp_path / "big").write_bytes(content)
    storage.copy(storage.stat(str(tmp_path / "big")), f"{store.root}/big")
    assert storage.read(f"{store.root}/big") == content


def test_the_upload_of_a_killed_scatter_job_is_abandoned(
    store, bucket, project, inline, monkeypatch
):
    def write_and_leave_an_upload(url, contents):
        bucket.Object(url.removeprefix(f"{store.root}/")).initiate_multipart_upload()
        return write_spill(url, contents)

    monkeypatch.setattr("sgt_ray.pipeline.shuffle.spills.write_spill", write_and_leave_an_upload)
    project.add("a", 50)
    project.build(cache=f"{store.root}/cache")
    assert not list(bucket.multipart_uploads.all())


def test_a_build_in_a_store_that_knows_only_md5(store, bucket, project, inline):
    store.only_md5 = True
    project.add("a", 50)
    project.build(output=f"{store.root}/out", cache=f"{store.root}/cache")
    assert verify(f"{store.root}/out").ok
    assert not [o.key for o in bucket.objects.all() if "scratch" in o.key or "lock" in o.key[-4:]]


@pytest.mark.parametrize("setting", ["output", "cache"])
@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
@pytest.mark.parametrize(
    "treatment",
    ["ignored", refusal(501, "NotImplemented"), refusal(400, "InvalidArgument")],
    ids=["ignored", "501", "400"],
)
def test_a_store_without_conditional_writes_is_named_before_a_build(
    store, bucket, project, inline, no_waiting, setting, header, treatment
):
    store.conditions = {header: treatment}
    project.add("a", 50)
    with pytest.raises(SgtError, match=f"{store.root}/x.*no conditional writes"):
        project.build(**{setting: f"{store.root}/x"})
    assert not inline["tokenize"] and not no_waiting and not list(bucket.objects.all())


def test_expired_keys_are_not_blamed_on_conditional_writes(store):
    store.faults = [refusal(400, "ExpiredToken")]
    with pytest.raises(SgtError, match=r"ExpiredToken \(The store says no.\). Check.*ions.$"):
        storage.lock(f"{store.root}/lock").__enter__()


@pytest.fixture
def role(store, bucket, monkeypatch):
    """The only source of keys."""
    bucket.put_object(Key="file", Body=b"hello")
    with Role() as server:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        s3._connect.cache_clear()
        yield server
    s3._connect.cache_clear()


def test_a_role_is_asked_more_than_once(store, role):
    role.faults = [429, 429]
    assert storage.read(f"{store.root}/file") == b"hello"


@pytest.mark.parametrize("faults", [[429] * 20, ["stall"]], ids=["throttled", "slow"])
def test_a_worker_waits_for_its_role(store, role, become_worker, no_waiting, faults):
    storage.stat(url := f"{store.root}/file")
    become_worker(url)
    assert "AWS_ACCESS_KEY_ID" not in os.environ
    role.faults = list(faults)
    assert storage.read(url) == b"hello" and no_waiting


def test_a_machine_without_keys_fails_within_seconds(store, role, no_waiting):
    role.faults = [404] * 99
    with pytest.raises(SgtError, match="S3 takes its keys from"):
        storage.read(f"{store.root}/file")
    assert sum(no_waiting) <= 6


def test_a_megatron_export_sizes_its_parts(store, project, inline, small_parts):
    project.add("a", 400)
    project.build()
    export(str(project.output), "megatron", f"{store.root}/export")
    assert storage.read(f"{store.root}/export/train.bin") == stream(project.output).tobytes()


def test_a_driver_outlasts_a_slow_answer_from_its_role(store, role, monkeypatch):
    monkeypatch.setenv("AWS_METADATA_SERVICE_TIMEOUT", "1")
    role.faults = ["stall"]
    assert storage.read(f"{store.root}/file") == b"hello"


def test_a_full_store_is_a_refusal(store, no_waiting):
    store.faults = [refusal(507, "XMinioStorageFull")]
    with pytest.raises(SgtError, match=r"XMinioStorageFull \(The store says no.\).*full"):
        storage.write(f"{store.root}/file", b"hello")
    assert not no_waiting


def test_an_endpoint_needs_its_scheme(store, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.url.removeprefix("http://"))
    with pytest.raises(SgtError, match=r"AWS_ENDPOINT_URL.*https://"):
        storage.walk(store.root)


@pytest.mark.parametrize("lands", [True, False])
def test_a_vanished_upload_counts_only_if_it_landed(store, small_parts, lands):
    storage.write(url := f"{store.root}/file", bytes(2000))
    answer = store.answer

    def lose_the_completion(method, path, *rest):
        if method != "POST" or "uploadId" not in path:
            return answer(method, path, *rest)
        if lands:
            answer(method, path, *rest)
        store.answer, store.faults = answer, [refusal(404, "NoSuchUpload")]
        return None

    store.answer = lose_the_completion
    with nullcontext() if lands else pytest.raises(FileNotFoundError):
        storage.write(url, content := os.urandom(2000))
    assert (storage.read(url) == content) == lands


def test_an_unknown_400_may_mean_no_conditional_writes(store):
    store.conditions = {"If-None-Match": refusal(400, "BadRequest")}
    with pytest.raises(SgtError, match=r"BadRequest.*no conditional writes"):
        storage.lock(f"{store.root}/lock").__enter__()


def test_an_aborted_operation_is_made_again(store):
    store.faults = [refusal(409, "OperationAborted")]
    storage.write(f"{store.root}/file", b"hello")
    assert storage.read(f"{store.root}/file") == b"hello"

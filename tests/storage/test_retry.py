"""Storage that is away is waited for, and mistakes are not."""

import errno
import json
import socket
import threading

import pytest

from sgt_ray import SgtError, storage, verify
from sgt_ray.pipeline.shuffle.scratch import scratch_folder
from sgt_ray.storage import lease, retry
from sgt_ray.storage.retry import Throttled, retrying
from tests.conftest import free_port
from tests.helpers import wait_for
from tests.s3 import refusal

FOR_EVER = 999


def failing(error, times=FOR_EVER):
    errors = [error] * times

    @retrying
    def action():
        if errors:
            raise errors.pop()
        return "done"

    return action


def test_ten_minutes_of_uneven_pauses(no_waiting):
    with pytest.raises(SgtError, match=r"(?s)/mnt/a.*times in 0:10:.*SGT_RETRY_SECONDS"):
        failing(OSError(errno.ESTALE, "Stale file handle", "/mnt/a"))()
    assert 600 <= sum(no_waiting) <= 630 and no_waiting[0] <= 0.5
    assert len(set(no_waiting)) == len(no_waiting)


def test_nested_retries_wait_once(no_waiting):
    with pytest.raises(SgtError):
        retrying(failing(ConnectionError("away")))()
    assert 600 <= sum(no_waiting) <= 630


@pytest.mark.parametrize(("seconds", "fewest", "most"), [(60, 7, 10), (3600, 7, 7)])
def test_slow_attempts_count_but_never_use_up_the_retries(
    no_waiting, monkeypatch, seconds, fewest, most
):
    attempts = []
    clock = type("Clock", (), {"monotonic": lambda: sum(attempts) + sum(no_waiting)})
    monkeypatch.setattr("tenacity.time", clock)

    @retrying
    def action():
        attempts.append(seconds)
        raise TimeoutError

    with pytest.raises(SgtError):
        action()
    assert fewest <= len(attempts) <= most


def test_the_driver_sets_how_long_workers_wait(no_waiting, monkeypatch, become_worker):
    monkeypatch.setenv("SGT_RETRY_SECONDS", "an hour")
    with pytest.raises(SgtError, match="SGT_RETRY_SECONDS is 'an hour'"):
        storage.worker_environment(["/mnt/a"])
    monkeypatch.setenv("SGT_RETRY_SECONDS", "3600")
    become_worker("/mnt/a")
    with pytest.raises(SgtError):
        failing(ConnectionError("away"))()
    assert 3600 <= sum(no_waiting) <= 3630


def test_a_server_may_ask_for_more_than_ten_minutes(no_waiting):
    assert failing(Throttled("busy", 900), times=3)() == "done"
    assert no_waiting == [900] * 3


def test_s3_may_ask_for_a_pause(store, no_waiting):
    store.faults = [refusal(429, "TooManyRequests", Retry_After=77)]
    assert storage.walk(store.root) == {} and no_waiting == [77]


def test_a_wait_is_announced_once_a_minute_without_secrets(no_waiting, capsys):
    error = ConnectionError("https://me:secret@example.org/a?Signature=secret failed")
    failing(error, times=2)()
    assert not capsys.readouterr().err
    with pytest.raises(SgtError):
        failing(error)()
    notes = capsys.readouterr().err.splitlines()
    assert 5 <= len(notes) <= 10
    assert all("example.org/a" in note and "secret" not in note for note in notes)


def test_notes_can_be_sent_elsewhere(no_waiting, capsys, monkeypatch):
    monkeypatch.setattr(retry, "_note", retry._note)
    retry.send_notes_to((notes := []).append)
    failing(Throttled("the Hub is busy", 300), times=1)()
    assert "the Hub is busy" in notes[0] and not capsys.readouterr().err


@pytest.mark.parametrize("fault", [None, refusal(503, "SlowDown")], ids=["silent", "503"])
def test_a_build_outlasts_an_outage(store, project, inline, no_waiting, monkeypatch, fault):
    abandon_uploads = storage.abandon_uploads

    def go_away(folder):
        store.faults = [fault] * 22
        abandon_uploads(folder)

    monkeypatch.setattr(storage, "abandon_uploads", go_away)
    project.add("a", 50)
    project.build(output=f"{store.root}/out")
    assert sum(no_waiting) > 240 and verify(f"{store.root}/out").ok


def test_a_worker_that_starts_in_an_outage_waits(store, become_worker):
    storage.write(url := f"{store.root}/file", b"hello")
    become_worker(url)
    store.faults = [None] * 22
    assert storage.read(url) == b"hello"


def test_a_mistyped_endpoint_fails_at_once(store, no_waiting, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(SgtError, match=f"(?s){endpoint}.*Check the address"):
            storage.walk(store.root)
    assert sum(no_waiting) <= 3


def test_wrong_keys_fail_at_once(store, no_waiting):
    storage.walk(store.root)
    store.faults = [refusal(403, "InvalidAccessKeyId")]
    with pytest.raises(SgtError, match="Check the keys"):
        storage.walk(store.root)
    assert not no_waiting


@pytest.mark.parametrize("fault", [None, refusal(429, "TooManyRequests", Retry_After=300)])
def test_ctrl_c_in_an_outage_does_not_wait_to_clean_up(store, no_waiting, fault):
    with (
        pytest.raises(KeyboardInterrupt),
        storage.lock(f"{store.root}/lock"),
        storage.create(f"{store.root}/big") as file,
    ):
        file.write(bytes(17 << 20))
        store.faults = [fault] * FOR_EVER
        raise KeyboardInterrupt
    assert sum(no_waiting) <= 6


def test_ctrl_c_does_not_wait_for_requests_in_other_threads():
    is_waiting, is_back, finished = threading.Event(), threading.Event(), []

    def request(number):
        if number:
            is_waiting.set()
            finished.append(is_back.wait(10))
        else:
            is_waiting.wait()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        storage.each("s3://bucket", request, [0, 1])
    assert not finished
    is_back.set()


def test_a_lock_is_renewed_promptly_after_an_outage(store, bucket, no_waiting, monkeypatch):
    def renewed_at():
        return json.load(bucket.Object("lock").get()["Body"])["at"]

    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.01)
    with storage.lock(f"{store.root}/lock"):
        store.faults = [None] * 30
        wait_for(lambda: len(store.faults) < 25)
        before = renewed_at()
        wait_for(lambda: not store.faults and renewed_at() > before)
    assert max(no_waiting) <= 3 and not list(bucket.objects.all())


def test_ctrl_c_in_an_outage_does_not_wait_to_remove_scratch(store, no_waiting):
    with pytest.raises(KeyboardInterrupt), scratch_folder(store.root):
        store.faults = [None] * FOR_EVER
        raise KeyboardInterrupt
    assert sum(no_waiting) <= 6


@pytest.mark.parametrize("url", ["hf://datasets/o/data/a.jsonl", "{address}/a.jsonl"])
@pytest.mark.parametrize("request_of", [storage.stat, storage.read])
def test_a_mistyped_hub_or_url_fails_within_seconds(hub, no_waiting, monkeypatch, url, request_of):
    address = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("HF_ENDPOINT", address)
    monkeypatch.setattr("sgt_ray.storage.servers._answered", set())
    with pytest.raises(SgtError, match="has never answered"):
        request_of(url.format(address=address))
    assert sum(no_waiting) <= 3


def test_a_note_gives_the_pause_that_was_asked_for(no_waiting, capsys):
    failing(Throttled("busy", 10), times=1)()
    failing(Throttled("busy", 3600), times=1)()
    note = capsys.readouterr().err.splitlines()[-1]
    assert "a pause of 1:00:00" in note and "in all" not in note


def test_a_pause_of_a_day_needs_that_much_patience(no_waiting, monkeypatch):
    with pytest.raises(SgtError, match=r"a pause of 24:00:00.*SGT_RETRY_SECONDS"):
        failing(Throttled("busy", 86400))()
    assert not no_waiting
    monkeypatch.setenv("SGT_RETRY_SECONDS", "86400")
    assert failing(Throttled("busy", 86400), times=1)() == "done"


def test_an_answer_counts_for_all_buckets_of_its_endpoint(store, bucket, become_worker):
    bucket.meta.client.create_bucket(Bucket=f"{bucket.name}-other")
    storage.walk(store.root)
    become_worker(store.root)
    store.faults = [None] * 10
    assert storage.walk(f"{store.root}-other") == {}

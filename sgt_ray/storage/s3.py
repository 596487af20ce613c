"""Files in S3, or in any store that speaks its protocol."""

import errno
import io
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from threading import Lock
from typing import Any, BinaryIO, cast

import urllib3

from sgt_ray.errors import SgtError
from sgt_ray.storage import lease, remote
from sgt_ray.storage.file import File
from sgt_ray.storage.retry import retrying
from sgt_ray.storage.web import byte_range, passing_error

try:
    import boto3
    from botocore import config, exceptions
except ImportError:
    raise SgtError('s3:// needs the s3 extra. In the clone, run: pip install ".[s3]"') from None

_PART_BYTES = 16 << 20
_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_DEFAULT_REGION")
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_connecting = Lock()


class Conflict(FileExistsError):
    """The file is not as the request's condition says."""


class _Forbidden(SgtError):
    """Also the answer for a missing file, to keys that may not list the bucket."""


@cache
def _connect(*environment: str | None) -> tuple[Any, Any]:
    session = boto3.Session()
    settings = config.Config(max_pool_connections=16, retries={"mode": "standard"})
    return session, session.client("s3", config=settings)


def _connection() -> tuple[Any, Any]:
    with _connecting:
        return _connect(*map(os.environ.get, _SETTINGS + _KEYS))


def worker_environment() -> dict[str, str]:
    """The driver's settings and keys. Workers on machines with a role use their own."""
    session, client = _connection()
    environment = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
    if ".amazonaws.com" not in client.meta.endpoint_url:  # It may come from ~/.aws/config.
        environment["AWS_ENDPOINT_URL_S3"] = client.meta.endpoint_url
    if session.region_name:
        environment["AWS_DEFAULT_REGION"] = session.region_name
    keys = session.get_credentials()
    if keys and keys.method in ("env", "shared-credentials-file", "config-file"):
        values = keys.access_key, keys.secret_key, keys.token or ""
        environment |= dict(zip(_KEYS, values, strict=True))
    return environment


@contextmanager
def _translating(url: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response["Error"].get("Code")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code == "NoSuchBucket":
            raise SgtError(f"{url}: there is no such bucket.") from None
        if status == 404:
            raise FileNotFoundError(errno.ENOENT, "Not found", url) from None
        if status in (409, 412):
            raise Conflict(errno.EEXIST, "Changed by another writer", url) from None
        if status == 416:
            raise EOFError from None
        refusal = (
            f"{url}: S3 refuses with {code}. Check the keys (AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or `aws configure`) and the bucket's permissions."
        )
        if code in ("403", "AccessDenied"):
            raise _Forbidden(
                f"{refusal} Keys that may not list the bucket get this for a missing file too."
            ) from None
        passing = passing_error(url, 408 if code == "RequestTimeout" else status, {})
        raise passing or SgtError(refusal) from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        urllib3.exceptions.HTTPError,
    ) as error:
        raise ConnectionError(f"{url}: the connection failed ({type(error).__name__})") from None
    except exceptions.BotoCoreError as error:
        raise SgtError(
            f"{url}: {error}. S3 takes its keys from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "`aws configure`, or the machine's role."
        ) from None


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _call(action: str, url: str, **options: Any) -> Any:
    bucket, key = _split(url)
    with _translating(url):
        return getattr(_connection()[1], action)(Bucket=bucket, Key=key, **options)


def stat(url: str) -> File:
    if not _split(url)[1]:
        raise FileNotFoundError(errno.ENOENT, "A bucket, not a file", url)
    head = _call("head_object", url)
    return File(url, head["ContentLength"], head["ETag"])


def version(url: str) -> str | None:
    try:
        return stat(url).stamp
    except (FileNotFoundError, _Forbidden):
        return None


def walk(folder: str) -> Iterator[File]:
    bucket, key = _split(folder)
    with _translating(folder):
        pages = _connection()[1].get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=bucket, Prefix=key and f"{key}/"):
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    yield File(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry["ETag"])


match = partial(remote.match, walk=walk, stat=stat)


def _fetch(url: str, **options: str) -> Generator[bytes, None, None]:
    with suppress(EOFError), _translating(url):
        body = _call("get_object", url, **options)["Body"]
        with closing(body):
            yield from body.iter_chunks(remote.CHUNK_BYTES)


def open_file(file: File) -> BinaryIO:
    def fetch(offset: int) -> Generator[bytes, None, None]:
        try:
            yield from _fetch(file.url, IfMatch=file.stamp, **byte_range(offset))
        except Conflict:
            raise file.changed() from None

    return remote.open_stream(file, fetch)


def read(url: str) -> bytes:
    return b"".join(_fetch(url))


def read_into(url: str, offset: int, buffer: memoryview, **condition: str) -> int:
    return remote.fill(buffer, _fetch(url, **byte_range(offset, len(buffer)), **condition))


class _Upload:
    """One request for a small file, and a multipart upload for a large one."""

    def __init__(self, url: str) -> None:
        self._call = partial(retrying(_call), url=url)
        self._buffer = io.BytesIO()
        self._id = None
        self._parts: list[dict[str, Any]] = []

    def write(self, content: bytes) -> None:
        self._buffer.write(content)
        # An upload has at most 10,000 parts, so they grow.
        if self._buffer.tell() >= _PART_BYTES << len(self._parts) // 2000:
            self._send_part()

    def _send_part(self) -> None:
        self._id = self._id or self._call("create_multipart_upload")["UploadId"]
        number, body = len(self._parts) + 1, self._buffer.getvalue()
        sent = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=body)
        self._parts.append({"PartNumber": number, "ETag": sent["ETag"]})
        self._buffer = io.BytesIO()

    def complete(self) -> None:
        if self._id is None:
            self._call("put_object", Body=self._buffer.getvalue())
            return
        if self._buffer.tell():
            self._send_part()
        parts = {"Parts": self._parts}
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload=parts)

    def abort(self) -> None:
        if self._id:
            with suppress(OSError, SgtError):
                self._call("abort_multipart_upload", UploadId=self._id)


@contextmanager
def create(url: str, staging: str | None, durable: bool) -> Iterator[BinaryIO]:
    upload = _Upload(url)
    try:
        yield cast(BinaryIO, upload)
        upload.complete()
    except BaseException:
        upload.abort()
        raise


def remove(urls: Sequence[str]) -> None:
    for first in range(0, len(urls), 1000):
        objects = [{"Key": _split(url)[1]} for url in urls[first : first + 1000]]
        with _translating(urls[first]):
            answer = _connection()[1].delete_objects(
                Bucket=_split(urls[0])[0], Delete={"Objects": objects, "Quiet": True}
            )
        for failure in answer.get("Errors", ()):
            raise PermissionError(
                errno.EACCES, f"Cannot delete ({failure['Code']})", failure["Key"]
            )


def abandon_uploads(folder: str) -> None:
    bucket, key = _split(folder)
    with suppress(SgtError, FileNotFoundError), _translating(folder):  # Keys may lack the right.
        found = _connection()[1].list_multipart_uploads(Bucket=bucket, Prefix=key and f"{key}/")
        for upload in found.get("Uploads", ()):
            if re.search(r"(block_\d+\.npy|run_\d+)$", upload["Key"]):
                url = f"s3://{bucket}/{upload['Key']}"
                _call("abort_multipart_upload", url, UploadId=upload["UploadId"])


def remove_folder(folder: str) -> None:
    abandon_uploads(folder)
    remove([file.url for file in walk(folder)])


@retrying
def _swap(url: str, stamp: str | None, content: bytes) -> str | None:
    condition = {"IfMatch": stamp} if stamp else {"IfNoneMatch": "*"}
    try:
        return _call("put_object", url, Body=content, **condition)["ETag"]
    except (Conflict, FileNotFoundError):
        return None


lock = partial(lease.hold, swap=_swap)

"""Files in dataset repos on the Hugging Face Hub: hf://datasets/OWNER/REPO[@REVISION]/PATH."""

import errno
import io
import logging
import os
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote

import httpx2
import huggingface_hub as hf
from huggingface_hub import errors, utils

from sgt_ray.errors import SgtError, redact
from sgt_ray.storage import remote, web
from sgt_ray.storage.file import File
from sgt_ray.storage.retry import retrying

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Place(NamedTuple):
    repo: str
    revision: str | None
    path: str

    @classmethod
    def of(cls, url: str) -> "Place":
        parts = re.fullmatch(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", url)
        if not parts:
            raise SgtError(f"{url}: write it as hf://datasets/OWNER/REPO[@REVISION]/PATH.")
        return cls(parts[1], parts[2] and unquote(parts[2]), parts[3] or "")

    @property
    def options(self) -> dict:
        return {"repo_id": self.repo, "repo_type": "dataset", "revision": self.revision}


def _redacting(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


# The client draws bars of its own, and logs the signed URLs of the uploads that it retries.
utils.disable_progress_bars()
for _handler in logging.getLogger("huggingface_hub").handlers:
    _handler.addFilter(_redacting)


def _endpoint() -> str:
    # The client reads HF_ENDPOINT on import, which in a worker may be before it is set.
    return os.environ.get("HF_ENDPOINT", hf.constants.ENDPOINT).rstrip("/")


def api() -> hf.HfApi:
    return hf.HfApi(endpoint=_endpoint())


def worker_environment() -> dict[str, str]:
    return {"HF_ENDPOINT": _endpoint(), "HF_TOKEN": hf.get_token() or ""}


def _refusal(url: str, status: int, headers: Mapping[str, str]) -> Exception:
    repo, code = Place.of(url).repo, headers.get("X-Error-Code")
    if code == "EntryNotFound":
        return FileNotFoundError(errno.ENOENT, "Not found", url)
    if code == "RevisionNotFound":
        return SgtError(f"{repo} has no revision {Place.of(url).revision!r}.")
    if code == "GatedRepo":
        return SgtError(
            f"{repo} is gated. Accept its terms at {_endpoint()}/datasets/{repo}, then {_LOG_IN}."
        )
    if not hf.get_token() and (code == "RepoNotFound" or status == 401):
        return SgtError(
            f"{repo} is private or does not exist, and you are not logged in: {_LOG_IN}."
        )
    if status == 401:
        return SgtError(f"The Hub does not accept your token for {repo}. To renew it, {_LOG_IN}.")
    if code == "RepoNotFound":
        return SgtError(
            f"{repo} does not exist, or is private to others. Check the name, or {_LOG_IN}."
        )
    cause = redact(headers.get("X-Error-Message", "no reason given"))
    return SgtError(f"{url}: the Hub refuses with {status} ({cause}). Check your token's rights.")


@contextmanager
def translating(url: str) -> Iterator[None]:
    try:
        yield
    except (errors.HfHubHTTPError, httpx2.TransportError, RuntimeError) as error:
        cause = error.__cause__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            status, headers = cause.response.status_code, cause.response.headers
            raise web.passing_error(url, status, headers) or _refusal(
                url, status, headers
            ) from None
        raise ConnectionError(f"{url}: {redact(str(error))} ({type(error).__name__})") from None


@retrying
def commit_of(repo_url: str) -> str:
    """The commit that hf://datasets/OWNER/REPO[@REVISION] now names."""
    place = Place.of(repo_url)
    with translating(repo_url):
        return str(api().dataset_info(place.repo, revision=place.revision, expand=["sha"]).sha)


def pinned(url: str) -> str:
    place = Place.of(url)
    return f"hf://datasets/{place.repo}@{commit_of(url)}/{place.path}".rstrip("/")


def _file(url: str, entry: hf.RepoFile) -> File:
    sha256 = entry.lfs.sha256 if entry.lfs else None
    return File(url, entry.size, sha256 or entry.blob_id, sha256)


def stat(url: str) -> File:
    place = Place.of(url)
    with translating(url):
        for entry in (
            api().get_paths_info(paths=[place.path], **place.options) if place.path else ()
        ):
            if isinstance(entry, hf.RepoFile):
                return _file(url, entry)
    raise FileNotFoundError(errno.ENOENT, "Not found", url)


def walk(folder: str) -> Iterator[File]:
    place = Place.of(folder)
    root = folder.removesuffix(f"/{place.path}") if place.path else folder
    with suppress(FileNotFoundError), translating(folder):
        for entry in api().list_repo_tree(path_in_repo=place.path, recursive=True, **place.options):
            if isinstance(entry, hf.RepoFile):
                yield _file(f"{root}/{entry.path}", entry)


match = partial(remote.match, walk=walk, stat=stat)


def _fetch(url: str, offset: int, size: int | None = None) -> Generator[bytes, None, None]:
    place = Place.of(url)
    address = hf.hf_hub_url(filename=place.path, endpoint=_endpoint(), **place.options)
    headers = utils.build_hf_headers() | web.byte_range(offset, size)
    with web.get(address, url, headers, partial(_refusal, url)) as response:
        yield from web.body(response, offset)


def open_file(file: File) -> BinaryIO:
    return remote.open_stream(file, partial(_fetch, file.url))


def read(url: str) -> bytes:
    return b"".join(_fetch(url, 0))


def read_into(url: str, offset: int, buffer: memoryview) -> int:
    return remote.fill(buffer, _fetch(url, offset, len(buffer)))


def commit(
    url: str, operations: Sequence[hf.CommitOperationAdd | hf.CommitOperationDelete]
) -> None:
    """Make one commit in the repo of a URL, and try again only if it did not land."""
    place, is_repeat = Place.of(url), False

    @retrying
    def attempt() -> None:
        nonlocal is_repeat
        with translating(url):
            if not (is_repeat and _has_landed(place, operations)):
                is_repeat = True
                message = f"sgt-ray: {operations[-1].path_in_repo} ({len(operations)} files)"
                api().create_commit(operations=operations, commit_message=message, **place.options)

    attempt()


def _has_landed(
    place: Place, operations: Sequence[hf.CommitOperationAdd | hf.CommitOperationDelete]
) -> bool:
    paths = [operation.path_in_repo for operation in operations]
    entries = api().get_paths_info(paths=paths, **place.options)
    stamps = {e.path: _file("", e).stamp for e in entries if isinstance(e, hf.RepoFile)}
    return all(stamps.get(o.path_in_repo) == getattr(o, "_local_oid", None) for o in operations)


@contextmanager
def create(url: str, staging: str | None, durable: bool) -> Iterator[BinaryIO]:
    """A commit for one small file. Blocks go through `hub_upload`."""
    content = io.BytesIO()
    yield content
    commit(url, [hf.CommitOperationAdd(Place.of(url).path, content.getvalue())])


def remove(urls: Sequence[str]) -> None:
    for first in range(0, len(urls), 100):
        paths = [Place.of(url).path for url in urls[first : first + 100]]
        commit(urls[0], [hf.CommitOperationDelete(path) for path in paths])

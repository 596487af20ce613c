"""Writing a file to S3 as it is made."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sgt_ray.errors import SgtError
from sgt_ray.storage.retry import briefly

_PART_BYTES = 16 << 20
_MAX_PARTS = 10_000


class Upload:
    """One request for a small file, and a multipart upload for a large one.

    Cloudflare R2 needs all parts but the last to be of one size, so it is chosen at the start:
    16 MiB, which holds a file of 167 GB, or more if `size` needs it.
    """

    def __init__(self, url: str, size: int, call: Callable[..., Any]) -> None:
        self._url, self._call = url, call
        self._part_bytes = max(_PART_BYTES, -(-size // _MAX_PARTS))
        self._buffer = bytearray()
        self._id: str | None = None
        self._mark = uuid.uuid4().hex  # Tells our file from an older one at the same URL.
        self._parts: list[dict[str, Any]] = []

    def write(self, content: bytes) -> None:
        self._buffer += memoryview(content)
        while len(self._buffer) > self._part_bytes:  # What stays is never an empty last part.
            self._send_part()

    def _send_part(self) -> None:
        number, body = len(self._parts) + 1, self._buffer[: self._part_bytes]
        if number > _MAX_PARTS:
            raise SgtError(
                f"{self._url} is over {_MAX_PARTS * self._part_bytes:,} bytes, the most that an "
                f"upload of {_MAX_PARTS:,} parts holds here. Write it to a disk and copy it over."
            )
        if self._id is None:
            started = self._call("create_multipart_upload", Metadata={"sgt-upload": self._mark})
            self._id = started["UploadId"]
        sent = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=body)
        self._parts.append({"PartNumber": number, "ETag": sent["ETag"]})
        del self._buffer[: self._part_bytes]

    def complete(self) -> None:
        if self._id is None:
            self._call("put_object", Body=self._buffer)
            return
        self._send_part()
        parts = {"Parts": self._parts}
        try:
            self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload=parts)
        except FileNotFoundError:  # Also what a repeat gets, if only the first answer was lost.
            if self._mark not in self._call("head_object")["Metadata"].values():
                raise

    def abort(self) -> None:
        if self._id:
            with suppress(OSError, SgtError), briefly():
                self._call("abort_multipart_upload", UploadId=self._id)

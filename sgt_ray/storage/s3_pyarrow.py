"""S3 as a pyarrow file system, which is how Ray Train wants it."""

import os
from collections.abc import Mapping
from typing import Any

from pyarrow.fs import S3FileSystem

from sgt_ray.storage import s3


class _FileSystem(S3FileSystem):
    """This file system sends no checksums that a store may refuse, wherever it is unpickled."""

    def __init__(self, options: Mapping[str, str | None]) -> None:
        # pyarrow has no argument for this, but the AWS library inside it reads the variable.
        os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        super().__init__(**options)
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options,)


def file_system(url: str, environment: Mapping[str, str]) -> S3FileSystem:
    setting = environment.get
    return _FileSystem(
        {
            "access_key": setting("AWS_ACCESS_KEY_ID"),
            "secret_key": setting("AWS_SECRET_ACCESS_KEY"),
            "session_token": setting("AWS_SESSION_TOKEN") or None,
            # Unlike boto3, pyarrow does not follow a redirect to the bucket's region.
            "region": s3.region(url) or setting("AWS_DEFAULT_REGION", "us-east-1"),
            "endpoint_override": setting("AWS_ENDPOINT_URL_S3") or setting("AWS_ENDPOINT_URL"),
        }
    )

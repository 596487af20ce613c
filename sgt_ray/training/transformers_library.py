"""Importing and calling the transformers library, which is an extra, and slow to import."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sgt_ray.errors import SgtError, redact
from sgt_ray.training import require


def transformers() -> Any:
    """Import the library, or say which extra to install."""
    require("transformers")
    import transformers

    transformers.utils.logging.disable_progress_bar()
    return transformers


@contextmanager
def explaining_errors(failure: str) -> Iterator[None]:
    """Turn any error into an `SgtError`. transformers raises many kinds for a user's mistake."""
    try:
        yield
    except SgtError:
        raise
    except Exception as error:
        words = " ".join(str(error).split()) or type(error).__name__
        raise SgtError(redact(f"{failure}: {words:.600}")) from None


def pretrained_arguments(name: str) -> dict[str, Any]:
    """Give `from_pretrained`'s arguments for a folder, or a Hub id with an optional `@revision`."""
    repo, _, revision = (name, "", "") if name.startswith("/") else name.partition("@")
    return {
        "pretrained_model_name_or_path": repo,
        "revision": revision or None,
        "trust_remote_code": False,
    }

"""The transformers library, which is an extra, and slow to import."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sgt_ray.errors import SgtError, redact
from sgt_ray.training import require


def transformers() -> Any:
    require("transformers")
    import transformers

    transformers.utils.logging.disable_progress_bar()
    return transformers


@contextmanager
def explaining_errors(failure: str) -> Iterator[None]:
    """It raises errors of many kinds for what is a user's mistake."""
    try:
        yield
    except SgtError:
        raise
    except Exception as error:
        words = " ".join(str(error).split()) or type(error).__name__
        raise SgtError(redact(f"{failure}: {words:.600}")) from None


def pretrained_arguments(name: str) -> dict[str, Any]:
    """What `from_pretrained` takes for a folder, or for a Hub id with an optional `@revision`."""
    repo, _, revision = (name, "", "") if name.startswith("/") else name.partition("@")
    return {
        "pretrained_model_name_or_path": repo,
        "revision": revision or None,
        "trust_remote_code": False,
    }

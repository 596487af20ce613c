"""A tokenizer's name to its definition."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from sgt_ray.errors import SgtError, explaining_os_errors, redact

# Both are supported, because 1.0 is many times faster and transformers requires an earlier one.
IS_VERSION_1 = hasattr(tokenizers, "CompiledTokenizer")
GPT2_NAMES = ("gpt2", "openai-community/gpt2")
_GPT2 = "openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e"
_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer as plain data, which the driver hands to the workers."""

    name: str
    definition: bytes
    """The content of tokenizer.json."""
    eos_id: int
    vocab_size: int

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.definition).hexdigest()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")

    @cached_property
    def special_ids(self) -> dict[str, int]:
        return _special_ids(self.definition)

    @property
    def bos_id(self) -> int:
        usual = self.id_of("<s>", "<bos>", "[BOS]", "[CLS]", "<|begin_of_text|>")
        return self.eos_id if usual is None else usual

    @property
    def pad_id(self) -> int:
        usual = self.id_of("<pad>", "[PAD]")
        return self.eos_id if usual is None else usual

    def id_of(self, *spellings: str) -> int | None:
        """The id of the first of these that is a special token."""
        return next((self.special_ids[s] for s in spellings if s in self.special_ids), None)


def fetch_tokenizer(name: str, eos_token: str | None = None) -> Tokenizer:
    """Load `gpt2`, a Hub id (with an optional `@revision`), a tokenizer.json or its folder."""
    definition = _fetch(name, "tokenizer.json")
    if definition is None:
        raise SgtError(f"tokenizer: there is no tokenizer.json at {name}.")
    try:
        compiled = compiled_from(definition)
    except Exception as error:  # Before 1.0, `tokenizers` raises nothing more specific.
        raise SgtError(f"tokenizer: {name} is not a valid tokenizer.json: {error}") from None
    special = list(_special_ids(definition))
    eos_token = eos_token or _declared_eos(name, special)
    eos_id = compiled.token_to_id(eos_token) if eos_token else None
    if eos_id is None:
        cause = f"has no token {eos_token!r}" if eos_token else "does not name its EOS token"
        raise SgtError(
            f"The tokenizer {name} {cause}. Set `eos_token:` to one of its special tokens: "
            f"{', '.join(special[:12]) or 'it has none, so add one'}."
        )
    return Tokenizer(name, definition, eos_id, max(compiled.get_vocab().values()) + 1)


def compiled_from(definition: bytes) -> Any:
    loaded: Any = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
    if IS_VERSION_1:
        return loaded.compile()
    loaded.encode_special_tokens = True
    return loaded


def _special_ids(definition: bytes) -> dict[str, int]:
    added = json.loads(definition).get("added_tokens", [])
    return {token["content"]: token["id"] for token in added if token["special"]}


def _declared_eos(name: str, special: list[str]) -> str | None:
    if name not in GPT2_NAMES and (config := _fetch(name, "tokenizer_config.json")):
        try:
            declared = json.loads(config).get("eos_token")
        except ValueError as error:
            raise SgtError(f"The tokenizer_config.json of {name} is invalid: {error}") from None
        if declared:
            return declared["content"] if isinstance(declared, dict) else declared
    usual = [token for token in special if token in _USUAL_EOS]
    return usual[0] if len(usual) == 1 else None


def _fetch(name: str, filename: str) -> bytes | None:
    path = Path(name).expanduser()
    if path.is_absolute() or path.suffix == ".json":
        if path.is_dir():
            path /= filename
        elif filename != "tokenizer.json":
            path = path.with_name(filename)
        with explaining_os_errors():
            return path.read_bytes() if path.is_file() else None

    import httpx2
    from huggingface_hub import errors, hf_hub_download

    repo, _, revision = (_GPT2 if name in GPT2_NAMES else name).partition("@")
    try:
        return Path(hf_hub_download(repo, filename, revision=revision or None)).read_bytes()
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError, httpx2.HTTPError) as error:
        raise SgtError(
            f"Cannot fetch {filename} of the tokenizer {name!r} from the Hugging Face Hub. Check "
            "the name and the connection, run `hf auth login` if the repo is private or gated, or "
            f"give the path of a tokenizer.json. ({redact(str(error)).splitlines()[0]})"
        ) from None

"""Fetching a tokenizer, and encoding with the fastest library that supports it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import fastokens
import numpy as np
import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from sgt_ray.errors import SgtError, explaining_os_errors, redact

# Both are supported, because 1.0 is many times faster and transformers requires an earlier one.
_IS_VERSION_1 = hasattr(tokenizers, "CompiledTokenizer")
_GPT2_NAMES = ("gpt2", "openai-community/gpt2")
_GPT2 = "openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e"
_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_TIKTOKEN_MAX_CHARACTERS = 500_000  # It panics on a run of a million spaces.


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
        compiled = _compile(definition)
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


def _compile(definition: bytes) -> Any:
    loaded: Any = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
    if _IS_VERSION_1:
        return loaded.compile()
    loaded.encode_special_tokens = True
    return loaded


def _special_ids(definition: bytes) -> dict[str, int]:
    added = json.loads(definition).get("added_tokens", [])
    return {token["content"]: token["id"] for token in added if token["special"]}


def _declared_eos(name: str, special: list[str]) -> str | None:
    if name not in _GPT2_NAMES and (config := _fetch(name, "tokenizer_config.json")):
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

    repo, _, revision = (_GPT2 if name in _GPT2_NAMES else name).partition("@")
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


class Encoder:
    """Turns text into ids, never truncating, padding, or reading special tokens out of text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._spec = _for_plain_text(json.loads(tokenizer.definition), tokenizer.eos_id)

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All the texts' ids in one array, and the `len(texts) + 1` offsets that divide it."""
        try:
            return self._encode(list(texts))
        except (UnicodeEncodeError, TypeError):
            return self._encode([_mend_surrogates(text) for text in texts])

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def ids(self, text: str) -> list[int]:
        return self.encode([text])[0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self._decoder.decode(ids, skip_special_tokens=False)

    def reference(self, text: str) -> list[int]:
        """The ids that the reference library gives: tiktoken for GPT-2, otherwise `tokenizers`."""
        if self.tokenizer.name in _GPT2_NAMES and len(text) <= _TIKTOKEN_MAX_CHARACTERS:
            return self._tiktoken.encode_ordinary(text)
        return self._general_encode([_mend_surrogates(text)])[0].ids

    def _encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self._fast:
            ids, offsets = self._fast.encode_batch_flat(texts, split_special_tokens=True)
            return np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")
        arrays = [np.array(encoding.ids, "<u4") for encoding in self._general_encode(texts)]
        return np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    def _general_encode(self, texts: list[str]) -> list[Any]:
        as_text = {"encode_special_tokens": True} if _IS_VERSION_1 else {}
        return self._general.encode_batch(texts, add_special_tokens=False, **as_text)

    @cached_property
    def _fast(self) -> fastokens.Tokenizer | None:
        try:
            return fastokens.Tokenizer.from_json_str(json.dumps(self._spec))
        except ValueError:
            return None

    @cached_property
    def _general(self) -> Any:
        return _compile(json.dumps(self._spec).encode())

    @cached_property
    def _decoder(self) -> Any:
        return _compile(self.tokenizer.definition)

    @cached_property
    def _tiktoken(self) -> tiktoken.Encoding:
        # GPT-2 spells the bytes that are not visible characters as U+0100 and upward.
        hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
        to_bytes = dict(enumerate(hidden, 256))
        ranks = {
            token.translate(to_bytes).encode("latin-1"): rank
            for token, rank in self._spec["model"]["vocab"].items()
            if token != "<|endoftext|>"
        }
        return tiktoken.Encoding(
            "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={}
        )


def _mend_surrogates(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _for_plain_text(spec: dict[str, Any], eos_id: int) -> dict[str, Any]:
    """Edit a tokenizer.json so that it encodes any text whole, alike each time, and as text."""
    spec.update(truncation=None, padding=None, post_processor=None)
    model = spec["model"]
    added = spec.get("added_tokens", [])
    for token in added:
        token["special"] |= token["id"] == eos_id
    if "merges" in model:
        model["dropout"] = None
        return spec
    # Unigram and WordPiece keep special tokens in the model's own vocabulary, where a literal
    # "</s>" would find them. They keep their ids under a spelling that starts with a noncharacter.
    spelling = {}
    for token in added:
        if token["special"] and token["content"] != model.get("unk_token"):
            hidden = f"\U0010ffff{token['content']}"
            spelling[token["content"]] = token["content"] = hidden
    if isinstance(model["vocab"], dict):
        model["vocab"] = {spelling.get(piece, piece): id for piece, id in model["vocab"].items()}
    else:
        model["vocab"] = [[spelling.get(piece, piece), score] for piece, score in model["vocab"]]
    return spec

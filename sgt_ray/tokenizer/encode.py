"""Text to ids, with the fastest library that supports the tokenizer."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import fastokens
import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from sgt_ray.tokenizer.load import GPT2_NAMES, IS_VERSION_1, Tokenizer, compiled_from

_TIKTOKEN_MAX_CHARACTERS = 500_000  # It panics on a run of a million spaces.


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
        if self.tokenizer.name in GPT2_NAMES and len(text) <= _TIKTOKEN_MAX_CHARACTERS:
            return self._tiktoken.encode_ordinary(text)
        return self._general_encode([_mend_surrogates(text)])[0].ids

    def _encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self._fast:
            ids, offsets = self._fast.encode_batch_flat(texts, split_special_tokens=True)
            return np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")
        arrays = [np.array(encoding.ids, "<u4") for encoding in self._general_encode(texts)]
        return np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    def _general_encode(self, texts: list[str]) -> list[Any]:
        as_text = {"encode_special_tokens": True} if IS_VERSION_1 else {}
        return self._general.encode_batch(texts, add_special_tokens=False, **as_text)

    @cached_property
    def _fast(self) -> fastokens.Tokenizer | None:
        try:
            return fastokens.Tokenizer.from_json_str(json.dumps(self._spec))
        except ValueError:
            return None

    @cached_property
    def _general(self) -> Any:
        return compiled_from(json.dumps(self._spec).encode())

    @cached_property
    def _decoder(self) -> Any:
        return compiled_from(self.tokenizer.definition)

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

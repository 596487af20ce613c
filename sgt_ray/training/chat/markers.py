"""Telling the framing tokens that a template writes from those that a user's text spells."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import tokenizers

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Encoder, Tokenizer
from sgt_ray.tokenizer.encode import mend_surrogates

_SURROGATE = re.compile("[\ud800-\udfff]")


class Markers:
    """A user's text is disguised before it goes into the template, and encoded as text afterwards.

    A disguise replaces a framing token's first character with a lone surrogate, which sound text
    never holds. So every character keeps its place.
    """

    def __init__(self, tokenizer: Tokenizer, backend: Any, framing: Mapping[str, int]) -> None:
        """`backend` is the `tokenizers.Tokenizer` that transformers encodes with."""
        self._tokenizer, self._whole = tokenizer, backend
        added = backend.get_added_tokens_decoder()
        self._special = {id: token for id, token in added.items() if token.content in framing}
        spellings = sorted(framing, key=len, reverse=True)
        self._starts = re.compile(
            "|".join(f"{re.escape(s[0])}(?={re.escape(s[1:])})" for s in spellings) or "(?!)"
        )
        firsts = sorted({spelling[0] for spelling in spellings})
        self._disguises = {first: chr(0xD800 + n) for n, first in enumerate(firsts)}
        self._stand_ins = {first: chr(0x10FFFF - n) for n, first in enumerate(firsts)}
        self._restoring = {ord(disguise): first for first, disguise in self._disguises.items()}

    def disguised(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.disguised(key): self.disguised(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.disguised, value))
        if not isinstance(value, str):
            return value
        return self._starts.sub(lambda first: self._disguises[first[0]], mend_surrogates(value))

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and each one's stretch of characters."""
        masked, disguises = _SURROGATE.subn("\ufffd", text)
        encoding = self._whole.encode(masked, add_special_tokens=False)
        if not disguises:
            return encoding.ids, encoding.offsets
        characters, placed = list(text.translate(self._restoring)), 0
        for id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if (
                id in self._special
                and (at := text.find(self._special[id].content, start, stop)) >= 0
            ):
                characters[at], placed = self._stand_ins[text[at]], placed + 1
        plain, real_ids = self._plain
        encoding = plain.encode("".join(characters), add_special_tokens=False)
        if sum(id in real_ids for id in encoding.ids) > placed:
            raise SgtError("it holds both a special token and a noncharacter such as U+10FFFF")
        return [real_ids.get(id, id) for id in encoding.ids], encoding.offsets

    @cached_property
    def _plain(self) -> tuple[Any, dict[Any, int]]:
        """A tokenizer that knows only stand-ins for the framing tokens, and whose id each is."""
        spec = json.loads(self._whole.to_str())
        for token in spec["added_tokens"]:
            token["special"] = token["id"] in self._special
        spec = Encoder(replace(self._tokenizer, definition=json.dumps(spec).encode())).spec
        plain = tokenizers.Tokenizer.from_str(json.dumps(spec))
        plain.encode_special_tokens = True
        stand_ins = {
            id: tokenizers.AddedToken(
                self._stand_ins[token.content[0]] + token.content[1:],
                **{flag: getattr(token, flag) for flag in ("lstrip", "rstrip", "normalized")},
            )
            for id, token in self._special.items()
        }
        plain.add_tokens(list(stand_ins.values()))
        return plain, {plain.token_to_id(token.content): id for id, token in stand_ins.items()}

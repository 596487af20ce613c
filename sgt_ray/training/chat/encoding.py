"""A conversation to the ids that its chat template gives, and which of them the assistant wrote."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

import jinja2
import numpy as np

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.chat.conversations import Conversation, Message
from sgt_ray.training.chat.markers import Markers
from sgt_ray.training.library import explaining
from sgt_ray.training.tokenizing import to_transformers

_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBE = "probe\U0010fffdanswer"
_QUESTION, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": _PROBE}


class Chat:
    """The whole conversation is encoded at once, as `apply_chat_template` does it.

    Few templates mark the assistant's turns, so they are found by rendering variations.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._theirs = to_transformers(tokenizer)
        self._markers = Markers(tokenizer, self._theirs.backend_tokenizer)
        self._template = tokenizer.config["chat_template"]
        if today := tokenizer.config.get("today"):
            written = date.fromisoformat(today).strftime
            self._template = _NOW.sub(lambda call: repr(written(call[2])), self._template)

        _, is_written, after = self._render([_QUESTION, _ANSWER], {}).partition(_PROBE)
        if not is_written:
            raise SgtError("the chat template does not write the `content` of an assistant's turn")
        special = self._markers.pattern.search(after)
        self.ending = after[: special.end()] if special else after.rstrip()
        """What closes an assistant's turn, up to and with its end token."""
        self._trail = after.removeprefix(self.ending)
        ids = self._markers.encode(f"a{self.ending}")[0]
        self.end_id = ids[-1] if special and ids[-1] == self._markers.ids[special[0]] else None
        """None if only ordinary text ends a turn."""
        opened = self._render([_QUESTION], {}, add_generation_prompt=True)
        self._opens_turns = opened != self._render([_QUESTION], {})
        self._tried = {"assistant"}

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which belong to an assistant's turn that says anything."""
        messages, options = self._markers.disguised([conversation.messages, conversation.options])
        if not messages:
            return np.empty(0, np.int32), np.empty(0, bool)
        text = self._render(messages, options)
        ids, offsets = self._markers.encode(text)
        starts, stops = np.array(offsets, int).reshape(-1, 2).T
        is_target = np.zeros(len(ids), bool)
        for number, message in enumerate(messages):
            says_anything = message["content"].strip() or message.get("tool_calls")
            if message["role"] == "assistant" and says_anything and message.get("weight") != 0:
                start, stop = self._turn(text, messages, options, number)
                is_target |= (start < stops) & (starts < stop)
        return np.array(ids, np.int32), is_target

    def left_out(self, conversation: Conversation) -> Iterator[str]:
        """Which of its roles, `tools` and `tool_calls` make no difference to the text.

        Each is tried only on the first conversation that has it.
        """
        messages, options = conversation.messages, conversation.options
        for name in sorted(conversation.parts() - self._tried):
            self._tried.add(name)
            other = conversation.without(name)
            with suppress(SgtError):  # A template that misses something does read it.
                if self._render(other.messages, other.options) == self._render(messages, options):
                    yield name

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids after which the assistant answers."""
        return self._markers.encode(self._prompt(self._markers.disguised(messages), {}))[0]

    def _prompt(self, messages: list[Message], options: dict[str, Any]) -> str:
        if self._opens_turns and messages:
            return self._render(messages, options, add_generation_prompt=True)
        # A space belongs to the token that follows it.
        return self._render([*messages, _ANSWER], options).partition(_PROBE)[0].rstrip(" ")

    def _turn(
        self, text: str, messages: list[Message], options: dict[str, Any], number: int
    ) -> tuple[int, int]:
        """Where in the text an assistant's turn starts and stops."""
        before, after = messages[:number], messages[number + 1 :]
        prompt = self._prompt(before, options)
        so_far = self._render(messages[: number + 1], options) if after else text
        so_far = so_far.removesuffix(self._trail)
        if text.startswith(so_far) and so_far.startswith(prompt):
            return len(prompt), len(so_far)

        # The template writes a turn in another way once more follow, as when it drops reasoning.
        head, _, tail = self._render([*before, _ANSWER, *after], options).partition(_PROBE)
        start = len(head.rstrip(" ")) if text.startswith(head) else _shared(head, text)
        start = min(start, len(prompt)) if text.startswith(prompt) else start
        closing = re.match(rf"\s*({self._markers.pattern.pattern})", tail)
        rest = tail[closing.end() if closing else _shared(tail, self.ending) :]
        if not text.endswith(rest):
            raise SgtError(f"cannot tell where the chat template ends message {number + 1}")
        return start, len(text) - len(rest)

    def _render(self, messages: list[Message], options: dict[str, Any], **more: Any) -> str:
        given = options | {"add_generation_prompt": False, "tokenize": False} | more
        given["chat_template"] = self._template
        with explaining("the chat template fails"):
            try:
                return self._theirs.apply_chat_template(messages, **given)
            except jinja2.TemplateSyntaxError as error:
                raise SgtError(f"line {error.lineno} is no valid Jinja: {error.message}") from None


def _shared(one: str, other: str) -> int:
    """How many characters both start with."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))

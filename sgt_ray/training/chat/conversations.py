"""A row to a conversation, from the layouts that chat data comes in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sgt_ray.training.data.rows import Row

Message = dict[str, Any]

_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant")
_ROLES |= {"human": "user", "observation": "tool", "function_response": "tool"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)
    """What else the template is given, such as `tools`."""

    @classmethod
    def of(cls, row: Row, messages: list[Message]) -> "Conversation":
        """With what the row's other columns add."""
        system, roles = row.fields.get("system"), [message["role"] for message in messages]
        if system and isinstance(system, str) and "system" not in roles:
            messages = [{"role": "system", "content": system}, *messages]
        options = dict(_nested(row, "chat_template_kwargs", dict))
        if tools := _nested(row, "tools", list):
            options["tools"] = tools
        return cls(messages, options)

    def parts(self) -> set[str]:
        """The roles that say anything, and `tools` and `tool_calls` if it has them."""
        roles = {message["role"] for message in self.messages if message["content"].strip()}
        calls = {"tool_calls" for message in self.messages if message.get("tool_calls")}
        return roles | calls | (self.options.keys() & {"tools"})

    def without(self, part: str) -> "Conversation":
        """A role keeps its messages, and loses their content."""
        messages = [
            _omitting(message, part) | ({"content": ""} if message["role"] == part else {})
            for message in self.messages
        ]
        return Conversation(messages, _omitting(self.options, part))


def _omitting(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def messages_in(row: Row) -> list[Message] | None:
    """None for a row that holds no list of messages."""
    for name in _COLUMNS:
        if row.fields.get(name) is not None:
            return _messages(row, name)
    if not any(_is_conversational(row.fields.get(name)) for name in ("prompt", "completion")):
        return None
    if "completion" not in row.fields:
        raise row.lacks("a `completion` to follow the messages in `prompt`")
    sides = {"prompt": "user", "completion": "assistant"}
    asked, answered = (
        [{"role": role, "content": text}]
        if isinstance(text := row.fields.get(name), str) and not _is_conversational(text)
        else _messages(row, name)
        for name, role in sides.items()
    )
    if asked and answered and asked[-1]["role"] == answered[0]["role"] == "assistant":
        answered[0]["content"] = asked.pop()["content"] + answered[0]["content"]  # Begun for it.
    return asked + answered


def _is_conversational(value: object) -> bool:
    if isinstance(value, str):  # As a CSV cell holds it.
        return value.replace(" ", "").startswith(('[{"role"', '[{"content"'))
    return isinstance(value, list) and any(isinstance(item, Mapping) for item in value)


def _nested(row: Row, name: str, kind: type) -> Any:
    """A column's list or object, which a table may hold as JSON text."""
    value = row.fields.get(name) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise row.error(f"`{name}` holds invalid JSON ({error})") from None
    if not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise row.error(f"`{name}` must be {wanted}, not {value!r:.60}")
    return value


def _messages(row: Row, name: str) -> list[Message]:
    return [_message(row, name, given) for given in _nested(row, name, list)]


def _message(row: Row, name: str, given: Any) -> Message:
    is_mapping = isinstance(given, Mapping)
    has_words = is_mapping and given.keys() & {"content", "value", "tool_calls"}
    if not has_words or not (given.get("role") or given.get("from")):
        raise row.error(
            f'`{name}` must be a list of {{"role": ..., "content": ...}}, or of '
            f'{{"from": ..., "value": ...}}, and it holds {given!r:.60}'
        )
    # Parquet gives every message all the keys that any has.
    message = {key: value for key, value in given.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from")).strip().lower()
    if speaker not in _ROLES:
        raise row.error(f"the role {speaker!r} is none of system, user, tool and assistant")
    content = message.pop("content") if "content" in message else message.pop("value", "")
    return {"role": _ROLES[speaker], "content": _text(row, content), **message}


def _text(row: Row, content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise row.error(f"a message must hold only text, not {content!r:.60}")

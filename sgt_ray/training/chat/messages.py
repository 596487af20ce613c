"""A column's list of messages, from the ways in which chat data writes them."""

import re
from collections.abc import Mapping
from typing import Any

from sgt_ray.sources.tables import Row, parse_nested

Message = dict[str, Any]
"""It has a `role` and a `content`. With `weight: 0`, an assistant's is read but not taught."""

REASONING = ("reasoning_content", "thinking", "reasoning")
"""Templates look for a message's reasoning under any of these."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant")
_ROLES |= {"human": "user", "observation": "tool", "function_response": "tool", "function": "tool"}
_WHETHER_TAUGHT = ("weight", "train", "training", "loss", "loss_mask")
_WRITTEN_OUT = re.compile(r"""(?s)\s*(\[\s*)?\{.*?["'](role|from)["']\s*:\s*["'](?P<role>\w+)""")


def is_conversational(value: object) -> bool:
    """Whether it holds messages, and not a text. A table has them written out."""
    if not isinstance(value, str):
        return any(
            isinstance(one, Mapping) for one in (value if isinstance(value, list) else [value])
        )
    written = _WRITTEN_OUT.match(value)
    if not (written and written["role"].lower() in _ROLES):
        return False
    # An answer may be JSON of another kind. What cannot be parsed is a damaged list of messages.
    parsed = parse_nested(value)
    return parsed is None or all(map(_is_message, parsed if isinstance(parsed, list) else [parsed]))


def _is_message(given: object) -> bool:
    if not isinstance(given, Mapping):
        return False
    has_words = given.keys() & {"content", "value", "tool_calls", "function_call", *REASONING}
    return bool(has_words and (given.get("role") or given.get("from")))


def messages_in(row: Row, name: str) -> list[Message]:
    given = row.nested(name)
    return [_message(row, name, one) for one in (given if isinstance(given, list) else [given])]


def _message(row: Row, name: str, given: Any) -> Message:
    if not _is_message(given):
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
    if call := message.pop("function_call", None):  # OpenAI's older form.
        message.setdefault("tool_calls", [{"type": "function", "function": call}])
    if calls := message.pop("tool_calls", None):
        calls = Row(row.place, {"tool_calls": calls}).nested("tool_calls")
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    weights = [is_taught(row, key, message.pop(key)) for key in _WHETHER_TAUGHT if key in message]
    message |= {} if all(weights) else {"weight": 0}
    return {"role": _ROLES[speaker], "content": _text(row, content), **message}


def is_taught(row: Row, name: str, value: object) -> bool:
    written = str(value).strip().lower().removesuffix(".0")
    if written not in ("0", "1", "false", "true"):
        raise row.error(
            f"`{name}` must be 0 or 1, as all answers weigh the same, not {value!r:.60}"
        )
    return written in ("1", "true")


def _text(row: Row, content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise row.error(f"a message must hold only text, not {content!r:.60}")

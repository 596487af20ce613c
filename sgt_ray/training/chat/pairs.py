"""A row to prompts and answers, or to a conversation, by the names of its columns."""

from collections.abc import Iterator
from typing import Any

from sgt_ray.training.chat.conversations import Conversation, Message, messages_in
from sgt_ray.training.data.rows import Row, column

_ANSWERS = ("answer", "completion", "response")
_EXPECTED = (
    "prompt with answer, completion or response; instruction (and input) with output; messages; "
    "conversations; or the columns that prompt_field and answer_field name"
)

_Side = str | list[int]


def turns_in(
    row: Row, prompt_field: str | None, answer_field: str | None
) -> list[tuple[_Side, _Side]]:
    fields = row.fields
    has_pair = any(isinstance(fields.get(name), str) for name in ("prompt", "instruction"))
    is_pair = prompt_field or answer_field or (has_pair and fields.get("messages") is None)
    if not is_pair and (messages := messages_in(row)) is not None:
        return list(_answers(messages))
    return [_pair(row, prompt_field, answer_field)]


def conversation_in(row: Row, prompt_field: str | None, answer_field: str | None) -> Conversation:
    messages = None if prompt_field or answer_field else messages_in(row)
    if messages is None:
        said = zip(("user", "assistant"), _pair(row, prompt_field, answer_field), strict=True)
        messages = [{"role": role, "content": text} for role, text in said]
        if not all(isinstance(message["content"], str) for message in messages):
            raise row.error("a chat template needs text, and not ids")
    return Conversation.of(row, messages)


def _pair(row: Row, prompt_field: str | None, answer_field: str | None) -> tuple[_Side, _Side]:
    fields = row.fields
    is_instruction = "instruction" in fields and "prompt" not in fields
    usual = ("output", "response") if is_instruction else _ANSWERS
    asks = column(prompt_field or ("instruction" if is_instruction else "prompt"))
    answers = column(answer_field or next((name for name in usual if name in fields), usual[0]))
    if asks not in fields or answers not in fields:
        raise row.lacks(f"{asks!r} and {answers!r}" if prompt_field or answer_field else _EXPECTED)
    prompt = _side(row, asks, fields[asks])
    if is_instruction and not prompt_field:
        # Dolly calls the input "context".
        given = _side(row, "input", fields.get("input") or fields.get("context"))
        prompt = f"{prompt}\n\n{given}" if given else prompt
    return prompt, _side(row, answers, fields[answers])


def _side(row: Row, name: str, value: Any) -> _Side:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(type(token) is int for token in value):
        return value
    raise row.error(f"{name!r} must be text, not {value!r:.60}")


def _answers(messages: list[Message]) -> Iterator[tuple[str, str]]:
    """Each assistant turn, with what was said since the one before as its prompt."""
    said: list[str] = []
    for message in messages:
        if message["role"] != "assistant":
            said.append(message["content"])
        elif message["content"]:
            yield "\n\n".join(said), message["content"]
            said = []

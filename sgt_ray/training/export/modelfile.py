"""The Modelfile with which Ollama takes a GGUF file.

Ollama's templates are in Go's language, and not in Jinja. So a chat template is run on made-up
conversations, and what it writes between the messages goes into a template that does the same.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from sgt_ray.errors import SgtError
from sgt_ray.training.chat.rendering import Renderer

_LONGEST_CONTEXT = 32_768
"""Ollama takes the memory for `num_ctx` at once, and a laptop has little."""
_START = _END = ""
_EXCHANGE = ["user", "assistant"]
_MARK = re.compile(r"qzq\dqzq")

Joints = dict[tuple[str, str], str]
"""What stands between two messages, by their roles."""


def modelfile(tokenizer: Any, first: str, stops: Sequence[str], context: int) -> str:
    """Give the Modelfile for a transformers `tokenizer`.

    Ollama puts `first` before every prompt.
    """
    template = (
        _go_template(_joints(tokenizer, first)) if tokenizer.chat_template else "{{ .Prompt }}"
    )
    lines = ["FROM model.gguf", f'TEMPLATE """{template}"""']
    lines.append(f"PARAMETER num_ctx {min(context, _LONGEST_CONTEXT)}")
    # A Modelfile has no escapes. The GGUF file has the ids of these tokens anyway.
    lines += [f'PARAMETER stop "{one}"' for one in stops if one.isprintable() and '"' not in one]
    return "\n".join(lines) + "\n"


def _joints(tokenizer: Any, first: str) -> Joints:
    """Find what the chat template writes between messages, by running it on made-up ones."""
    renderer = Renderer(tokenizer, tokenizer.get_chat_template(), None)
    joints: Joints = {}

    def learn(roles: list[str]) -> bool:
        messages = [{"role": role, "content": f"qzq{n}qzq"} for n, role in enumerate(roles)]
        text = renderer.render(messages, {}, asks=True).removeprefix(first)
        if _MARK.findall(text) != [one["content"] for one in messages]:
            return False
        found = zip(pairwise([_START, *roles, _END]), _MARK.split(text), strict=True)
        return all(joints.setdefault(between, joint) == joint for between, joint in found)

    if not (learn(["user"]) and learn([*_EXCHANGE * 2, "user"])):
        raise SgtError("its chat template does more than put fixed text between the messages")
    with suppress(SgtError):  # Some have no place for a system prompt. It then opens the question.
        learn(["system", "user"])
    return {(_START, "system"): joints[_START, "user"], ("system", "user"): "\n\n"} | joints


def _go_template(joints: Joints) -> str:
    def text(before: str, role: str) -> str:
        return f"{{{{ {json.dumps(joints[before, role], ensure_ascii=False)} }}}}"

    return "\n".join(
        [
            '{{- $before := "start" }}',
            "{{- range .Messages }}",
            f'{{{{- if and (eq $before "start") (eq .Role "system") }}}}{text(_START, "system")}',
            f'{{{{- else if eq $before "start" }}}}{text(_START, "user")}',
            f'{{{{- else if eq .Role "assistant" }}}}{text("user", "assistant")}',
            f'{{{{- else if eq $before "system" }}}}{text("system", "user")}',
            f"{{{{- else }}}}{text('assistant', 'user')}",
            "{{- end }}{{ .Content }}{{ $before = .Role }}",
            "{{- end }}",
            f'{{{{- if ne $before "assistant" }}}}{text("user", _END)}{{{{ end }}}}',
        ]
    )

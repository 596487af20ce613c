"""Prompts and answers for supervised fine-tuning."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Encoder, Tokenizer, fetch_tokenizer
from sgt_ray.training.data.prompts import Template, share_room
from sgt_ray.training.data.rows import Row, Rows, column, read_rows

_ANSWERS = ("answer", "completion", "response")
_EXPECTED = (
    "prompt with answer, completion or response; instruction (and input) with output; messages; "
    "or the columns that prompt_field and answer_field name"
)

_Side = str | list[int]


@dataclass
class Counts:
    rows: int = 0
    cut: int = 0
    dropped: int = 0
    """Rows without a target."""

    def __str__(self) -> str:
        return (
            f"{self.rows:,} rows: {self.cut:,} cut to fit, "
            f"{self.dropped:,} dropped for having no answer"
        )


class SFTDataset(Dataset):
    """Items are `(X, Y, loss_mask)`, each `max_length - 1` long.

    A row becomes prompt + BOS + answer + EOS + padding. X is that without its last token, and Y
    without its first. `loss_mask` is 1 where Y is an answer token or the closing EOS. A
    `template` such as "<USER>{prompt}<ASSISTANT>" takes the place of BOS. A prompt or an answer
    may be a list of ids instead of text.
    """

    def __init__(
        self,
        path_or_rows: Rows,
        tokenizer: str | os.PathLike[str] | Tokenizer = "gpt2",
        max_length: int = 256,
        *,
        template: str | None = None,
        prompt_field: str | None = None,
        answer_field: str | None = None,
        prompt_max_len: int | None = None,
        answer_max_len: int | None = None,
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int | None = None,
        encoding: str = "utf-8",
        quiet: bool = False,
    ) -> None:
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = fetch_tokenizer(os.fspath(tokenizer))
        encoder = Encoder(tokenizer)
        self.max_length = max_length
        self.eos_id = tokenizer.eos_id if eos_id is None else eos_id
        self.pad_id = tokenizer.pad_id if pad_id is None else pad_id
        self._template = Template(encoder, template, bos_id)
        self._caps = prompt_max_len, answer_max_len
        if max_length < len(self._template) + 2:
            raise SgtError(
                f"max_length is {max_length}, but the template alone takes {len(self._template)}."
            )

        self.counts = Counts()
        self.examples: list[tuple[np.ndarray, np.ndarray]] = []
        """Each row's ids without padding, and which of them are targets."""
        for row in read_rows(path_or_rows, encoding):
            turns = [
                [encoder.ids(side) if isinstance(side, str) else side for side in turn]
                for turn in _turns(row, prompt_field, answer_field)
            ]
            for side in (side for turn in turns for side in turn if side):
                if min(side) < 0 or max(side) >= tokenizer.vocab_size:
                    raise row.error(
                        f"it has ids outside the vocabulary of {tokenizer.vocab_size:,}"
                    )
            self._add([turn for turn in turns if turn[1]])
        if not self.examples:
            where = path_or_rows if isinstance(path_or_rows, str | os.PathLike) else "The data"
            raise SgtError(f"{where} has no row with an answer ({self.counts}).")
        if (self.counts.cut or self.counts.dropped) and not quiet:
            logging.getLogger(__name__).warning("SFTDataset: %s", self.counts)

    def _add(self, turns: list[list[list[int]]]) -> None:
        ids: list[int] = []
        is_target: list[bool] = []
        is_cut = False
        for prompt, answer in turns:
            room = self.max_length - len(ids) - len(self._template)
            if room < 2:
                is_cut = True
                break
            # EOS counts as the answer's last token, so a cut answer loses it first.
            is_capped = len(answer) > (self._caps[1] or len(answer))
            ending = answer[: self._caps[1]] if is_capped else [*answer, self.eos_id]
            asked, answered = share_room(len(prompt[: self._caps[0]]), len(ending), room)
            context = self._template.around(prompt[:asked])
            ids += context + ending[:answered]
            is_target += [False] * len(context) + [True] * answered
            is_cut |= asked < len(prompt) or answered <= len(answer)
            if answered <= len(answer):
                break
        self.counts.rows += 1
        if any(is_target[1:]):
            self.counts.cut += is_cut
            self.examples.append((np.array(ids, np.int32), np.array(is_target)))
        else:
            self.counts.dropped += 1

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        ids, is_target = self.examples[index]
        row, mask = np.full(self.max_length, self.pad_id), np.zeros(self.max_length, np.int64)
        row[: len(ids)], mask[: len(ids)] = ids, is_target
        return torch.tensor(row[:-1]), torch.tensor(row[1:]), torch.tensor(mask[1:])


def _turns(
    row: Row, prompt_field: str | None, answer_field: str | None
) -> list[tuple[_Side, _Side]]:
    fields = row.fields
    if not (prompt_field or answer_field) and fields.get("messages") is not None:
        return list(_chat(row))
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
    return [(prompt, _side(row, answers, fields[answers]))]


def _side(row: Row, name: str, value: Any) -> _Side:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(type(token) is int for token in value):
        return value
    raise row.error(f"{name!r} must be text, not {value!r:.60}")


def _chat(row: Row) -> Iterator[tuple[str, str]]:
    """Each assistant turn, with what was said since the one before as its prompt."""
    messages = row.fields["messages"]
    said: list[str] = []
    try:
        for message in json.loads(messages) if isinstance(messages, str) else messages:
            role, content = message["role"], "" + (message["content"] or "")
            if role == "assistant" and content:
                yield "\n\n".join(said), content
                said = []
            elif role in ("system", "user", "tool"):
                said.append(content)
            elif role != "assistant":
                raise row.error(f"the role {role!r} is none of system, user, tool and assistant")
    except (ValueError, TypeError, KeyError):
        raise row.error('`messages` must be a list of {"role": ..., "content": text}') from None

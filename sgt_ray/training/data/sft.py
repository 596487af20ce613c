"""Prompts and answers, or conversations, for supervised fine-tuning."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from sgt_ray.config import tokenizer_at
from sgt_ray.errors import SgtError, without_secrets
from sgt_ray.tokenizer import Encoder, Tokenizer, fetch_tokenizer
from sgt_ray.training import tokenizing
from sgt_ray.training.chat.chat_template import with_template
from sgt_ray.training.chat.encoding import Chat
from sgt_ray.training.chat.pairs import conversation_in, turns_in
from sgt_ray.training.chat.prompts import Template, share_room
from sgt_ray.training.data.rows import Row, Rows, read_rows

_NO_CALLS = (
    "the chat template does not write `tool_calls`, so the model would learn to make none. Use a "
    "template that does, or put each call in its message's `content`"
)


@dataclass
class Counts:
    rows: int = 0
    cut: int = 0
    dropped: int = 0
    """Rows without a target."""
    out_of_reach: int = 0
    """Those among them whose first answer starts past the end."""

    def __str__(self) -> str:
        late = f" ({self.out_of_reach:,} because it starts too late to fit)"
        return (
            f"{self.rows:,} rows: {self.cut:,} cut to fit, "
            f"{self.dropped:,} dropped for having no answer{late * bool(self.out_of_reach)}"
        )


class SFTDataset(Dataset):
    """Items are `(X, Y, loss_mask)`, each `max_length - 1` long.

    A row becomes prompt + BOS + answer + EOS + padding. X is that without its last token, and Y
    without its first. `loss_mask` is 1 where Y is an answer token or the closing EOS. A
    `template` such as "<USER>{prompt}<ASSISTANT>" takes the place of BOS. A prompt or an answer
    may be a list of ids instead of text.

    With `chat_template` (auto, chatml or a .jinja file), a row becomes the ids of transformers'
    `apply_chat_template`, and `loss_mask` is 1 in each assistant's turn, up to its end token.
    """

    def __init__(
        self,
        path_or_rows: Rows,
        tokenizer: str | os.PathLike[str] | Tokenizer | Any = "gpt2",
        max_length: int = 256,
        *,
        chat_template: str | os.PathLike[str] | None = None,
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
        tokenizer = _loaded(tokenizer, is_for_chat=bool(chat_template))
        self.max_length = max_length
        self.eos_id = tokenizer.eos_id if eos_id is None else eos_id
        self.pad_id = tokenizer.pad_id if pad_id is None else pad_id
        self._fields, self._caps = (prompt_field, answer_field), (prompt_max_len, answer_max_len)
        self.counts = Counts()
        self.examples: list[tuple[np.ndarray, np.ndarray]] = []
        """Each row's ids without padding, and which of them are targets."""
        self.warnings: list[str] = []
        rows = read_rows(path_or_rows, encoding)
        if not chat_template:
            self._read_pairs(rows, Encoder(tokenizer), template, bos_id)
        elif any(option is not None for option in (template, bos_id, eos_id, *self._caps)):
            raise SgtError("`chat_template` goes with no `template`, caps, `bos_id` or `eos_id`.")
        else:
            self._read_chats(rows, with_template(tokenizer, os.fspath(chat_template)))
        if not self.examples:
            where = path_or_rows if isinstance(path_or_rows, str | os.PathLike) else "The data"
            raise SgtError(
                f"{without_secrets(str(where))} has no row with an answer ({self.counts})."
            )
        is_whole = not (self.counts.cut or self.counts.dropped)
        for text in [] if quiet else self.warnings + [str(self.counts)] * (not is_whole):
            logging.getLogger(__name__).warning("SFTDataset: %s", text)

    def _read_chats(self, rows: Iterable[Row], tokenizer: Tokenizer) -> None:
        try:
            chat = Chat(tokenizer)
        except SgtError as error:
            raise SgtError(f"chat_template: {error}") from None
        if not chat.ending:
            self.warnings.append(
                "The chat template writes nothing after an assistant's turn, so the model will not "
                "learn to stop. End each with {{ eos_token }}."
            )
        elif chat.end_id is None:
            self.warnings.append(
                f"The chat template ends a turn with {chat.ending!r}, which is no special token "
                "here. Other programs will not know where an answer stops."
            )
        for row in rows:
            conversation = conversation_in(row, *self._fields)
            try:
                ids, is_target = chat.encode(conversation)
            except SgtError as error:
                raise row.error(str(error).rstrip(".")) from None
            for part in chat.left_out(conversation):
                if part == "tool_calls":
                    raise row.error(_NO_CALLS)
                self.warnings.append(
                    f"The chat template leaves out `{part}`, as in {row.place}. The model will "
                    "not see that."
                )
            kept = is_target[: self.max_length]
            self.counts.out_of_reach += bool(is_target.any() and not kept.any())
            self._keep(ids[: self.max_length], kept, len(ids) > self.max_length)

    def _read_pairs(
        self, rows: Iterable[Row], encoder: Encoder, template: str | None, bos_id: int | None
    ) -> None:
        self._template, size = Template(encoder, template, bos_id), encoder.tokenizer.vocab_size
        if self.max_length < len(self._template) + 2:
            raise SgtError(
                f"max_length is {self.max_length}, but the template alone takes "
                f"{len(self._template)}."
            )
        for row in rows:
            turns = [
                [encoder.ids(side) if isinstance(side, str) else side for side in turn]
                for turn in turns_in(row, *self._fields)
            ]
            for side in (side for turn in turns for side in turn if side):
                if min(side) < 0 or max(side) >= size:
                    raise row.error(f"it has ids outside the vocabulary of {size:,}")
            self._add([turn for turn in turns if turn[1]])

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
        self._keep(np.array(ids, np.int32), np.array(is_target), is_cut)

    def _keep(self, ids: np.ndarray, is_target: np.ndarray, is_cut: bool) -> None:
        self.counts.rows += 1
        if is_target[1:].any():
            self.counts.cut += is_cut
            self.examples.append((ids.copy(), is_target.copy()))
        else:
            self.counts.dropped += 1

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        ids, is_target = self.examples[index]
        row, mask = np.full(self.max_length, self.pad_id), np.zeros(self.max_length, np.int64)
        row[: len(ids)], mask[: len(ids)] = ids, is_target
        return torch.tensor(row[:-1]), torch.tensor(row[1:]), torch.tensor(mask[1:])


def _loaded(tokenizer: Any, is_for_chat: bool) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizing.from_transformers(tokenizer, tokenizer.name_or_path)
    name = tokenizer_at(os.fspath(tokenizer), os.path.abspath(os.path.expanduser(tokenizer)))
    return tokenizing.load(name) if is_for_chat else fetch_tokenizer(name)

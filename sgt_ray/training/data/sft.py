"""Prompts and answers, or conversations, for supervised fine-tuning."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from torch.utils.data import Dataset

from sgt_ray.allow import ForRuns, Refusal, refuse
from sgt_ray.config import tokenizer_at
from sgt_ray.errors import SgtError, name_of
from sgt_ray.sources.tables import Row, Rows, column, paths_of, read_rows
from sgt_ray.tokenizer import Encoder, Tokenizer, fetch_tokenizer
from sgt_ray.training import transformers_tokenizer
from sgt_ray.training.chat.chat_template import with_template
from sgt_ray.training.chat.conversations import LIKELY_COLUMNS, Conversation, conversation_in
from sgt_ray.training.chat.encoding import Chat, Encoded
from sgt_ray.training.chat.prompt_template import PromptTemplate, encode_plainly
from sgt_ray.training.data.row_checks import ContentCheck, RowCounts, lost_rows


class SFTDataset(Dataset):
    """An SFT dataset serves fine-tuning rows as `(X, Y, loss_mask)`, each `max_length - 1` long.

    A row becomes prompt + BOS + answer + EOS + padding. X is that without its last token, and Y
    without its first. `loss_mask` is 1 where Y is an answer token or the closing EOS. A `template`
    such as "<USER>{prompt}<ASSISTANT>" takes the place of BOS. A prompt or an answer may be a list
    of ids instead of text.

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
        quotes: bool | None = None,
        columns: Sequence[str] | None = None,
        allow: Collection[str] = (),
        quiet: bool = False,
    ) -> None:
        chat_template = None if chat_template == "none" else chat_template
        tokenizer = _loaded(tokenizer, is_for_chat=bool(chat_template))
        self.max_length = max_length
        self.eos_id = tokenizer.eos_id if eos_id is None else eos_id
        self.pad_id = tokenizer.pad_id if pad_id is None else pad_id
        self._caps = prompt_max_len, answer_max_len
        self.counts = RowCounts()
        self.examples: list[tuple[np.ndarray, np.ndarray]] = []
        """Each row's ids without padding, and which of them are targets."""
        self.refusals: list[Refusal] = []
        self._longest = 0
        allowed = {allow} if isinstance(allow, str) else set(allow)
        if unknown := allowed - set(get_args(ForRuns)):
            raise SgtError(f"allow: no refusal is named {min(unknown)!r}.")
        self._name = name_of(paths) if (paths := paths_of(path_or_rows)) else "The data"

        if not chat_template:
            encode = self._plain_encoding(PromptTemplate(Encoder(tokenizer), template, bos_id))
        elif any(option is not None for option in (template, bos_id, eos_id, *self._caps)):
            raise SgtError("`chat_template` goes with no `template`, caps, `bos_id` or `eos_id`.")
        else:
            encode = self._chat_encoding(with_template(tokenizer, os.fspath(chat_template)))
        likely = [*LIKELY_COLUMNS, *(column(name) for name in (prompt_field, answer_field) if name)]
        rows = read_rows(path_or_rows, likely, encoding=encoding, quotes=quotes, columns=columns)
        unused = self._read(rows, (prompt_field, answer_field), encode, Encoder(tokenizer))
        self.refusals += lost_rows(self.counts, self._name, self._how_to_fit())

        self.warnings = refuse(self.refusals, allowed)
        self.notes = [f"{self._name}: the columns {unused} are not used."] if unused else []
        if not self.examples:
            advice = "".join(f" {one.mend}" for one in self.refusals if one.name == "lost_rows")
            raise SgtError(f"{self._name} has no row with an answer ({self.counts}).{advice}")
        counts = [str(self.counts)] if self.counts.cut or self.counts.dropped else []
        if not quiet:
            for text in self.warnings + self.notes + counts:
                logging.getLogger(__name__).warning("SFTDataset: %s", text)

    def _read(
        self,
        rows: Iterable[Row],
        fields: tuple[str | None, str | None],
        encode: Callable[[Conversation], tuple[Encoded, bool]],
        encoder: Encoder,
    ) -> list[str]:
        """Encode and keep the rows. Give the unused columns that are not known to hold content."""
        unused: dict[str, None] = {}
        check = ContentCheck(self._name)
        for row in rows:
            conversation = conversation_in(row, *fields)
            unused |= dict.fromkeys(conversation.unused)
            self.counts.rows += 1
            taught = [one for one in conversation.messages if one["role"] == "assistant"]
            if not conversation.is_wanted or (
                taught and all(one.get("weight") == 0 for one in taught)
            ):
                self.counts.dropped += 1
                self.counts.unwanted += 1
                continue
            try:
                encoded, is_capped = encode(conversation)
            except SgtError as error:
                raise row.error(str(error).rstrip(".")) from None
            check.add(row, conversation, encoded.left_out)
            self._keep(encoded.ids, encoded.is_target, is_capped)
        self.refusals += check.refusals(encoder)
        return list(unused)

    def _chat_encoding(
        self, tokenizer: Tokenizer
    ) -> Callable[[Conversation], tuple[Encoded, bool]]:
        try:
            chat = Chat(tokenizer)
        except SgtError as error:
            raise SgtError(f"chat_template: {error}") from None
        if chat.end_id is None:
            ending = f"{chat.ending!r}, which is no token here" if chat.ending else "no token"
            self.refusals.append(
                Refusal(
                    "endless_turns",
                    f"The chat template ends an assistant's turn with {ending}. So the model would "
                    "not learn to stop, or no program would know that it has.",
                    "End each with {{ eos_token }}, or add its token to the tokenizer.",
                )
            )
        return lambda conversation: (chat.encode(conversation), False)

    def _plain_encoding(
        self, template: PromptTemplate
    ) -> Callable[[Conversation], tuple[Encoded, bool]]:
        if self.max_length < template.length + 2:
            raise SgtError(
                f"max_length is {self.max_length}, but the template alone takes {template.length}."
            )
        return partial(encode_plainly, template, self.eos_id, self._caps)

    def _keep(self, ids: np.ndarray, is_target: np.ndarray, is_capped: bool) -> None:
        """Keep, cut or drop one row.

        A row loses only its end, so no answer follows a question that was cut.
        """
        length = int(np.flatnonzero(is_target).max(initial=-1)) + 1
        self._longest = max(self._longest, length)
        is_cut = is_capped or length > self.max_length
        if is_target[1 : self.max_length].any():
            self.counts.cut += is_cut
            self.examples.append(
                (ids[: self.max_length].copy(), is_target[: self.max_length].copy())
            )
        else:
            self.counts.dropped += 1
            self.counts.out_of_reach += is_cut

    def _how_to_fit(self) -> str:
        mends = []
        if any(self._caps):
            mends.append("Raise or remove `prompt_max_len` and `answer_max_len`.")
        if (needed := self._longest) > self.max_length:
            mends.append(f"`seq_len: {needed - 1}` holds them all, as does max_length={needed}.")
        return " ".join(mends)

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
        return transformers_tokenizer.from_transformers(tokenizer, tokenizer.name_or_path)
    name = tokenizer_at(os.fspath(tokenizer), os.path.abspath(os.path.expanduser(tokenizer)))
    return transformers_tokenizer.load(name) if is_for_chat else fetch_tokenizer(name)

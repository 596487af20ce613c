"""How a checkpoint is prompted: in the way that it was trained."""

import json
from dataclasses import dataclass

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Encoder, Tokenizer
from sgt_ray.tokenizer.spec import leading_token
from sgt_ray.training.chat.conversations import Conversation, Message
from sgt_ray.training.chat.encoding import Chat
from sgt_ray.training.chat.prompts import Template
from sgt_ray.training.checkpoints.state import State


@dataclass(frozen=True)
class PlainPrompting:
    """A prompt between some ids: none after it in pretraining, or a `Template`'s."""

    encoder: Encoder
    before: list[int]
    after: list[int]
    is_tuned: bool
    stop_text = ""

    @property
    def stop_ids(self) -> list[int]:
        return [self.encoder.tokenizer.eos_id]

    def prompt(self, text: str) -> list[int]:
        ids = [*self.before, *self.encoder.ids(text), *self.after]
        return ids or self.encoder.tokenizer.opening or self.stop_ids

    def exchange(self, question: str, answer: str) -> tuple[list[int], list[int]]:
        """The ids of each."""
        asked = self.prompt(question if self.is_tuned else f"{question}\n")
        return asked, self.encoder.ids(answer) + self.stop_ids * self.is_tuned


class ChatPrompting:
    """A prompt as the user's turn in a conversation."""

    is_tuned = True

    def __init__(self, tokenizer: Tokenizer, system: str | None) -> None:
        self._chat = Chat(tokenizer)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        end_id = self._chat.end_id
        self.stop_ids = [tokenizer.eos_id]
        if end_id is not None and end_id != tokenizer.eos_id:
            self.stop_ids.insert(0, end_id)
        self.stop_text = self._chat.ending if end_id is None else ""

    def _asking(self, text: str) -> list[Message]:
        return [*self._system, {"role": "user", "content": text}]

    def prompt(self, text: str) -> list[int]:
        return self._chat.prompt(self._asking(text))

    def exchange(self, question: str, answer: str) -> tuple[list[int], list[int]]:
        messages = [*self._asking(question), {"role": "assistant", "content": answer}]
        ids, is_target = self._chat.encode(Conversation(messages))
        return ids[: is_target.argmax()].tolist(), ids[is_target].tolist()


def prompting_for(
    state: State, encoder: Encoder, system: str | None = None
) -> PlainPrompting | ChatPrompting:
    tokenizer, sft = encoder.tokenizer, state.config["sft"]
    is_tuned = state.config["objective"] == "sft"
    if is_tuned and sft.get("chat_template"):
        return ChatPrompting(tokenizer, system)
    if system is not None:
        raise SgtError("--system is for a model that was tuned with a `chat_template`.")
    if is_tuned:
        template = Template(encoder, sft["template"])
        return PlainPrompting(encoder, template.before, template.after, is_tuned)
    # A document follows its BOS, or else the EOS of the one before. A published model that was
    # prompted with neither still is.
    is_published = state.provenance and state.provenance.base_model
    is_bare = is_published and not leading_token(json.loads(tokenizer.definition))
    return PlainPrompting(
        encoder, tokenizer.opening or [tokenizer.eos_id] * (not is_bare), [], is_tuned
    )

"""The two ways to prompt a model. Its objective says which is the one that it was trained in."""

from dataclasses import dataclass

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Encoder, Tokenizer
from sgt_ray.training.chat.conversations import Conversation, Message
from sgt_ray.training.chat.encoding import Chat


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
        self.encoder, self._chat = Encoder(tokenizer), Chat(tokenizer)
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


Prompting = PlainPrompting | ChatPrompting


def plain_encoder(tokenizer: Tokenizer | None, system: str | None) -> Encoder:
    """The encoder of a model without a chat template, which can be given no system prompt."""
    assert tokenizer  # Only a masked LM may lack one.
    if system is not None:
        raise SgtError("--system is for a model that was tuned with a `chat_template`.")
    return Encoder(tokenizer)

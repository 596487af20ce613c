"""The ways to prompt a model. Its objective says which is the one that it was trained in."""

import json
from dataclasses import dataclass

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Encoder, Tokenizer
from sgt_ray.tokenizer.spec import leading_token
from sgt_ray.training.chat.encoding import Chat
from sgt_ray.training.chat.messages import Message
from sgt_ray.training.chat.prompt_template import PromptTemplate


@dataclass(frozen=True)
class PlainPrompting:
    """Plain prompting has a pretrained model continue a text, as if it were a document."""

    encoder: Encoder
    before: list[int]

    is_tuned, stop_text = False, ""

    @property
    def stop_ids(self) -> list[int]:
        return self.encoder.tokenizer.stop_ids

    def prompt(self, text: str) -> list[int]:
        ids = [*self.before, *self.encoder.ids(text)]
        return ids or self.encoder.tokenizer.opening or self.stop_ids[:1]

    def exchange(self, question: str, answer: str) -> tuple[list[int], list[int]]:
        """Give the ids of the question and of the answer, divided as lm-evaluation-harness does.

        White space at the question's end counts as the answer's start.
        """
        asked, whole = self.encoder.ids(question.rstrip()), self.encoder.ids(question + answer)
        if len(whole) <= len(asked):  # The answer has joined the question's last token.
            asked = whole[:-1]
        return [*self.before, *asked] or self.prompt(""), whole[len(asked) :]

    def answer_in(self, text: str) -> str:
        """Give what to show of a text that the model has written."""
        return text


@dataclass(frozen=True)
class TemplatePrompting:
    """Template prompting asks a model that was tuned without a chat template, in its `template`."""

    template: PromptTemplate

    is_tuned, stop_text = True, ""

    @property
    def encoder(self) -> Encoder:
        return self.template.encoder

    @property
    def stop_ids(self) -> list[int]:
        return self.encoder.tokenizer.stop_ids

    def prompt(self, text: str) -> list[int]:
        return self.template.prompt(text)

    def exchange(self, question: str, answer: str) -> tuple[list[int], list[int]]:
        return self.template.exchange(question.rstrip(), answer)

    def answer_in(self, text: str) -> str:
        return text.removeprefix(self.template.gap)


class ChatPrompting:
    """Chat prompting gives a chat model a prompt as the user's turn in a conversation."""

    is_tuned = True

    def __init__(self, tokenizer: Tokenizer, system: str | None) -> None:
        self.encoder, self._chat = Encoder(tokenizer), Chat(tokenizer)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        own = [id for id in (self._chat.end_id, self._chat.call_end_id) if id is not None]
        self.stop_ids = list(dict.fromkeys([*own, *tokenizer.stop_ids]))
        self.stop_text = self._chat.ending if self._chat.end_id is None else ""

    def _asking(self, text: str) -> list[Message]:
        return [*self._system, {"role": "user", "content": text}]

    def prompt(self, text: str) -> list[int]:
        return self._chat.prompt(self._asking(text))

    def exchange(self, question: str, answer: str) -> tuple[list[int], list[int]]:
        return self._chat.exchange(self._asking(question.rstrip()), answer)

    def answer_in(self, text: str) -> str:
        """Remove the closing of the turn, which may be more than its stop token."""
        closing = self._chat.ending
        if self._chat.end_id is not None:
            closing = closing.removesuffix(self.encoder.tokenizer.spelling(self._chat.end_id))
        return text.removesuffix(closing)


Prompting = PlainPrompting | TemplatePrompting | ChatPrompting


def plain_encoder(tokenizer: Tokenizer | None, system: str | None) -> Encoder:
    """Give the encoder of a model without a chat template, and refuse a system prompt for it."""
    assert tokenizer  # Only a masked LM may lack one.
    if system is not None:
        raise SgtError("--system is for a model that was tuned with a `chat_template`.")
    return Encoder(tokenizer)


def plain_prompting(
    tokenizer: Tokenizer | None, system: str | None, is_published: bool
) -> PlainPrompting:
    """Prompt after what a document followed: its BOS, or else the EOS of the one before."""
    encoder = plain_encoder(tokenizer, system)
    own = encoder.tokenizer
    # A published model that was prompted with neither still is.
    is_bare = is_published and not leading_token(json.loads(own.definition))
    return PlainPrompting(encoder, own.opening or ([] if is_bare else [own.eos_id]))

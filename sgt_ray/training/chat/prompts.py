"""How a prompt and an answer become one sequence: shared by fine-tuning, sampling and exams."""

import re

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Encoder


class Template:
    """The ids around a prompt: BOS after it, or the text on either side of `{prompt}`.

    A model whose documents began with a BOS also gets one first.
    """

    def __init__(self, encoder: Encoder, text: str | None, bos_id: int | None = None) -> None:
        tokenizer = encoder.tokenizer
        if text is None:
            self.before = tokenizer.opening
            self.after = [tokenizer.bos_id if bos_id is None else bos_id]
            return
        if text.count("{prompt}") != 1:
            raise SgtError(f"The template {text!r} must hold {{prompt}} exactly once.")

        # Unlike the data, a template may name the tokenizer's special tokens.
        special = tokenizer.special_ids
        names = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
        self.before, self.after = (
            [
                token
                for piece in re.split(f"({names})", side)
                for token in ([special[piece]] if piece in special else encoder.ids(piece))
            ]
            for side in text.split("{prompt}")
        )
        if self.before[:1] != tokenizer.opening:
            self.before = [*tokenizer.opening, *self.before]

    def __len__(self) -> int:
        return len(self.before) + len(self.after)

    def around(self, prompt: list[int]) -> list[int]:
        return [*self.before, *prompt, *self.after]


def share_room(prompt: int, answer: int, room: int) -> tuple[int, int]:
    """How many tokens of each side to keep.

    What fits is never cut. Otherwise the shorter side stays whole if it takes at most half, and
    the longer gives way.
    """
    kept = min(prompt, max(room - answer, room // 2))
    return kept, min(answer, room - kept)

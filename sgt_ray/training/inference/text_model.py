"""Using a trained model: sampling text, and scoring continuations."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from sgt_ray.blocks.reader import as_url
from sgt_ray.errors import SgtError
from sgt_ray.progress import Progress
from sgt_ray.training import hardware
from sgt_ray.training.batch import IGNORE, Batch
from sgt_ray.training.checkpoints import choose
from sgt_ray.training.checkpoints.checkpoint import FOR_WEIGHTS
from sgt_ray.training.loss import target_losses
from sgt_ray.training.models.parameters import place
from sgt_ray.training.objectives import prompting_for


class TextModel:
    """A causal checkpoint, which is prompted in the way that it was trained."""

    def __init__(self, where: str | os.PathLike[str], system: str | None = None) -> None:
        checkpoint, notes = choose.named(where, FOR_WEIGHTS)
        for note in notes:
            Progress().note(note)
        self.checkpoint, self.state = checkpoint, checkpoint.state
        self.remarks: list[str] = []
        """What belongs in any result that is got from it."""
        if checkpoint.url != as_url(where) and not self.state.is_final:
            self.remarks.append(f"The run is unfinished. This is from {self.state.progress}.")
        self.prompting = prompting_for(checkpoint, system)
        self.encoder, self.is_tuned = self.prompting.encoder, self.prompting.is_tuned
        self.context = max(
            checkpoint.shape.context or self.state.config["seq_len"], self.state.longest_seq_len
        )
        """The most tokens that it reads at a time."""
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model = checkpoint.model(torch.device("cpu")).eval()
        place(self._model, self._device, hardware.compute_dtype(self._device))

    def generate(
        self,
        prompt: str,
        max_tokens: int = 100,
        temperature: float | None = None,
        top_k: int = 50,
        seed: int = 0,
    ) -> tuple[str, bool]:
        """The continuation, and whether the model ended it. A tuned one is greedy by default."""
        if temperature is None:
            temperature = 0 if self.is_tuned else 0.8
        sampled = self._sample(self.prompting.prompt(prompt), temperature, top_k, seed)
        new: list[int] = []
        stop = self.prompting.stop_text
        for token in islice(sampled, max_tokens):
            if token in self.prompting.stop_ids:
                return self.prompting.answer_in(self.encoder.decode(new)), True
            new.append(token)
            if stop and stop in (text := self.encoder.decode(new)):
                return text.partition(stop)[0], True
        return self.prompting.answer_in(self.encoder.decode(new)), False

    @torch.no_grad()
    def _sample(self, ids: list[int], temperature: float, top_k: int, seed: int) -> Iterator[int]:
        random = torch.Generator().manual_seed(seed)
        cache: dict[Any, Any] = {}
        while True:
            if len(ids) > self.context:  # The window slides, and every key and value changes.
                cache.clear()
            unread = torch.tensor([ids[-1 if cache else -self.context :]], device=self._device)
            scores = self._model.next_logits(unread, cache)[0].float().log_softmax(-1).cpu()
            scores, tokens = scores.topk(min(top_k, len(scores)) if temperature else 1)
            chances = (scores / (temperature or 1)).softmax(-1)
            ids = [*ids, int(tokens[torch.multinomial(chances, 1, generator=random)])]
            yield ids[-1]

    def losses(self, batch: Batch) -> torch.Tensor:
        """At each target."""
        return target_losses(self._model, batch.to(self._device)).double().cpu()

    def log_likelihood(self, question: str, answer: str) -> tuple[float, bool]:
        """Also whether the question's start had to be left out."""
        asked, answered = self.prompting.exchange(question, answer)
        if len(answered) > self.context:
            raise SgtError(
                f"a choice has {len(answered)} tokens, and the model's context {self.context}"
            )
        inputs, labels = (asked + answered)[:-1], [IGNORE] * (len(asked) - 1) + answered
        batch = Batch(*torch.tensor([[inputs], [labels]])[..., -self.context :])
        return -float(self.losses(batch).sum()), len(inputs) > self.context

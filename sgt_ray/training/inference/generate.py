"""Using a trained model: sampling text, and scoring continuations."""

import os

import torch

from sgt_ray.errors import SgtError
from sgt_ray.progress import Progress
from sgt_ray.tokenizer import Encoder
from sgt_ray.training import choose
from sgt_ray.training.checkpoint import FOR_WEIGHTS
from sgt_ray.training.data.prompts import Template
from sgt_ray.training.step import autocast


class TextModel:
    """A causal checkpoint, which is prompted in the way that it was trained."""

    def __init__(self, where: str | os.PathLike[str]) -> None:
        checkpoint, notes = choose.named(where, FOR_WEIGHTS)
        for note in notes:
            Progress().note(note)
        config, tokenizer = checkpoint.state.config, checkpoint.tokenizer()
        if not checkpoint.state.shape.causal or not tokenizer:
            raise SgtError(f"{checkpoint.url} is a masked LM, which does not continue text.")
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model = checkpoint.model(self._device)
        self._encoder, self._eos_id = Encoder(tokenizer), tokenizer.eos_id
        self._seq_len = config["seq_len"]
        self.is_tuned = config["objective"] == "sft"
        self._template = Template(self._encoder, config["sft"]["template"])

    def _context(self, prompt: str) -> list[int]:
        ids = self._encoder.ids(prompt)
        # In pretraining a document follows its BOS, or else the EOS of the one before.
        start = self._encoder.tokenizer.opening or [self._eos_id]
        return (self._template.around(ids) if self.is_tuned else start + ids) or start

    @torch.no_grad()
    def _log_probabilities(self, ids: list[int], last: int) -> torch.Tensor:
        """Of the tokens that follow the last few positions."""
        with autocast(self._device):
            hidden = self._model.hidden(torch.tensor([ids[-self._seq_len :]], device=self._device))
            return self._model.logits(hidden[0, -last:]).float().log_softmax(-1).cpu()

    def generate(
        self,
        prompt: str,
        max_tokens: int = 100,
        temperature: float | None = None,
        top_k: int = 50,
        seed: int = 0,
    ) -> tuple[str, bool]:
        """The continuation, and whether EOS ended it. A tuned model is greedy by default."""
        if temperature is None:
            temperature = 0 if self.is_tuned else 0.8
        context, random = self._context(prompt), torch.Generator().manual_seed(seed)
        new: list[int] = []
        while len(new) < max_tokens:
            [scores] = self._log_probabilities(context + new, 1)
            scores, tokens = scores.topk(min(top_k, len(scores)) if temperature else 1)
            chances = (scores / (temperature or 1)).softmax(-1)
            token = int(tokens[torch.multinomial(chances, 1, generator=random)])
            if token == self._eos_id:
                break
            new.append(token)
        return self._encoder.decode(new), len(new) < max_tokens

    def log_likelihood(self, question: str, answer: str) -> tuple[float, bool]:
        """Also whether the question's start had to be left out."""
        ids = self._encoder.ids(answer) + [self._eos_id] * self.is_tuned
        if len(ids) > self._seq_len:
            raise SgtError(
                f"a choice has {len(ids)} tokens, and the model's context {self._seq_len}"
            )
        whole = self._context(question if self.is_tuned else f"{question}\n") + ids
        scores = self._log_probabilities(whole[:-1], len(ids))
        return float(scores[range(len(ids)), ids].sum()), len(whole) - 1 > self._seq_len

"""`objective: clm`."""

import json
import os
from collections.abc import Sequence
from typing import Self

from sgt_ray.errors import SgtError
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.tokenizer.spec import leading_token
from sgt_ray.training.batch import Batch, shifted
from sgt_ray.training.chat.prompting import PlainPrompting, Prompting, plain_encoder
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.data.block_examples import BlockExamples
from sgt_ray.training.data.examples import Example
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.objectives.objective import Objective


class NextToken(Objective):
    """Pretraining predicts every token of the blocks from those before it."""

    @classmethod
    def of(
        cls,
        config: TrainConfig,
        pretrained: Tokenizer | None,
        rank: int,
        world: int,
        gains: Sequence[tuple[int, int]],
    ) -> Self:
        if os.path.isfile(config.data):
            raise SgtError(
                f"{config.data} is a file, and pretraining reads a build's output. To fine-tune on "
                "its rows, set `objective: sft`. To pretrain on its text, run `sgt build` first."
            )
        examples = BlockExamples(config, rank, world, gains, shift=1)
        tokenizer = examples.tokenizer(pretrained)
        return cls(config, rank, world, examples, tokenizer, tokenizer.vocab_size)

    def collate(self, examples: Sequence[Example], width: int, step: int, first_row: int) -> Batch:
        batch = shifted([example.ids for example in examples], width=width)
        assert self.tokenizer
        return by_document(batch, self.tokenizer) if self.config.document_mask else batch

    @property
    def loss(self) -> CrossEntropy:
        return CrossEntropy(self.config.z_loss)

    @staticmethod
    def prompting(checkpoint: Checkpoint, system: str | None) -> Prompting:
        """A prompt follows what a document followed: its BOS, or else the EOS of the one before."""
        encoder = plain_encoder(checkpoint.tokenizer(), system)
        tokenizer, provenance = encoder.tokenizer, checkpoint.state.provenance
        # A published model that was prompted with neither still is.
        is_published = provenance and provenance.base_model
        is_bare = is_published and not leading_token(json.loads(tokenizer.definition))
        before = tokenizer.opening or ([] if is_bare else [tokenizer.eos_id])
        return PlainPrompting(encoder, before)


def by_document(batch: Batch, tokenizer: Tokenizer) -> Batch:
    """Make each document a segment, which opens as a prompt will: with its BOS, or else an EOS."""
    [opener] = tokenizer.opening or [tokenizer.eos_id]
    return batch.with_segments(batch.inputs == opener)

"""`objective: sft`."""

import os
from collections.abc import Sequence
from typing import Self

from sgt_ray.errors import SgtError, without_secrets
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.training.batch import Batch, shifted
from sgt_ray.training.chat.chat_template import for_tuning
from sgt_ray.training.chat.prompting import (
    ChatPrompting,
    PlainPrompting,
    Prompting,
    plain_encoder,
)
from sgt_ray.training.chat.prompts import Template
from sgt_ray.training.checkpoints.checkpoint import Checkpoint
from sgt_ray.training.config import TrainConfig
from sgt_ray.training.data.examples import Example
from sgt_ray.training.data.row_examples import RowExamples
from sgt_ray.training.data.sft import SFTDataset
from sgt_ray.training.loss import CrossEntropy
from sgt_ray.training.objectives.objective import Objective


class FineTuning(Objective):
    """Supervised fine-tuning predicts the answers in a file of rows, and not their prompts."""

    @classmethod
    def of(
        cls,
        config: TrainConfig,
        pretrained: Tokenizer | None,
        rank: int,
        world: int,
        gains: Sequence[tuple[int, int]],
    ) -> Self:
        if os.path.isdir(config.data):
            raise SgtError(
                f"{config.data} is a folder, and `objective: sft` reads one file of rows."
            )
        if pretrained is None:
            raise SgtError(f"{config.init_from} has no tokenizer, so it cannot be given text.")
        tokenizer, notes, options = pretrained, [], config.sft.model_dump()
        if config.sft.chat_template:
            size, tokenizer = tokenizer.vocab_size, for_tuning(tokenizer, config.sft.chat_template)
            options["chat_template"] = "auto"
            if added := [token for token, id in tokenizer.special_ids.items() if id >= size]:
                notes.append(f"The tokenizer and the model gain {' and '.join(added)}.")
        elif "chat_template" in tokenizer.config:
            notes.append(
                "Warning: the model has a chat template, and this run teaches it another way of "
                "being asked. To keep its own, set `sft: {chat_template: auto}`."
            )

        def read(path: str) -> list[Example]:
            dataset = SFTDataset(path, tokenizer, config.seq_len + 1, **options, quiet=True)
            notes.extend(f"Warning: {text}" for text in dataset.warnings if path == config.data)
            notes.append(f"{without_secrets(path)}: {dataset.counts}.")
            return [Example(ids, is_target) for ids, is_target in dataset.examples]

        examples = RowExamples(config, rank, world, read)
        return cls(config, rank, world, examples, tokenizer, tokenizer.vocab_size, notes=notes)

    def collate(self, examples: Sequence[Example], width: int, step: int, first_row: int) -> Batch:
        ids, is_target, _ = zip(*examples, strict=True)
        return shifted(ids, is_target, width)

    @property
    def loss(self) -> CrossEntropy:
        return CrossEntropy(self.config.z_loss, has_few_targets=True)

    @staticmethod
    def prompting(checkpoint: Checkpoint, system: str | None) -> Prompting:
        tokenizer, keys = checkpoint.tokenizer(), checkpoint.state.config["sft"]
        if tokenizer and keys.get("chat_template"):
            return ChatPrompting(tokenizer, system)
        encoder = plain_encoder(tokenizer, system)
        template = Template(encoder, keys["template"])
        return PlainPrompting(encoder, template.before, template.after, is_tuned=True)

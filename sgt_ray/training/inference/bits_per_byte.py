"""A model's loss on a build's val split: for each token, and for each byte of text."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from sgt_ray import terminal
from sgt_ray.blocks.reader import Blocks, Document
from sgt_ray.errors import SgtError
from sgt_ray.progress import Progress
from sgt_ray.tokenizer import Encoder
from sgt_ray.tokenizer.sameness import loss_of
from sgt_ray.training.batch import shifted
from sgt_ray.training.inference.text_model import TextModel
from sgt_ray.training.objectives.next_token import by_document
from sgt_ray.training.run import lineage
from sgt_ray.training.run.seen import seen_documents

_TOKENS_AT_A_TIME = 2048


@dataclass(frozen=True)
class Measure:
    tokens: int
    bytes: int
    loss: float
    bits_per_byte: float

    @classmethod
    def of(cls, nats: float, tokens: float, size: float) -> Self:
        return cls(int(tokens), int(size), nats / tokens, nats / math.log(2) / max(size, 1))


@dataclass(frozen=True)
class Measures:
    seq_len: int
    overall: Measure
    sources: dict[str, Measure]
    remarks: list[str]

    def to_json(self) -> dict[str, object]:
        sources = {name: vars(measure) for name, measure in self.sources.items()}
        return vars(self.overall) | {"seq_len": self.seq_len, "sources": sources}

    def __str__(self) -> str:
        rows = [
            (
                name,
                f"{one.tokens:,}",
                f"{one.bytes:,}",
                f"{one.loss:.4f}",
                f"{one.bits_per_byte:.4f}",
            )
            for name, one in [*self.sources.items(), ("all", self.overall)]
        ]
        return terminal.table(["source", "tokens", "bytes", "loss", "bits per byte"], rows)


def measure(
    model: TextModel, blocks: Blocks, seq_len: int | None, max_tokens: int, progress: Progress
) -> Measures:
    """The documents stand in one stream, which is read in windows, as validation reads it."""
    seq_len = seq_len or min(model.state.config["seq_len"], model.state.longest_seq_len)
    if seq_len > model.context:
        raise SgtError(f"--seq-len is {seq_len:,}, and the model's context {model.context:,}.")
    documents, remarks = _unseen(model, blocks, list(blocks.between(0, max_tokens)))
    if max_tokens < len(blocks):
        remarks.append(
            f"--max-tokens leaves out the documents after the first {max_tokens:,} tokens."
        )
    names = list(blocks.manifest.validation_sources)
    tokens, source_of, sizes = _stream(blocks, names, model.encoder, documents)
    nats, counts = np.zeros(len(names)), np.bincount(source_of[1:], minlength=len(names))
    stride = max(_TOKENS_AT_A_TIME // seq_len, 1) * seq_len
    with progress.step("eval", len(tokens) - 1) as step:
        for first in range(0, len(tokens) - 1, stride):
            some = tokens[first : first + stride + 1]
            rows = [some[at : at + seq_len + 1] for at in range(0, len(some) - 1, seq_len)]
            batch = shifted(rows)
            if model.state.config["document_mask"]:
                batch = by_document(batch, model.encoder.tokenizer)
            losses = model.losses(batch).numpy()
            np.add.at(nats, source_of[first + 1 : first + len(some)], losses)
            step.advance(len(losses), len(losses))
    sources = {
        name: Measure.of(nats[n], counts[n], sizes[n]) for n, name in enumerate(names) if counts[n]
    }
    return Measures(seq_len, Measure.of(nats.sum(), counts.sum(), sizes.sum()), sources, remarks)


def _unseen(
    model: TextModel, blocks: Blocks, documents: list[Document]
) -> tuple[list[Document], list[str]]:
    """Leave out the documents that the model is known to have been trained on, and say so."""
    if model.state.held_out == blocks.manifest.validation_id:
        return documents, []
    seen = seen_documents(lineage.served(model.checkpoint), blocks)
    unseen = [document for document in documents if document.position not in seen]
    if not unseen:
        raise SgtError(
            f"{model.checkpoint.url} was trained on all of those documents of the val split of "
            f"{blocks.output}. Measure it on the val split of its own data."
        )
    remarks = ["Nothing shows whether the model was trained on this text from elsewhere."]
    if left_out := len(documents) - len(unseen):
        remarks.insert(
            0,
            f"The model was trained on {left_out:,} of the {len(documents):,} documents, which are "
            "left out. Compare it only with figures from the same documents.",
        )
    return unseen, remarks


def _stream(
    blocks: Blocks, names: list[str], ours: Encoder, documents: list[Document]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The documents in the model's ids, the source of each id, and each source's bytes."""
    theirs, tokenizer = Encoder(blocks.tokenizer()), ours.tokenizer
    is_same = tokenizer.sha256 == theirs.tokenizer.sha256
    stored = blocks[: documents[-1].position + documents[-1].length]
    texts: dict[str, list[tuple[str, np.ndarray]]] = {name: [] for name in names}
    pieces, sizes = [], np.zeros(len(names))
    for document in documents:
        start, stop = document.position, document.position + document.length
        ids = stored[start + len(theirs.tokenizer.opening) : stop - 1].tolist()
        text = theirs.decode(ids)
        sizes[names.index(document.source)] += len(text.encode())
        ids = ids if is_same else ours.ids(text)
        pieces.append(np.array([*tokenizer.opening, *ids, tokenizer.eos_id]))
        texts[document.source].append((text, np.array(ids, int)))
    for name, own in texts.items():
        if own and (
            loss := loss_of(
                ours, [text for text, _ in own], np.concatenate([ids for _, ids in own])
            )
        ):
            raise SgtError(
                f"The model cannot read the text of {name!r}: its tokenizer {loss}. What is left "
                "is easy to predict, so its bits per byte would be far too low. Give it a val "
                "split without that source."
            )
    numbers = np.array([names.index(document.source) for document in documents])
    return np.concatenate(pieces), numbers.repeat(list(map(len, pieces))), sizes

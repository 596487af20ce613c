"""`score: {model: ...}`: a sequence classifier that transformers loads."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import xxhash

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.tokenizer.encode import mend_surrogates
from sgt_ray.tokenizer.load import hub_file

GPU_PRECISION = "bfloat16"
_CONFIG = "config.json"
_MOST_TOKENS = 8192
_CHARACTERS_PER_TOKEN = 16  # Far above any real rate. What lies beyond is not even tokenized.


@dataclass(frozen=True)
class Classifier:
    """A classifier names one version of the model that scores documents, and loads it."""

    name: str
    """A Hub id without its revision, or a folder."""
    version: str
    """The Hub's commit, or the digest of the folder."""
    label: int | None
    """The label whose probability is the score. None where the model's one output is the score."""

    @classmethod
    def find(cls, model: str, label: str | None) -> Self:
        """Look up a model and its label.

        It reads only the model's config, so that a mistake shows before any weights are fetched.
        """
        if not (find_spec("transformers") and find_spec("torch")):
            raise SgtError(
                'score.model needs an extra. In a clone: pip install ".[transformers]". For a job, '
                "pass --runtime-env jobs/train.yaml."
            )
        is_folder = os.path.isabs(model)
        name = model if is_folder else model.partition("@")[0]
        config = Path(model, _CONFIG) if is_folder else hub_file(model, _CONFIG, "model")
        if not config or not config.is_file():
            raise SgtError(f"score.model: there is no config.json at {model}.")
        version = _digest(model) if is_folder else config.parent.name
        try:
            return cls(name, version, _label_id(model, json.loads(config.read_bytes()), label))
        except ValueError as error:
            raise SgtError(f"score.model: the config.json of {model} is invalid: {error}") from None

    @property
    def hub_urls(self) -> list[str]:
        """What a worker fetches, and so may need the token for. Nothing, for a folder."""
        return [] if os.path.isabs(self.name) else [f"hf://{self.name}"]

    def load(
        self, device: str, precision: str = "float32"
    ) -> Callable[[Sequence[str]], list[float]]:
        """A function that scores as much of each text's start as the model can read."""
        import torch

        tokenizer, model = _load(self.name, self.version, device, precision)
        positions = getattr(model.config, "max_position_embeddings", _MOST_TOKENS)
        most = min(tokenizer.model_max_length, positions, _MOST_TOKENS)
        options = {"padding": True, "truncation": True, "max_length": most, "return_tensors": "pt"}
        are_independent = model.config.problem_type == "multi_label_classification"

        @torch.inference_mode()
        def scores(texts: Sequence[str]) -> list[float]:
            heads = [mend_surrogates(text[: most * _CHARACTERS_PER_TOKEN]) for text in texts]
            outputs = model(**tokenizer(heads, **options).to(device)).logits.float()
            if self.label is not None:
                outputs = outputs.sigmoid() if are_independent else outputs.softmax(1)
            return outputs[:, self.label or 0].tolist()

        return scores


def _label_id(model: str, config: dict[str, Any], label: str | None) -> int | None:
    if not any("ForSequenceClassification" in name for name in config.get("architectures") or ()):
        raise SgtError(
            f"score.model: {model} is no sequence classifier, but {config.get('architectures')}."
        )
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    if len(names) == 1:
        return None
    if label not in (ids := {name: int(id) for id, name in names.items()}):
        raise SgtError(
            f"score.label: {model} has the labels {list(ids)[:30]}. Name the one whose "
            "probability is the score."
        )
    return ids[label]


def _digest(folder: str) -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(path for path in Path(folder).iterdir() if path.is_file()):
        with path.open("rb") as stream:
            for chunk in storage.chunks(stream):
                digest.update(chunk)
    return digest.hexdigest()


@lru_cache(4)
def _load(name: str, version: str, device: str, precision: str) -> tuple[Any, Any]:
    """Load a model and its tokenizer once in a process, however many sources use them."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    revision = None if os.path.isabs(name) else version
    pin: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **pin)
        classifiers = transformers.AutoModelForSequenceClassification
        model = classifiers.from_pretrained(name, dtype=precision, **pin).to(device)
    except Exception as error:
        raise SgtError(f"score.model: cannot load {name}: {error}") from None
    return tokenizer, model.eval()

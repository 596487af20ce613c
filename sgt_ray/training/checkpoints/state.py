"""A checkpoint's state.json, which holds the checksums of the other files, and one of itself."""

import hashlib
import json
from dataclasses import asdict
from typing import Annotated, Any, Self

from pydantic import BaseModel, PlainSerializer, PlainValidator, TypeAdapter

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.migrations.checkpoint import upgrade_state
from sgt_ray.training.checkpoints.history import STATE
from sgt_ray.training.models import SHAPES, Shape
from sgt_ray.training.run.provenance import Provenance
from sgt_ray.training.schedule import Schedule

FORMAT_VERSION = 3
_STATE_CHECKSUM = "state_checksum"


class Damaged(SgtError):
    """Its arguments are the file's URL, and what is wrong with the file."""

    @property
    def fault(self) -> str:
        return f"{self.args[0]} is damaged: {self.args[1]}."

    def __str__(self) -> str:
        return f"{self.fault} Restore it from a copy, or use another checkpoint."


def _read_shape(shape: Any) -> Shape:
    if isinstance(shape, Shape):
        return shape
    if (kind := SHAPES.get(dict(shape).get("kind", ""))) is None:
        raise ValueError("the shape is of no known kind")
    return TypeAdapter(kind).validate_python(shape)


def _write_shape(shape: Any) -> dict[str, Any]:
    return {"kind": shape.kind} | asdict(shape)


class Change(BaseModel):
    """A change is a setting that a run had differently from some step on."""

    step: int
    """How many steps were done with the old value."""
    key: str
    old: Any
    new: Any


class Served(BaseModel):
    """This is all that it takes to find the tokens of a build that a run has trained on."""

    data: str
    stage_fingerprints: list[str]
    seq_len: int
    global_batch: int
    seed: int
    gains: list[tuple[int, int]]
    steps: int


class State(BaseModel):
    """The state is all that a checkpoint holds besides its tensors and its tokenizer."""

    format_version: int = FORMAT_VERSION
    step: int
    """How many steps are done, and so the number of the next one."""
    shape: Annotated[Shape, PlainValidator(_read_shape), PlainSerializer(_write_shape)]
    config: dict[str, Any]
    data_fingerprint: str
    stage_fingerprints: list[str] = []
    gains: list[tuple[int, int]] = []
    """See `StagedOrder`."""
    held_out: str | None = None
    """The id of a val split that neither this run nor one that it started from has trained on."""
    longest_seq_len: int = 0
    """The most tokens at a time that the model has been trained on, in any run."""
    left_open: list[str] = []
    """The settings of fine-tuning that its config left to the defaults."""
    template_in_pieces: bool = False
    """Whether the sides of its `template` were encoded apart, as before version 3."""
    schedule: Schedule | None = None
    provenance: Provenance | None = None
    origin: str | None = None
    """The digest of the weights that `init_from` or `branch_from` gave."""
    served_before: list[Served] | None = None
    """What the runs that this one started from were trained on. None if that was not recorded."""
    changes: list[Change] = []
    workers: int | None = None
    tokenizer: dict[str, Any] | None
    """The fields of a `Tokenizer`, but for its definition, which is in tokenizer.json."""
    metrics: dict[str, float]
    shards: int = 1
    """How many workers wrote a share of the tensors."""
    checksums: dict[str, str] = {}
    """The SHA-256 of each other file. The first release recorded them only in S3."""

    @property
    def planned_steps(self) -> int | None:
        """Where its run was to end. Version 1 has no schedule, and may not say."""
        return self.schedule.steps if self.schedule else self.config["steps"]

    @property
    def is_final(self) -> bool:
        return self.step == self.planned_steps

    @property
    def progress(self) -> str:
        planned = "" if self.planned_steps is None else f" of {self.planned_steps:,}"
        return f"step {self.step:,}{planned}"

    def to_bytes(self) -> bytes:
        fields = json.loads(self.model_dump_json())
        return json.dumps(fields | {_STATE_CHECKSUM: _checksum(fields)}, indent=1).encode()

    @classmethod
    def read(cls, folder: str) -> Self:
        url = f"{folder}/{STATE}"
        content = storage.read(url)
        try:
            fields = dict(json.loads(content))
            recorded = fields.pop(_STATE_CHECKSUM, None)
            # A version in which a bit has flipped is no later format.
            ours = [_checksum(fields | {"format_version": n + 1}) for n in range(FORMAT_VERSION)]
            if fields.get("format_version", 0) > FORMAT_VERSION and recorded not in ours:
                raise SgtError(f"A later sgt-ray wrote {folder}. Upgrade.")
            # The first release recorded none. A stray key tells that from damage to the key's name.
            has_none = recorded is None and fields.keys() <= cls.model_fields.keys()
            if not has_none and recorded != _checksum(fields):
                raise Damaged(url, "it fails its checksum")
            return cls.model_validate(upgrade_state(fields))
        except (ValueError, TypeError):
            raise Damaged(url, "it is cut short or malformed") from None


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

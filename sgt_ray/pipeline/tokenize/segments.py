"""Writing a token shard's tokens, in segments that can each be read and checked alone."""

from collections.abc import Sequence
from typing import BinaryIO, Protocol

import xxhash

from sgt_ray.pipeline.plan.corpus import Segment

_SEGMENT_TOKENS = 1 << 21


class Signer(Protocol):
    """A signer makes the signatures of a token shard's documents, for `near_duplicates`."""

    def add(self, texts: Sequence[str]) -> None: ...

    def end_segment(self, segment: Segment, is_last: bool) -> None: ...


class SegmentWriter:
    """A segment writer takes whole documents, and starts a new segment once one is full."""

    def __init__(self, stream: BinaryIO, itemsize: int, signer: Signer | None = None) -> None:
        self._stream, self._itemsize, self._signer = stream, itemsize, signer
        self._segments: list[Segment] = []

    def write(self, content: bytes | memoryview, documents: int, texts: Sequence[str] = ()) -> None:
        """Append some whole documents. Their `texts` are for the signer."""
        segments, signer = self._segments, self._signer
        if not segments or segments[-1].tokens >= _SEGMENT_TOKENS:
            if signer and segments:
                signer.end_segment(segments[-1], is_last=False)
            segments.append(Segment(0, 0, 0))
            self._checksum = xxhash.xxh3_64()
        if signer and texts:
            signer.add(texts)
        self._stream.write(content)
        self._checksum.update(content)
        tokens = segments[-1].tokens + len(content) // self._itemsize
        segments[-1] = Segment(
            segments[-1].documents + documents, tokens, self._checksum.intdigest()
        )

    def finish(self) -> list[Segment]:
        if self._signer and self._segments:
            self._signer.end_segment(self._segments[-1], is_last=True)
        return self._segments

"""A tokenize actor's job: a part of a shard to a token shard, streamed."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np
import xxhash

from sgt_ray import sources, storage
from sgt_ray.cleaning.exams.finder import Finder
from sgt_ray.cleaning.filters import Cleaner
from sgt_ray.cleaning.user_code import Modules
from sgt_ray.cleaning.user_files import FileWatch
from sgt_ray.errors import SgtError
from sgt_ray.pipeline.plan.corpus import Segment, TokenShard, row_steps
from sgt_ray.pipeline.tokenize.cache import Cache
from sgt_ray.sources.bad_rows import refuse_mostly_bad
from sgt_ray.sources.shard import Part, Reading, Tally
from sgt_ray.tokenizer import Encoder, Tokenizer
from sgt_ray.tokenizer.encode import use_one_thread
from sgt_ray.tokenizer.spacing import text_hash
from sgt_ray.tokenizer.spec import keeps_every_byte, unknown_id

_SEGMENT_TOKENS = 1 << 21
_CHECKED_CHARACTERS = 8192


@dataclass
class Tokenize:
    """Each actor holds one, and loads the tokenizer once."""

    tokenizer: Tokenizer
    reading: Reading
    cleaners: Mapping[str, Cleaner]
    cache: Cache
    staging: str
    exams: Finder | None = None

    @cached_property
    def _encoder(self) -> Encoder:
        use_one_thread()  # There is an actor for each CPU already.
        return Encoder(self.tokenizer)

    @cached_property
    def _cleaners(self) -> dict[str, Cleaner]:
        """A user's file runs once, however many sources name it."""
        modules = Modules(watch=FileWatch())
        return {name: replace(one, modules=modules) for name, one in self.cleaners.items()}

    @cached_property
    def _hashes_texts(self) -> bool:
        """That takes time, so it can be left for later if the tokens have the text."""
        return self.cache.has_val or not keeps_every_byte(self._encoder.spec)

    def __call__(self, part: Part) -> dict[str, int]:
        key, tally, cleaner = self.cache.key(part), Tally(), self._cleaners.get(part.shard.cleaner)
        originals: dict[int, str] | None = {} if cleaner and cleaner.changes_text else None
        hashes_texts = part.shard.format != "tokens" and (
            self._hashes_texts or originals is not None
        )
        text_hashes, original_hashes = array("Q"), array("Q")
        lengths, rows, hashes = array("I"), array("I"), array("Q")
        segments: list[Segment] = []
        eos = np.array(self.tokenizer.eos_id, self.tokenizer.dtype).tobytes()
        bos = np.array(self.tokenizer.opening, self.tokenizer.dtype).tobytes()
        marks = 1 + len(self.tokenizer.opening)
        with storage.create(self.cache.tokens_url(key), staging=self.staging) as stream:
            for batch_rows, texts, documents in self._encoded(part, tally, originals):
                content = b"".join([bos, (eos + bos).join(documents), eos]) if documents else b""
                stream.write(content)
                rows.extend(batch_rows)
                lengths.extend([len(document) + marks for document in documents])
                hashes.extend(map(xxhash.xxh3_64_intdigest, documents))
                if hashes_texts:
                    text_hashes.extend(map(text_hash, texts))
                if originals is not None and batch_rows:
                    original_hashes.extend(_as_read(batch_rows, text_hashes, originals))

                if not segments or segments[-1].tokens >= _SEGMENT_TOKENS:
                    segments.append(Segment(0, 0, 0))
                    checksum = xxhash.xxh3_64()
                checksum.update(content)
                segments[-1] = Segment(
                    segments[-1].documents + len(documents),
                    segments[-1].tokens + len(content) // len(eos),
                    checksum.intdigest(),
                )
        # As from a wrong `text_field`: better known now than after every shard.
        if not part.number:
            good = len(rows) + tally.filtered
            refuse_mostly_bad(part.name, tally.bad_rows, good, self.reading.max_bad_share)
        columns = np.asarray(lengths), row_steps(np.asarray(rows)), np.asarray(hashes)
        shard = TokenShard(key, *columns, segments, tally)
        shard.text_hashes = np.asarray(text_hashes) if hashes_texts else None
        shard.original_hashes = None if originals is None else np.asarray(original_hashes)
        shard.user_files = cleaner.files_read() if cleaner else {}
        self.cache.save(shard, self.staging)
        return {"tokens": shard.tokens, "documents": len(rows), "bad_rows": len(tally.bad_rows)}

    def _encoded(
        self, part: Part, tally: Tally, originals: dict[int, str] | None
    ) -> Iterator[tuple[list[int], list[Any], list[memoryview]]]:
        """Batches of rows, of their texts, and of their tokens without BOS and EOS."""
        read = sources.documents(part, self.reading, tally)
        if part.shard.cleaner:
            read = self._cleaners[part.shard.cleaner].clean(read, part, tally, originals)
        if self.exams and not part.shard.is_held_out:
            is_text = part.shard.format != "tokens"
            as_text = str if is_text else lambda ids: self._encoder.decode(ids.tolist())
            read = self.exams.without_items(
                read, as_text, tally, {} if originals is None else originals
            )
        for number, (rows, contents) in enumerate(sources.batches(read)):
            if part.shard.format == "tokens":
                yield rows, contents, [ids.astype(self.tokenizer.dtype).data for ids in contents]
                continue
            tally.characters += sum(map(len, contents))
            ids, offsets = self._encoder.encode(contents)
            tokens = ids.astype(self.tokenizer.dtype)
            self._count_losses(contents, tokens, tally)
            self._refuse_marks(tokens, offsets, rows, part)
            view = tokens.data
            documents = [view[start:end] for start, end in pairwise(offsets.tolist())]
            if number.bit_count() <= 1:  # Batches 0, 1, 2, 4, 8 and so on.
                for i in {0, len(rows) // 2, len(rows) - 1} if number == 0 else {0}:
                    self._check(contents[i], documents[i], part.place(rows[i]))
            if not all(documents):  # WordPiece, for one, makes nothing of white space.
                rows, contents = (
                    list(compress(rows, documents)),
                    list(compress(contents, documents)),
                )
                tally.skipped["empty"] += len(documents) - len(rows)
                documents = list(filter(None, documents))
            yield rows, contents, documents

    @cached_property
    def _loses_line_breaks(self) -> bool:
        if keeps_every_byte(self._encoder.spec):
            return False
        return "\n" not in self._encoder.decode(self._encoder.ids("a\nb"))

    def _count_losses(self, texts: list[str], tokens: np.ndarray, tally: Tally) -> None:
        if (unknown := unknown_id(self._encoder.spec)) is not None:
            tally.unknown_tokens += int(np.count_nonzero(tokens == unknown))
        if self._loses_line_breaks:
            tally.lost_line_breaks += sum(text.strip().count("\n") for text in texts)

    def _refuse_marks(
        self, tokens: np.ndarray, offsets: np.ndarray, rows: list[int], part: Part
    ) -> None:
        marks = {"EOS": self.tokenizer.eos_id, "BOS": self.tokenizer.document_bos_id}
        for mark, id in marks.items():
            if id is not None and len(stray := np.flatnonzero(tokens == id)):
                row = rows[np.searchsorted(offsets, stray[0], "right") - 1]
                raise SgtError(
                    f"{part.place(row)}: ordinary text encodes to the {mark} token, so documents "
                    f"could not be told apart. Set `{mark.lower()}_token` to a special token."
                )

    def _check(self, text: str, tokens: memoryview, place: str) -> None:
        if len(text) > _CHECKED_CHARACTERS:
            text = text[:_CHECKED_CHARACTERS]
            tokens = self._encoder.encode([text])[0].data
        if tokens.tolist() != self._encoder.reference(text):
            raise SgtError(
                f"{place}: the tokens differ from those of the reference tokenizer, so the build "
                f"stops. This is a fault in {self._encoder.library} with {self.tokenizer.name}: "
                "please report it."
            )


def _as_read(rows: list[int], text_hashes: Sequence[int], originals: dict[int, str]) -> list[int]:
    """The hashes that the latest rows had before the filters. It forgets their `originals`."""
    latest = zip(rows, text_hashes[-len(rows) :], strict=True)
    hashes = [text_hash(originals[row]) if row in originals else own for row, own in latest]
    for row in [row for row in originals if row <= rows[-1]]:
        del originals[row]
    return hashes

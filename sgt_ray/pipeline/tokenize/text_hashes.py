"""A job that adds its documents' text hashes to a token shard that was made without them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from sgt_ray import storage
from sgt_ray.pipeline.tokenize.cache import Cache
from sgt_ray.tokenizer import Tokenizer
from sgt_ray.tokenizer.spacing import Spellings


class HashJob(NamedTuple):
    """A hash job names one token shard: for people, and by its key."""

    name: str
    key: str
    size: int


@dataclass
class HashTexts:
    """This worker reads a token shard's texts from its tokens, so the input is not read again."""

    tokenizer: Tokenizer
    cache: Cache
    staging: str

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.tokenizer)

    def __call__(self, job: HashJob) -> int:
        """Add the hashes, and count the tokens. A damaged token shard is discarded."""
        if not (token_shard := self.cache.read_index(job.key)):
            return 0
        url, hashes, offset = self.cache.tokens_url(job.key), list[int](), 0
        for segment in token_shard.segments:
            tokens = np.zeros(segment.tokens, self.cache.dtype)
            storage.read_into(url, offset, tokens.view(np.uint8).data)
            if xxhash.xxh3_64_intdigest(tokens.data) != segment.checksum:
                self.cache.discard([url])
                return 0
            lengths = token_shard.lengths[len(hashes) : len(hashes) + segment.documents]
            hashes += self._spellings.text_hashes(tokens, np.append(0, lengths.cumsum(dtype=int)))
            offset += tokens.nbytes
        token_shard.text_hashes = np.array(hashes, np.uint64)
        self.cache.save(token_shard, self.staging)
        return token_shard.tokens

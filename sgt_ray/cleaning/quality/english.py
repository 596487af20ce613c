"""The measures of Gopher's rules. A word is what stands between white space."""

import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sgt_ray.cleaning.arrays import as_strings, shares, sums
from sgt_ray.cleaning.quality.measures import Measures, filled_lines, one_by_one
from sgt_ray.cleaning.quality.repeats import TOP_SIZES, on_heads, repeated, repeated_ngrams

_STOP_WORDS = pa.array(["the", "be", "to", "of", "and", "that", "have", "with"], pa.large_string())
_PUNCTUATION = string.punctuation + "“”‘’«»…–—"
# Not `**Name:**`, `*emphasis*`, `-5`, `--flag` or a rule of hyphens.
_BULLET = re.compile(r"[•‣⁃∙▪■●○◦·]|[-*](\s|$)|-[^\W\d_]{3}|\*[^\W\d_][^*]*$")
_ELLIPSES = ("...", "…")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")


class _Words(NamedTuple):
    ids: np.ndarray
    """Each word's place in `distinct`, text after text."""
    bounds: np.ndarray
    distinct: pa.Array

    def each(self, of_distinct: pa.Array) -> np.ndarray:
        return of_distinct.to_numpy(zero_copy_only=False)[self.ids]


def _split(texts: Sequence[str]) -> _Words:
    split = pc.utf8_split_whitespace(as_strings(texts))
    encoded = split.flatten().dictionary_encode()
    words = _Words(encoded.indices.to_numpy(), split.offsets.to_numpy(), encoded.dictionary)
    # White space at a text's edge leaves an empty word.
    is_word = words.each(pc.binary_length(words.distinct)) > 0
    bounds = np.append(0, np.cumsum(sums(is_word, words.bounds)))
    return _Words(words.ids[is_word], bounds, words.distinct)


def _of_words(texts: Sequence[str]) -> Measures:
    words = _split(texts)
    distinct, bounds, counts = words.distinct, words.bounds, np.diff(words.bounds)

    def mean(of_distinct: pa.Array) -> np.ndarray:
        return shares(sums(words.each(of_distinct), bounds), counts)

    bare = pc.ascii_lower(pc.utf8_trim(distinct, _PUNCTUATION))
    stop_word = words.each(pc.index_in(bare, _STOP_WORDS).fill_null(-1))
    has_stop_word = [sums(stop_word == i, bounds) > 0 for i in range(len(_STOP_WORDS))]
    return {
        "words": counts,
        "word_length": mean(pc.utf8_length(distinct)),
        "hashes": shares(np.array([text.count("#") for text in texts]), counts),
        "ellipses": shares(np.array([sum(map(text.count, _ELLIPSES)) for text in texts]), counts),
        "words_with_letters": mean(pc.match_substring_regex(distinct, r"\pL")),
        "stop_words": np.sum(has_stop_word, axis=0),
    }


@one_by_one
def _of_lines(text: str) -> dict[str, float]:
    lines = filled_lines(text)
    paragraphs = list(filter(None, map(str.strip, _PARAGRAPH_BREAK.split(text))))
    return {
        "bullet_lines": sum(map(bool, map(_BULLET.match, lines))) / max(len(lines), 1),
        "ellipsis_lines": sum([line.endswith(_ELLIPSES) for line in lines]) / max(len(lines), 1),
        **repeated("paragraph", paragraphs),
        **repeated("line", lines),
    }


@on_heads
def _of_ngrams(texts: Sequence[str]) -> Measures:
    """Shares of the text's characters: in the commonest n-gram, or in any that came before."""
    words, sizes = _split(texts), np.array([len(text) for text in texts])
    before = np.append(0, np.cumsum(words.each(pc.utf8_length(words.distinct))))
    measures = {}
    for repeats in repeated_ngrams(words.ids, words.bounds):
        if (n := repeats.size) in TOP_SIZES:
            starts = repeats.starts[repeats.is_first]
            lengths = before[starts + n] - before[starts] + n - 1
            measures[f"top_{n}gram"] = shares(repeats.commonest(len(texts), lengths), sizes)
        else:
            starts = np.sort(repeats.starts[~repeats.is_first])
            ends = np.minimum(starts + n, np.append(starts[1:], len(before)))  # Overlaps once.
            covered = sums(before[ends] - before[starts], starts.searchsorted(words.bounds))
            measures[f"repeated_{n}grams"] = shares(covered, sizes)
    return measures


MEASURES = (_of_words, _of_lines, _of_ngrams)

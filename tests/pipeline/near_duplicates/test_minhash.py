"""Signatures, groups and verdicts, against plain versions of each."""

import hashlib
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray.pipeline.near_duplicates import groups, minhash
from sgt_ray.pipeline.near_duplicates.bands import Bands, originals
from sgt_ray.pipeline.near_duplicates.minhash import signatures

GOLDEN, FIRST, SECOND, BITS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 2**64


def plain_signature(text):
    content = ("".join(text.upper().split()).encode() + bytes(3)).ljust(12, b"\0")
    ngrams = set()
    for start in range(len(content) - 11):
        if content[start] >> 6 != 0b10:
            first, last = (int.from_bytes(content[start + at :][:8], "little") for at in (0, 4))
            value = first * GOLDEN % BITS
            ngrams.add(((value ^ value >> 32) + last) * GOLDEN % BITS >> 12)
    lowest, turn = {}, 0
    while len(lowest) < 128:
        for ngram in ngrams:
            value = (ngram + turn * GOLDEN) * FIRST % BITS
            value = (value ^ value >> 32) * SECOND % BITS
            lowest[value >> 57] = min(lowest.get(value >> 57, (turn, BITS)), (turn, value >> 16))
        turn += 1
    return [lowest[place][1] % 256 for place in range(128)]


def text_of(numbers):
    return "".join(chr(0x4E00 + number % 20_000) for number in numbers)


@given(st.lists(st.text("aAß \né日𠮷", max_size=40), max_size=5))
def test_a_signature_equals_the_plain_one_however_the_work_is_cut(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sgt_ray.documents._BATCH_CHARACTERS", 16)
        assert signatures(texts).tolist() == list(map(plain_signature, texts))


def test_signatures_never_change():
    documents = [text_of(i * i for i in range(length)) for length in (1, 60, 3000, 40_000)]
    made = signatures(documents)
    assert made.tolist() == [*map(plain_signature, documents)]
    assert hashlib.sha256(made.tobytes()).hexdigest()[:16] == "186cef02b47f966d"
    assert int(Bands.for_similarity(0.8).buckets(made).sum()) == 3584240134510842228
    assert [*map(Bands.for_similarity, (0.5, 0.8, 0.9, 1))] == [
        (42, 3, 59),
        (16, 8, 98),
        (10, 12, 112),
        (8, 16, 128),
    ]


def test_unrelated_documents_of_one_ngram_agree_only_by_chance():
    made = signatures([f"{i}abc" for i in range(600)])
    assert ((made[:, None] == made).sum(axis=2) > 12).sum() == 600


def test_a_long_document_that_repeats_itself_takes_few_hashes(monkeypatch):
    sizes, mixed = [], minhash.mixed
    monkeypatch.setattr(minhash, "mixed", lambda values: sizes.append(values.size) or mixed(values))
    assert signatures(["7" * 1_000_000]).tolist() == [plain_signature("7" * 12)]
    assert sum(sizes) < 1_100_000


@given(st.lists(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=12)))
def test_groups_are_what_the_links_connect(batches):
    found, sets = groups.Groups(30), [{i} for i in range(30)]
    for pairs in batches:
        found.join(np.array([a << 32 | b for a, b in pairs], np.uint64))
        for a, b in pairs:
            for member in (joined := sets[a] | sets[b]):
                sets[member] = joined
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "_DOCUMENTS_IN_A_JOB", 1)
        members, jobs = found.divided()
    divided = {frozenset(members[jobs == job].tolist()) for job in jobs}
    assert divided == {frozenset(some) for some in sets if len(some) > 1}


def test_a_chain_is_one_group_and_too_large_a_one_is_cut(monkeypatch):
    monkeypatch.setattr(groups, "LARGEST_GROUP", 400_000)
    found, later = groups.Groups(1_000_000), np.arange(1, 1_000_000, dtype=np.uint64)
    found.join(later << 32 | later - 1)
    jobs = found.divided()[1]
    assert np.unique(jobs, return_counts=True)[1].tolist() == [400_000, 400_000, 200_000]


def test_a_chain_loses_only_what_is_like_a_document_that_stays():
    rng, page, pages = random.Random(0), list(range(400)), []
    for _ in range(1500):
        page[rng.randrange(400)] = rng.randrange(50_000)
        pages.append(list(page))
    ngrams = [set(zip(*(page[i:] for i in range(4)), strict=False)) for page in pages]
    found, _ = originals(signatures(list(map(text_of, pages))), Bands.for_similarity(0.8))

    def similarity(a, b):
        return len(ngrams[a] & ngrams[b]) / len(ngrams[a] | ngrams[b])

    kept = np.flatnonzero(found < 0).tolist()
    assert set(found[found >= 0]) <= set(kept)
    assert min(similarity(copy, one) for copy, one in enumerate(found) if one >= 0) > 0.62
    assert max(map(similarity, kept, kept[1:])) < 0.9

"""Whichever way a tokenizer is run, it gives the ids of `tokenizers`."""

import json
import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgt_ray.tokenizer import Encoder, Tokenizer, fetch_tokenizer
from sgt_ray.tokenizer.load import IS_VERSION_1, compiled_from
from sgt_ray.tokenizer.numerals import NumeralsApart

PIECES = [*"0123 \n\t'.１²Ⅳ〇٣𝟘一a", "  ", "'s", " the", "です", "\r\n", "\x04"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join)


@pytest.fixture(scope="module")
def smol():
    tokenizer = fetch_tokenizer("HuggingFaceTB/SmolLM2-135M")
    return Encoder(tokenizer), compiled_from(tokenizer.definition)


def assert_same_ids(encoder, plain, batch):
    ids, offsets = encoder.encode(batch)
    ours = [ids[start:end].tolist() for start, end in pairwise(offsets)]
    assert ours == [plain.encode(text, add_special_tokens=False).ids for text in batch]


@given(batch=st.lists(texts, min_size=1, max_size=4))
def test_smollm2_has_the_same_ids_on_its_fast_path(smol, batch):
    assert isinstance(smol[0]._fast, NumeralsApart)
    assert_same_ids(*smol, batch)


def test_and_so_has_every_letter_that_is_or_may_become_a_numeral(smol):
    letters = [c for c in map(chr, range(sys.maxunicode + 1)) if c.isnumeric()]
    letters += map(chr, range(0x10000, 0x20000, 5))
    assert_same_ids(*smol, [" " + f"a  {c}{c}" for c in letters])


def test_a_byte_that_its_vocabulary_lacks_is_left_out_as_the_reference_does(smol):
    assert_same_ids(*smol, ["in 12", "th\x04e \U00040000 3", "\x04", "end"])
    assert smol[0].ids("\ud800\x04") == smol[0].ids("\ufffd")


def test_its_special_tokens_are_text_there_too(smol):
    text = "1<|endoftext|>2<|im_start|>"
    assert smol[0].decode(ids := smol[0].ids(text)) == text and min(ids) > 16


@pytest.mark.parametrize(
    "cut",
    [
        {"type": "Digits", "individual_digits": False},
        {
            "type": "Split",
            "pattern": {"Regex": r"\d{1,3}"},
            "behavior": "Isolated",
            "invert": False,
        },
    ],
)
def test_other_splits_in_a_row_take_the_faster_library(cut):
    gpt2 = fetch_tokenizer("gpt2")
    spec = json.loads(gpt2.definition)
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [cut, spec["pre_tokenizer"]]}
    definition = json.dumps(spec).encode()
    encoder = Encoder(Tokenizer("split", definition, gpt2.eos_id, gpt2.vocab_size))
    assert encoder.library == ("tokenizers" if IS_VERSION_1 else "fastokens")
    assert_same_ids(encoder, compiled_from(definition), ["In 2024,  1234567 yen", "", "x"])

"""A trained tokenizer gives text back exactly, and the same ids in every library."""

import inspect
import json
import random
from collections import Counter
from itertools import pairwise

import pytest
import regex
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st

from sgt_ray import SgtError
from sgt_ray.tokenizer import Encoder, fetch_tokenizer
from sgt_ray.tokenizer.load import compiled_from
from sgt_ray.tokenizer.train import PATTERN, learn, memory_need, special_tokens, tokenizer_files
from tests.helpers import ROOT

JAPANESE = (ROOT / "sgt_ray/demo/japanese.txt").read_text("utf-8")
TEXTS = [JAPANESE, inspect.getsource(random), inspect.getdoc(json), "a\r\n\tb\r\n" * 50]
PIECES = [
    *"\t\r\n\0 　ｶﾞ1１²'.。é",
    "\r\n",
    "    ",
    "か\u3099",
    "👩‍👩‍👧",
    "'S",
    "<pad>",
    "<|endoftext|>",
]
WORDS = regex.findall(r"\w+", " ".join(TEXTS))[::40]
any_text = st.lists(st.sampled_from(PIECES) | st.sampled_from(WORDS) | st.text(max_size=4))
any_text = any_text.map("".join)


@pytest.fixture(scope="module")
def ranks():
    return learn(TEXTS, 1500, lambda count: None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ranks):
    folder = tmp_path_factory.mktemp("trained")
    for name, content in tokenizer_files(ranks, special_tokens(["<|tool|>"], 2000)).items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def encoder(folder):
    return Encoder(fetch_tokenizer(str(folder)))


@pytest.fixture(scope="module")
def by_ranks(ranks):
    """Knows nothing of the merges that were written, nor of their spelling."""
    return tiktoken.Encoding("ours", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})


@pytest.fixture(scope="module")
def auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@given(text=any_text)
@example(text="".join(TEXTS))
def test_any_text_comes_back_and_has_the_same_ids_in_three_libraries(encoder, by_ranks, text):
    ids = encoder.ids(text)
    assert encoder.library == "fastokens"
    assert ids == by_ranks.encode_ordinary(text) == encoder.reference(text)
    assert encoder.decode(ids) == text


@pytest.mark.transformers
@given(text=any_text)
def test_transformers_gives_those_ids_and_that_text(auto, by_ranks, text):
    ids = auto(text, split_special_tokens=True)["input_ids"]
    assert ids == by_ranks.encode_ordinary(text)
    assert auto.decode(ids) == text


@pytest.mark.transformers
def test_transformers_knows_the_special_tokens_and_can_chat(auto):
    assert (len(auto), auto.eos_token_id, auto.pad_token_id) == (1506, 1500, 1501)
    assert (auto.mask_token_id, auto.encode("<|tool|>")) == (1502, [1505])
    chat = auto.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert chat == "<|im_start|>user\nhi<|im_end|>\n"


def test_the_unedited_file_loads_in_tokenizers(folder, by_ranks):
    plain = compiled_from((folder / "tokenizer.json").read_bytes())
    assert plain.encode(JAPANESE).ids == by_ranks.encode_ordinary(JAPANESE)
    assert plain.token_to_id("<|endoftext|>") == 1500


def test_digits_stand_alone_while_indentation_and_phrases_join(encoder, ranks):
    assert not [token for token in ranks if len(token) > 1 and regex.search(rb"\d", token)]
    assert len(encoder.ids("        return")) == 2
    assert "した".encode() in ranks


def test_the_first_merge_is_the_commonest_pair_and_progress_is_told():
    texts, told = ["no on one none noon"] * 3 + ["in inn"], []
    pairs = Counter(pair for text in texts for word in text.split() for pair in pairwise(word))
    assert learn(texts, 260, told.append)["".join(pairs.most_common(1)[0][0]).encode()] == 256
    assert told == sorted(told) and told[-1] == 4


def test_text_that_never_repeats_a_piece_needs_more_memory():
    letters = random.Random(0).choices("あいうえおかきくけこ。", k=100_000)
    varied, same = memory_need([["".join(letters)]]), memory_need([["あいう。" * 25_000]])
    assert varied - same > 20 * 300_000


@pytest.mark.parametrize(
    ("own", "size", "message"),
    [
        (["tool"], 1000, "'tool': write it as a word in brackets"),
        (["<a b>"], 1000, "without spaces"),
        (["<>"], 1000, "word in brackets"),
        (["<a>"], 261, "must be from 262"),
        ([], 2_000_000, "to 1,048,576"),
    ],
)
def test_what_would_fail_after_training_is_refused(own, size, message):
    with pytest.raises(SgtError, match=message):
        special_tokens(own, size)

import json

import numpy as np
import pytest

from benchmarks.peers import tiktoken_gpt2
from sgt_ray import SgtError
from sgt_ray.tokenizer import Encoder, fetch_tokenizer
from tests.helpers import EOS, byte_tokenizer, stream, tokenizer_spec

AWKWARD = [
    "Hello, world. It's   fine\r\n\r\n",
    "吾輩は猫である。🐈‍⬛ ｶﾀｶﾅ\u3000",
    "a <|endoftext|> b<|endoftext|>",
    "lone \ud800 surrogate",
    "\x00\x7f\xa0\xad",
]
WHITESPACE = {"type": "WhitespaceSplit"}
WORDPIECE = {
    "type": "WordPiece",
    "unk_token": "[UNK]",
    "continuing_subword_prefix": "##",
    "max_input_chars_per_word": 100,
    "vocab": {"[UNK]": 0, "[SEP]": 1, "play": 2, "##ing": 3},
}


def encode(tokenizer, texts):
    ids, offsets = Encoder(tokenizer).encode(texts)
    return [piece.tolist() for piece in np.split(ids, offsets[1:-1])]


def saved(tmp_path, spec, eos_token=None):
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    return fetch_tokenizer(str(tmp_path / "tokenizer.json"), eos_token)


def test_gpt2_and_its_reference_equal_tiktoken():
    gpt2 = fetch_tokenizer("gpt2")
    expected = [tiktoken_gpt2().encode_ordinary(text) for text in AWKWARD]
    assert encode(gpt2, AWKWARD) == expected
    assert list(map(Encoder(gpt2).reference, AWKWARD)) == expected
    assert (gpt2.eos_id, gpt2.vocab_size, gpt2.dtype) == (50256, 50257, np.uint16)


def test_a_unigram_from_the_hub_reads_its_eos_as_text():
    t5 = fetch_tokenizer("google-t5/t5-small")
    plain, literal = encode(t5, ["Hello world", "a </s> b</s>"])
    assert (t5.eos_id, plain) == (1, [8774, 296])
    assert t5.eos_id not in literal


def test_wordpiece_is_never_truncated_or_padded(tmp_path):
    spec = tokenizer_spec(WORDPIECE, {"[UNK]": 0, "[SEP]": 1}, WHITESPACE)
    spec["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0}
    spec["padding"] |= {"pad_type_id": 0, "pad_token": "[UNK]"}
    texts = ["playing playing", "play [SEP]"]
    assert encode(saved(tmp_path, spec), texts) == [[2, 3, 2, 3], [2, 0]]


def test_eos_comes_from_the_recipe_or_the_config_and_is_never_guessed(tmp_path):
    model = WORDPIECE | {"vocab": {"[UNK]": 0, "[SEP]": 1, "</s>": 2}}
    spec = tokenizer_spec(model, model["vocab"], WHITESPACE)
    with pytest.raises(SgtError, match=r"does not name its EOS.*\[SEP\], </s>"):
        saved(tmp_path, spec)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert saved(tmp_path, spec).eos_id == 2
    assert saved(tmp_path, spec, "[SEP]").eos_id == 1
    with pytest.raises(SgtError, match="has no token '<end>'"):
        saved(tmp_path, spec, "<end>")


def test_ids_past_65535_make_uint32_blocks(project, inline):
    (project.folder / "bytes.json").write_text(json.dumps(byte_tokenizer(extra=70_000)))
    project.add("a", ["hi"])
    project.build()
    assert stream(project.output).dtype == np.uint32
    assert stream(project.output).tolist() == [*b"hi", EOS + 70_000]


def test_an_eos_that_ordinary_text_produces_is_refused(project, inline):
    project.add("a", ["one", "two!"], shards=1)
    with pytest.raises(SgtError, match="row 2: ordinary text encodes to the EOS"):
        project.build(eos_token="!")


def test_a_difference_from_the_reference_stops_the_build(project, inline, monkeypatch):
    right = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *a: (right(*a)[0][::-1], right(*a)[1]))
    project.add("a", 10)
    with pytest.raises(SgtError, match=r"jsonl.gz, row 1: the tokens differ"):
        project.build()
    assert not list(project.folder.glob("cache/tokens/*"))

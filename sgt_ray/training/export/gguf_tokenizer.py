"""A model's tokens, and how it is prompted and stopped, as llama.cpp reads them."""

import json
from typing import Any

import gguf

from sgt_ray.tokenizer.spec import merges_of
from sgt_ray.training.export.llama_cpp import pre_tokenizer


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, rows: int) -> None:
    """`tokenizer` is one of transformers. Each of the model's spare `rows` needs a token too."""
    spec, kinds = json.loads(tokenizer.backend_tokenizer.to_str()), gguf.TokenType
    tokens = {id: (token, kinds.NORMAL) for token, id in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    listed = [tokens.get(id, (f"[PAD{id}]", kinds.UNUSED)) for id in range(rows)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(pre_tokenizer(spec)))
    writer.add_token_list([token for token, _ in listed])
    writer.add_token_types([kind for _, kind in listed])
    # The file can hold no empty list. No word has a token with a line break in its spelling.
    writer.add_token_merges([" ".join(pair) for pair in merges_of(spec)] or ["\n \n"])


def add_prompting(
    writer: gguf.GGUFWriter, tokenizer: Any, first_id: int | None, stop_ids: list[int]
) -> None:
    """llama.cpp is to put `first_id`, if there is one, before every prompt."""
    templates = tokenizer.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else templates
    if templates:
        writer.add_chat_template([{"name": n, "template": text} for n, text in templates.items()])
    writer.add_add_bos_token(first_id is not None)
    writer.add_add_eos_token(False)
    known = (first_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
    writer.add_bos_token_id(next(id for id in known if id is not None))

    # It stops at three ids, and at those that it knows by name. The first is a template's EOS too.
    is_written = any("eos_token" in text for text in templates.values())
    eos_id = tokenizer.eos_token_id if is_written else stop_ids[0]
    writer.add_eos_token_id(eos_id)
    writer.add_eot_token_id(stop_ids[0])
    for id in [id for id in stop_ids[1:] if id != eos_id][:1]:
        writer.add_eom_token_id(id)
